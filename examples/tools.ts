// Defines a tool and executes the model's calls: node dist/examples/tools.js MODEL
import { loadModel, toolbox } from "cerl";

const environment = toolbox([
  {
    name: "multiply",
    description: "Multiplies two numbers",
    parameters: {
      type: "object",
      properties: { a: { type: "number" }, b: { type: "number" } },
      required: ["a", "b"],
    },
    run: ({ a, b }) => Number(a) * Number(b),
  },
]);

await using model = await loadModel({ model: process.argv[2], max_tokens: 100 });
const conversation = model.conversation({ environment, max_turns: 4 });
await conversation.send("What is 1234 times 5678?", { tool_choice: { name: "multiply" } });
for (const { role, content, tool_calls = [] } of conversation.messages) {
  console.log(`${role}: ${content}`, ...tool_calls);
}
