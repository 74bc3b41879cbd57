import { z } from "zod";
import { optionalPath, optionalString, type ParsedOptions, requiredPath } from "./parse.js";

export const VERIFIER_NAMES = ["math", "choice", "grid", "exact"] as const;

/** One day. A `setTimeout` delay overflows int32 above 24 days. */
const MAX_REWARD_TIMEOUT_SECONDS = 86_400;

export const dataOptions = {
  data: requiredPath.describe(
    "JSONL, JSON, CSV or Parquet file, directory, hub dataset, or task:NAME",
  ),
  split: optionalString.describe("Dataset or task split (train; test for evaluation)"),
  subset: optionalString.describe("Subset of a directory or hub dataset"),
  holdout: z
    .number()
    .positive()
    .lt(1)
    .optional()
    .describe("Fraction of the training split held out for testing, by prompt hash"),
  limit: z.int().min(1).optional().describe("Use only the first N problems"),
  prompt_column: optionalString.describe("Question column"),
  answer_column: optionalString.describe("Reference answer column"),
  solution_column: optionalString.describe("Solution or reasoning trace column"),
  instruction: z
    .string()
    .optional()
    .describe("Text appended to each question; may be empty (the verifier's)"),
  system_prompt: z
    .string()
    .optional()
    .describe("Default system message; may be empty (as trained, or none)"),
  verifier: z
    .enum(["auto", ...VERIFIER_NAMES])
    .default("auto")
    .describe("Answer verifier; auto infers it from the data"),
  difficulty: z.int().min(1).max(10).default(3).describe("Steps per problem of a generated task"),
};

export const rewardOptions = {
  reward: optionalPath.describe(
    "JavaScript or TypeScript module whose default export scores a completion",
  ),
  reward_command: optionalString.describe(
    "Shell command that reads one JSON sample and prints its score",
  ),
  reward_timeout: z
    .number()
    .positive()
    .max(MAX_REWARD_TIMEOUT_SECONDS)
    .default(10)
    .describe("Grading timeout in seconds; timed-out samples count as unscored"),
  reward_concurrency: z.int().min(1).max(256).default(1).describe("Maximum concurrent grades"),
};

const gradeOptions = {
  completion_column: optionalString.describe("Column to grade"),
};

const { holdout, solution_column, instruction, system_prompt, difficulty, ...rowOptions } =
  dataOptions;

export const gradeFileOptions = { ...rowOptions, ...gradeOptions, ...rewardOptions };

export type GradeOptions = ParsedOptions<typeof gradeOptions>;
export type DataOptions = ParsedOptions<typeof dataOptions>;
export type RewardOptions = ParsedOptions<typeof rewardOptions>;
