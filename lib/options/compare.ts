import { z } from "zod";
import { deviceOptions, seedOptions } from "./engine.js";
import { protocolOptions } from "./eval.js";
import { createCommaList, optionalPath, optionalString, positiveCount } from "./parse.js";
import { coldStartOptions } from "./prepare.js";
import { runOptions, trainOptions } from "./train.js";

export const ARM_NAMES = [
  "warm_start",
  "long_sft",
  "grpo",
  "grpo_erased",
  "cerl",
  "paper",
] as const;
export type ArmName = (typeof ARM_NAMES)[number];

const ARM_LIST_PATTERN = new RegExp(`^(?:(?:${ARM_NAMES.join("|")})\\s*(?:,\\s*|$))+$`);
const ARM_LIST_HINT = `Expected a comma-separated subset of ${ARM_NAMES.join(", ")}`;

const arms = createCommaList(z.string().regex(ARM_LIST_PATTERN, ARM_LIST_HINT))
  .prefault("warm_start,long_sft,grpo,grpo_erased,cerl")
  .describe("Arms to train and evaluate; paper is CERL with that preset");

const optionalCount = positiveCount.optional();
const { method, erase, replay_data, ...sharedOptions } = trainOptions;

export const compareOptions = {
  ...sharedOptions,
  arms,
  max_steps: optionalCount.describe("CERL steps; other RL arms match its token count"),
  max_sampled_tokens: optionalCount.describe("Token budget per RL arm; replaces max_steps"),
  save_total_limit: optionalCount.default(1).describe("Checkpoints retained per arm"),
  ...coldStartOptions,
  sft_steps: optionalCount.describe("Warm-start steps (one epoch)"),
  sft_batch_size: optionalCount.describe("Warm-start batch size (batch_size)"),
  sft_learning_rate: z.number().positive().optional().describe("Warm-start rate (as sft)"),
  long_sft_steps: optionalCount.describe("Long-answer SFT steps after the warm start (sft_steps)"),
  eval_data: optionalPath.describe("Test problems (the test split, or a 10% holdout)"),
  eval_limit: optionalCount.describe("Maximum number of evaluation problems"),
  note: optionalString.describe("Note shown with the table and in the report"),
  ...protocolOptions,
};

export const demoOptions = {
  output_dir: runOptions.output_dir
    .default("runs/demo")
    .meta({ path: true })
    .describe("Output directory"),
  ...seedOptions,
  ...deviceOptions,
  arms,
  max_steps: optionalCount.describe("CERL training steps"),
  sft_steps: optionalCount.default(1200).describe("Warm-start steps"),
  eval_limit: optionalCount.default(2000).describe("Number of held-out problems"),
};
