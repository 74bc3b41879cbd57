// Scores a second turn with and without the first turn's thoughts:
// node dist/examples/conversation.js MODEL
import { loadModel } from "cerl";

await using model = await loadModel({ model: process.argv[2], max_tokens: 100 });

const full = model.conversation({ erase: "none" });
await full.send("I have 3 boxes of 17 pens. How many pens is that?");
const erased = full.fork({ erase: "exact" });
erased.erase();

const question = "And if I lose one?";
for (const [path, conversation] of Object.entries({ full, erased })) {
  const { logprob } = await conversation.score(question, "50");
  console.log(`${path}: ${conversation.ids.length} tokens, log P("50") = ${logprob.toFixed(2)}`);
  console.log((await conversation.send(question)).text);
}
