// Custom SFT and GRPO loops on a new tiny model: node dist/examples/own-loop.js OUTPUT_DIR
import { join } from "node:path";
import { advantages, loadTrainer, writeTinyModel } from "cerl";

const directory = process.argv[2];
const model = join(directory, "initial");
await writeTinyModel(model, { words: ["toss", "hmm", "heads", "tails"] });
await using trainer = await loadTrainer({ model, learning_rate: 3e-3, beta: 0, threads: 1 });

const examples = ["heads", "tails"].map((state) => ({
  prompt: "toss",
  rounds: [{ thought: "hmm", state }],
}));
for (let step = 0; step < 60; step++) await trainer.step(examples);

for (let step = 0; step < 10; step++) {
  const rollouts = await trainer.rollout("toss", 32);
  const rewards = rollouts.map(({ answer }) => Number(answer === "heads"));
  const batch = advantages(rewards).map((advantage, i) => ({ ...rollouts[i], advantage }));
  await trainer.step(batch, { learning_rate: 3e-4 });
  console.log(`step ${step}: ${rewards.filter(Boolean).length} of 32 heads`);
}
await trainer.save(join(directory, "trained"));
