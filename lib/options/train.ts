import { z } from "zod";
import { CerlError } from "../common/errors.js";
import { dataOptions, rewardOptions } from "./data.js";
import { gpuPlanOptions, modelOptions, offloadOptions, seedOptions } from "./engine.js";
import { isLoraEnabled, loraOptions } from "./lora.js";
import {
  type OptionsInput,
  optionalPath,
  optionalString,
  type ParsedOptions,
  parseOptions,
  pickOptions,
  positiveCount,
  requiredPath,
} from "./parse.js";
import { eraseOptions, roundOptions, samplingOptions } from "./rollout.js";

const MAX_GROUP_SIZE = 1024;
const MAX_BATCH_SIZE = 65_536;
const MAX_FACTOR = 1e6;

const countSchema = z.int().min(0);
const groupSize = positiveCount.max(MAX_GROUP_SIZE);
const factorSchema = z.number().min(0).max(MAX_FACTOR);
const decayRateSchema = z.number().min(0).lt(1);
const optionalScale = z.number().positive().optional();

export const optimizerOptions = {
  learning_rate: factorSchema
    .default(1e-6)
    .describe("Peak learning rate (5e-5 for sft; with LoRA 1e-5, or 2e-4 for sft)"),
  lr_scheduler_type: z
    .enum(["constant", "linear", "cosine"])
    .default("constant")
    .describe("Learning rate schedule (linear for sft)"),
  lr_decay_share: z
    .number()
    .positive()
    .max(1)
    .default(1)
    .describe("Final fraction of the run with learning rate decay"),
  warmup_steps: countSchema.default(0).describe("Learning rate warmup steps"),
  weight_decay: factorSchema.default(0).describe("AdamW weight decay, for matrices only"),
  adam_beta1: decayRateSchema.default(0.9).describe("First-moment decay rate"),
  adam_beta2: decayRateSchema.default(0.999).describe("Second-moment decay rate"),
  adam_epsilon: factorSchema.min(1e-30).default(1e-8).describe("AdamW denominator epsilon"),
  max_grad_norm: factorSchema.default(1).describe("Gradient norm limit; 0 disables clipping"),
};

export const lossOptions = {
  beta: factorSchema.default(0.03).describe("KL coefficient; 0 omits the reference weights"),
  epsilon: factorSchema.default(0.2).describe("Lower ratio clip: 1 - epsilon"),
  epsilon_high: factorSchema.optional().describe("Upper ratio clip: 1 + epsilon_high (epsilon)"),
  num_iterations: groupSize.default(1).describe("Updates per rollout batch"),
  loss_denominator: z
    .number()
    .min(1)
    .optional()
    .describe("Loss normalizer (trained tokens per step, excluding replay)"),
  replay_weight: factorSchema.default(1).describe("Replay token weight relative to a policy token"),
};

const rewardShapeOptions = {
  length_penalty: factorSchema
    .default(0.1)
    .describe("Maximum length penalty per state (cerl) or rollout (grpo, default 0)"),
  length_scale: optionalScale.describe(
    "Token count at the maximum length penalty (the token limit)",
  ),
  postponement_penalty: factorSchema
    .default(0.3)
    .describe("Maximum penalty for postponing work to later thoughts"),
  postponement_scale: optionalScale.describe(
    "Extra thought tokens at the maximum penalty (max_thought_tokens)",
  ),
  postponement_reference: z
    .enum(["full", "shortest"])
    .default("full")
    .describe("Baseline for extra tokens: full or shortest correct erased continuation"),
  failure_penalty: factorSchema.default(0).describe("Negated reward of a failure"),
  reward_rule: z
    .enum(["default", "paper"])
    .default("default")
    .describe("paper: length is relative to siblings; a thought's reward is its states' accuracy"),
};

const groupOptions = {
  num_generations: groupSize.default(4).describe("Thoughts per problem; rollouts in grpo (8)"),
  num_states: groupSize.default(4).describe("States per thought"),
  num_continuations: groupSize.default(1).describe("Erased continuations per state"),
  monitor_continuations: countSchema
    .max(MAX_GROUP_SIZE)
    .default(0)
    .describe("Full continuations per state, and skip continuations, for metrics only"),
  max_branch_round: groupSize
    .optional()
    .describe("Last round to branch at (max_rounds; minus 1 with replay)"),
  curriculum_steps: countSchema
    .optional()
    .describe("Steps for the branch round range to grow from 1 (half the run)"),
  replay_data: optionalPath.describe("Cold-start data mixed into each step"),
  replay_size: countSchema.max(MAX_BATCH_SIZE).default(4).describe("Replay examples per step"),
};

