import { z } from "zod";
import { deviceOptions } from "./engine.js";
import { optionalPath, type ParsedOptions, positiveCount } from "./parse.js";

const MAX_TOKENS = 2 ** 20;
const MAX_ROWS = 4096;
const MAX_REPEATS = 100;
const MAX_HIDDEN_SIZE = 2 ** 16;
const MAX_LIST_LENGTH = 200;

export const ERASURE_POLICIES = ["keep", "exact", "reprefill", "stale"] as const;
export type ErasurePolicy = (typeof ERASURE_POLICIES)[number];

const tokenCountSchema = positiveCount.max(MAX_TOKENS);
const rowCountSchema = positiveCount.max(MAX_ROWS);
const optionalTokenCount = tokenCountSchema.optional();
const optionalRowCount = rowCountSchema.optional();
const groupSizeSchema = rowCountSchema.min(2).optional();

/** A comma-separated string. A config file or library call may pass an array or one value. */
function createList<Item extends z.ZodType>(itemSchema: Item, description: string) {
  const text = z.string().max(MAX_LIST_LENGTH);
  const splitList = (list: string): unknown[] =>
    list.split(",").map((entry) => (/^\s*\d+\s*$/.test(entry) ? Number(entry) : entry.trim()));
  const joinList = (input: string | z.input<Item> | readonly z.input<Item>[]) => String(input);
  const list = text.transform(splitList).pipe(z.array(itemSchema as z.ZodType<z.output<Item>>));
  return z.preprocess(joinList, list).optional().describe(description);
}

const benchModelOptions = {
  model: optionalPath.describe(
    "A model, or random-weight SmolLM2-135M (CPU default), Qwen3-0.6B, Qwen3-1.7B (GPU default) " +
      "or Qwen3-8B",
  ),
  ...deviceOptions,
};

const timingOptions = {
  repeats: positiveCount
    .max(MAX_REPEATS)
    .default(3)
    .describe("Timed runs after one warmup; reports the median"),
  limit_gbps: z.number().positive().optional().describe("Peak memory bandwidth in GB/s (measured)"),
  limit_gflops: z.number().positive().optional().describe("Peak GFLOP/s (measured)"),
};

const share = z.boolean().default(true).describe("Read and compute each shared segment once");

export const erasureBenchOptions = {
  ...benchModelOptions,
  prompt_tokens: createList(tokenCountSchema, "Prompt lengths, such as 64,256 (base case first)"),
  thought_tokens: createList(tokenCountSchema, "Thought lengths, likewise"),
  state_tokens: createList(tokenCountSchema, "State lengths, likewise"),
  rounds: createList(z.int().min(2).max(MAX_ROWS), "Round counts, likewise"),
  batch: createList(rowCountSchema, "Batch sizes, likewise"),
  policies: createList(z.enum(ERASURE_POLICIES), `Subset of ${ERASURE_POLICIES} (all)`),
  output_dir: optionalPath.describe("Directory for erasure.json and erasure.html"),
};

export const rolloutBenchOptions = {
  ...benchModelOptions,
  prompts: optionalRowCount.describe("Prompts per batch"),
  samples: optionalRowCount.describe("Samples per prompt"),
  prompt_tokens: optionalTokenCount.describe("Tokens per prompt"),
  new_tokens: optionalTokenCount.describe("Tokens per sample"),
  share,
  ...timingOptions,
};

export const trainBenchOptions = {
  ...benchModelOptions,
  sequences: optionalRowCount.describe("Sequences per pass"),
  sequence_tokens: optionalTokenCount.describe("Tokens per sequence"),
  ...timingOptions,
};

export const lossBenchOptions = {
  ...benchModelOptions,
  rows: optionalTokenCount.describe("Rows, each with one target"),
  hidden_size: positiveCount.max(MAX_HIDDEN_SIZE).optional().describe("Overrides the model's"),
  vocab_size: z.int().min(2).max(MAX_TOKENS).optional().describe("Overrides the model's"),
  ...timingOptions,
};

export const stepBenchOptions = {
  ...benchModelOptions,
  kind: z.enum(["both", "reference", "default"]).default("both").describe("Step type to run"),
  prompts: optionalRowCount.describe("Prompts per step"),
  prompt_tokens: optionalTokenCount.describe("Tokens per prompt"),
  thoughts: groupSizeSchema.describe("Thoughts per prompt"),
  thought_tokens: optionalTokenCount.describe("Tokens per thought"),
  states: groupSizeSchema.describe("States per thought"),
  state_tokens: optionalTokenCount.describe("Tokens per state"),
  continuation_tokens: optionalTokenCount.describe("Tokens per continuation, with its state"),
  share,
  ...timingOptions,
  repeats: timingOptions.repeats.default(1).describe(timingOptions.repeats.description ?? ""),
};

export type BenchModelOptions = ParsedOptions<typeof benchModelOptions>;
export type TimingOptions = ParsedOptions<typeof timingOptions>;
