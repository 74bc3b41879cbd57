import { existsSync } from "node:fs";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { lockOutputDirectory } from "../common/output-directory.js";
import type { ExecutionContext } from "../common/progress.js";
import {
  DEMO_LIMITS,
  DEMO_WORDS,
  generateDemoProblems,
  generateLongAnswerExamples,
  generateWarmStartExamples,
} from "../data/demo.js";
import { writeProblems } from "../data/write.js";
import { createRandomModel } from "../models/random.js";
import type { ModelSource } from "../models/types.js";
import { demoOptions } from "../options/compare.js";
import { type OptionsInput, type ParsedOptions, parseOptions } from "../options/parse.js";
import type { Problem } from "../rewards/types.js";
import {
  COLD_START_FILE,
  type ComparisonPlan,
  createRlRecipes,
  LONG_ANSWER_FILE,
  parseArms,
  type Recipe,
} from "./plan.js";
import { type Comparison, runComparison, saveModelOnce } from "./stages.js";

type Options = ParsedOptions<typeof demoOptions>;

const INITIAL_MODEL_DIRECTORY = "initial-model";
const TRAIN_FILE = "train.jsonl";
const TEST_FILE = "test.jsonl";

const MODEL_CONFIG = {
  model_type: "llama",
  hidden_size: 64,
  intermediate_size: 128,
  num_hidden_layers: 2,
  num_attention_heads: 4,
  rope_theta: 1000,
  max_position_embeddings: 512,
  tie_word_embeddings: false,
};
const EMBEDDING_STD = 0.3;
/** A matrix's initial standard deviation is its gain / sqrt(fan-in). */
const GAINS: Readonly<Record<string, number>> = { o_proj: 0.2, down_proj: 0.2, lm_head: 0.5 };
const DEFAULT_GAIN = 0.7;

/** Memory limit per arm, because several arms share a device. */
const MEMORY_GB = 1;
const SFT_BATCH_SIZE = 32;
/** Long-answer SFT takes this fraction of the warm start's steps. */
const LONG_SFT_FRACTION = 1 / 6;
const TRAIN_PROBLEM_COUNT = 16_000;
const MAX_SAMPLED_TOKENS = 4_000_000;

const NOTES = [
  "This is a 90k-parameter model on a toy task. The warm-start data plants the dependence: its " +
    "states keep a random half of the values that its thoughts work out.",
  "Long-answer SFT is taught to write everything down, which can close the gap too. CERL has only " +
    "its reward to find the smallest sufficient state, of 5 tokens. Compare their State rows.",
  "CERL uses replay of warm-start thoughts, which is our addition to the paper's method.",
  "The demo tests the method and the engine. It says nothing about large models.",
];

export function createInitialModel(seed: number, words = DEMO_WORDS): Promise<ModelSource> {
  const getInitStd = (name: string, [, fanIn]: readonly number[]): number => {
    if (name.includes("embed_tokens")) return EMBEDDING_STD;
    return (GAINS[name.split(".").at(-2) ?? ""] ?? DEFAULT_GAIN) / Math.sqrt(fanIn);
  };
  return createRandomModel({ config: MODEL_CONFIG, seed, words, deviation: getInitStd });
}

function createPlan(options: Options): ComparisonPlan {
  const { output_dir: directory, seed, device, dtype, kernel_variants, max_steps } = options;
  const memory_gb = options.memory_gb ?? MEMORY_GB;
  // The model is too small for multithreading, so arms run concurrently on one thread each.
  const engineOptions = { seed, device, dtype, memory_gb, kernel_variants, threads: 1 };
  const sharedOptions = {
    ...engineOptions,
    ...DEMO_LIMITS,
    skip_state: ";{round}",
    adam_beta2: 0.98,
    lr_scheduler_type: "linear",
    save_total_limit: 1,
  } as const;
  const sftRecipe: Recipe = {
    ...sharedOptions,
    method: "sft",
    data: join(directory, COLD_START_FILE),
    max_steps: options.sft_steps,
    batch_size: SFT_BATCH_SIZE,
    learning_rate: 5e-3,
    weight_decay: 0.1,
    warmup_steps: 30,
    lr_decay_share: 0.4,
  };
  const longSftRecipe: Recipe = {
    ...sftRecipe,
    data: join(directory, LONG_ANSWER_FILE),
    max_steps: Math.ceil(options.sft_steps * LONG_SFT_FRACTION),
    learning_rate: 2e-3,
  };
  const cerlRecipe: Recipe = {
    ...sharedOptions,
    ...(max_steps ? { max_steps } : { max_sampled_tokens: MAX_SAMPLED_TOKENS }),
    data: join(directory, TRAIN_FILE),
    batch_size: 8,
    num_generations: 2,
    num_states: 4,
    learning_rate: 6e-4,
    lr_decay_share: 0.3,
    curriculum_steps: 0,
    length_scale: 10,
    postponement_scale: 16,
    loss_denominator: 512,
    replay_data: sftRecipe.data,
    replay_size: 8,
    replay_weight: 4,
  };
  return {
    directory,
    title: "cerl demo",
    notes: NOTES,
    model: join(directory, INITIAL_MODEL_DIRECTORY),
    arms: parseArms(options.arms),
    recipes: { warm_start: sftRecipe, long_sft: longSftRecipe, ...createRlRecipes(cerlRecipe) },
    evaluation: { ...engineOptions, data: join(directory, TEST_FILE) },
    concurrency: options.threads ?? availableParallelism(),
  };
}

/** Runs a comparison on a tiny model and task, both generated locally. */
export async function demo(
  rawOptions: OptionsInput<typeof demoOptions> = {},
  executionContext: ExecutionContext = {},
): Promise<Comparison> {
  const options = parseOptions(demoOptions, rawOptions);
  const { seed, sft_steps, eval_limit } = options;
  const plan = createPlan(options);
  const exemptOptions = ["output_dir", "arms", "threads", "memory_gb", "kernel_variants"];
  const identity = { kind: "demo", options, exemptOptions, fingerprints: {} };
  await using lock = await lockOutputDirectory(plan.directory, identity, executionContext);

  const exampleCount = sft_steps * SFT_BATCH_SIZE;
  const generatorsByFile: Record<string, () => Problem[]> = {
    [COLD_START_FILE]: () => generateWarmStartExamples(exampleCount, seed),
    [LONG_ANSWER_FILE]: () =>
      generateLongAnswerExamples(Math.ceil(exampleCount * LONG_SFT_FRACTION), seed),
    [TRAIN_FILE]: () => generateDemoProblems("train", TRAIN_PROBLEM_COUNT, seed),
    [TEST_FILE]: () => generateDemoProblems("test", eval_limit, seed),
  };
  for (const [name, createProblems] of Object.entries(generatorsByFile)) {
    const filePath = join(lock.directory, name);
    if (!existsSync(filePath)) await writeProblems(filePath, createProblems());
  }
  await saveModelOnce(plan.model, () => createInitialModel(seed));
  return await runComparison(plan, executionContext);
}