export const runOptions = {
  output_dir: requiredPath.describe("Output directory"),
  batch_size: positiveCount.max(MAX_BATCH_SIZE).default(8).describe("Problems per step"),
  max_steps: positiveCount.optional().describe("Training steps; replaces num_train_epochs"),
  num_train_epochs: factorSchema.positive().default(1).describe("Training epochs"),
  max_sampled_tokens: positiveCount
    .optional()
    .describe("Sampled token budget; replaces num_train_epochs"),
  save_steps: positiveCount
    .default(500)
    .describe("Checkpoint interval; the last step is always saved"),
  save_minutes: factorSchema
    .default(30)
    .describe("Minutes between interim checkpoints, each kept until the next save; 0 disables"),
  save_total_limit: positiveCount.optional().describe("Maximum checkpoints retained (all)"),
  save_rollouts: z.boolean().default(false).describe("Log training samples to rollouts.jsonl"),
  allow_changes: z.boolean().default(false).describe("Resume even if options or data have changed"),
  eval_steps: positiveCount
    .optional()
    .describe("Evaluation interval; also evaluates at the end (none)"),
  eval_data: optionalPath.describe("Evaluation problems (the test split of data)"),
  eval_split: optionalString.describe("Evaluation split, such as validation (test)"),
  eval_limit: positiveCount.default(200).describe("Evaluate the first N problems"),
};

export const trainOptions = {
  method: z.enum(["cerl", "grpo", "sft"]).default("cerl").describe("Training algorithm"),
  preset: z
    .enum(["default", "paper"])
    .default("default")
    .describe("paper: 4 x 8 x 4 samples, round 1 only, the reported rewards and no replay"),
  ...modelOptions,
  ...offloadOptions,
  ...loraOptions,
  ...dataOptions,
  ...runOptions,
  ...seedOptions,
  ...samplingOptions,
  ...roundOptions,
  erase: eraseOptions.erase.describe("Erase thoughts in grpo rollouts (none for grpo)"),
  ...groupOptions,
  ...rewardShapeOptions,
  ...rewardOptions,
  ...lossOptions,
  ...optimizerOptions,
};

export const dryRunOptions = {
  dry_run: z
    .boolean()
    .default(false)
    .describe("Validate model, data, reward and memory, and print an example; writes nothing"),
  ...gpuPlanOptions,
};

export type OptimizerOptions = ParsedOptions<typeof optimizerOptions>;
export type LossOptions = ParsedOptions<typeof lossOptions>;
export type TrainOptions = ParsedOptions<typeof trainOptions>;
export type TrainOptionsInput = OptionsInput<typeof trainOptions>;

const METHOD_DEFAULTS: Record<TrainOptions["method"], Partial<TrainOptions>> = {
  cerl: {},
  grpo: { num_generations: 8, length_penalty: 0, erase: "none" },
  sft: { learning_rate: 5e-5, lr_scheduler_type: "linear" },
};

/** LoRA needs higher learning rates: an adapter has few parameters and is initialized to zero. */
export const LORA_LEARNING_RATES = { cerl: 1e-5, grpo: 1e-5, sft: 2e-4 };

const PAPER_PRESET: Partial<TrainOptions> = {
  num_generations: 4,
  num_states: 8,
  num_continuations: 4,
  max_branch_round: 1,
  reward_rule: "paper",
  postponement_reference: "shortest",
  failure_penalty: 1,
  replay_size: 0,
};

function checkOptionConflicts(options: TrainOptions): void {
  if (options.eval_data !== undefined && options.eval_steps === undefined) {
    throw new CerlError("eval_data requires eval_steps, the evaluation interval.");
  }
  if (options.method === "sft") return;
  if (options.temperature === 0) {
    throw new CerlError(`${options.method} requires a temperature above 0, got 0.`);
  }
  if (options.method === "cerl" && options.erase === "none") {
    throw new CerlError("method cerl requires erase exact. For erase none, use --method grpo.");
  }
  const postponementPenalty = options.method === "cerl" ? options.postponement_penalty : 0;
  if (options.length_penalty + postponementPenalty >= 1 + options.failure_penalty) {
    throw new CerlError(
      "length_penalty + postponement_penalty must be less than 1 + failure_penalty, " +
        "or a correct answer could rank below an incorrect one.",
    );
  }
}

/** Precedence: `rawOptions`, then the preset, then the method defaults. */
export function parseTrainOptions(rawOptions: TrainOptionsInput): TrainOptions {
  const { method, preset, ...otherOptions } = parseOptions(trainOptions, rawOptions);
  const options = parseOptions(trainOptions, {
    ...METHOD_DEFAULTS[method],
    ...(isLoraEnabled(otherOptions) ? { learning_rate: LORA_LEARNING_RATES[method] } : {}),
    ...(preset === "paper" && method === "cerl" ? PAPER_PRESET : {}),
    ...pickOptions(trainOptions, rawOptions),
  });
  checkOptionConflicts(options);
  return options;
}
