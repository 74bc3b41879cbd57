// Trains a new tiny model on a two-turn tool task with SFT and CERL, then evaluates each path:
// node dist/examples/tool-task.js OUTPUT_DIR [SFT_STEPS] [CERL_STEPS] [SEED]
import { join } from "node:path";
import { evaluate, SAFE_VOCABULARY, train, writeTinyModel } from "cerl";

const directory = process.argv[2];
const [sftSteps = 600, cerlSteps = 500, seed = 0] = process.argv.slice(3).map(Number);
const shared = { data: "task:safe", seed, threads: 1, dtype: "float32" } as const;
const limits = { max_thought_tokens: 16, max_state_tokens: 18, max_rounds: 2 };
const training = { ...shared, ...limits, adam_beta2: 0.98, lr_scheduler_type: "linear" } as const;

await writeTinyModel(join(directory, "initial"), { ...SAFE_VOCABULARY, seed });
const before = await train({
  ...training,
  method: "sft",
  model: join(directory, "initial"),
  output_dir: join(directory, "sft"),
  max_steps: sftSteps,
  batch_size: 32,
  learning_rate: 5e-3,
  weight_decay: 0.1,
  warmup_steps: 30,
  lr_decay_share: 0.4,
});
const after = await train({
  ...training,
  method: "cerl",
  model: before.checkpoint,
  output_dir: join(directory, "cerl"),
  max_steps: cerlSteps,
  num_generations: 2,
  learning_rate: 6e-4,
  lr_decay_share: 0.3,
  loss_denominator: 512,
  replay_data: shared.data,
  replay_size: 8,
  replay_weight: 4,
});

for (const [label, { checkpoint }] of Object.entries({ before, after })) {
  const evaluation = await evaluate({ ...shared, model: checkpoint, audits: false });
  console.log(`${label} CERL, on ${evaluation.counts.problems} held-out episodes (95% intervals)`);
  for (const name of ["acc_erased", "acc_full", "acc_skip", "state_tokens"] as const) {
    const { value, low, high } = evaluation[name];
    const interval = `[${low?.toFixed(3)}, ${high?.toFixed(3)}]`;
    console.log(`  ${name.padEnd(14)}${value?.toFixed(3)} ${interval}`);
  }
}
