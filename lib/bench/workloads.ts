import { mapRange } from "../algorithms/objective.js";
import type { ExecutionContext } from "../common/progress.js";
import { deriveSeed } from "../common/random.js";
import { type Context, EMPTY_CONTEXT } from "../engine/context.js";
import type { Engine } from "../engine/engine.js";
import { packSequences, type TrainingSequence } from "../engine/pack.js";
import { runPass } from "../engine/passes.js";
import type { SampleRequest } from "../engine/request.js";
import { createRandomIds, createRandomPrompt } from "./benchmark-model.js";

export interface Throughput {
  tokens: number;
  seconds: number;
  tokensPerSecond: number;
}

interface PromptSizes {
  prompts?: number;
  promptTokens: number;
}

/** One timed run. It starts from an empty cache, and excludes its setup from the time. */
export type Workload = () => Promise<Throughput>;

export const UNFILTERED_SAMPLING = { temperature: 1, topK: 0, topP: 1 };
const LOSS_SPEC = { epsilonLow: 0.2, epsilonHigh: 0.2, beta: 0 };

export async function measureSeconds(task: () => Promise<unknown>): Promise<number> {
  const startTimeMs = performance.now();
  await task();
  return (performance.now() - startTimeMs) / 1000;
}

export async function measureThroughput(
  tokens: number,
  task: () => Promise<unknown>,
): Promise<Throughput> {
  const seconds = await measureSeconds(task);
  return { tokens, seconds, tokensPerSecond: tokens / seconds };
}

/** A request for exactly `maxTokens` tokens, with no stop token. `index` selects the seed. */
export function createRequest(context: Context, maxTokens: number, index: number): SampleRequest {
  const sampling = UNFILTERED_SAMPLING;
  const seed = deriveSeed(index);
  return { context, forced: [], maxTokens, stopTokenIds: [], sampling, seed, priority: 0 };
}

/** The returned function samples `rowCount` sequences, which cycle through the random prompts. */
function createSampler(engine: Engine, sizes: PromptSizes, signal?: AbortSignal) {
  const { prompts = 1, promptTokens } = sizes;
  const contexts = Array.from({ length: prompts }, (_, index) =>
    createRandomPrompt(engine, promptTokens, index),
  );
  return (rowCount: number, maxTokens: number) =>
    mapRange(rowCount, (rowIndex) =>
      engine.sample({
        ...createRequest(contexts[rowIndex % prompts], maxTokens, rowIndex),
        signal,
      }),
    );
}

/** Times `newTokens` decode steps of `samples` sequences per prompt, excluding the prefill. */
export function createDecodeWorkload(
  engine: Engine,
  sizes: PromptSizes & { samples: number; newTokens: number },
  signal?: AbortSignal,
): Workload {
  const { prompts = 1, samples, newTokens } = sizes;
  const sampleRows = createSampler(engine, sizes, signal);
  const rowCount = prompts * samples;
  return async () => {
    await engine.clearCache();
    await sampleRows(prompts, 1);
    // The first token is sampled from the prompt's cached hidden state, without a forward pass.
    return measureThroughput(rowCount * newTokens, () => sampleRows(rowCount, 1 + newTokens));
  };
}

/** Times the prefill of each prompt and the sampling of its first token. */
export function createPrefillWorkload(
  engine: Engine,
  sizes: PromptSizes,
  signal?: AbortSignal,
): Workload {
  const { prompts = 1, promptTokens } = sizes;
  const sampleRows = createSampler(engine, sizes, signal);
  return async () => {
    await engine.clearCache();
    return measureThroughput(prompts * promptTokens, () => sampleRows(prompts, 1));
  };
}

/** Sequences with no shared prefix and a target on every row. The engine needs an optimizer. */
export function createTrainingWorkload(
  engine: Engine,
  { sequences, tokens }: { sequences: number; tokens: number },
): Workload {
  const trainingSequences = Array.from({ length: sequences }, (_, index): TrainingSequence => {
    const ids = createRandomIds(engine.tokenizerSize, tokens + 1, "sequence", index);
    return {
      context: EMPTY_CONTEXT,
      ids,
      logprobs: ids.map((_, position) => (position === 0 ? null : 0)),
      supervised: true,
      temperature: 1,
      weight: 1 / (sequences * tokens),
      advantage: 1,
    };
  });
  return async () => {
    await engine.clearGradients();
    return measureThroughput(sequences * tokens, () => {
      const batches = packSequences(trainingSequences, engine.plan, false);
      return runPass(engine, trainingSequences, batches, "gradient", LOSS_SPEC);
    });
  };
}

/** Returns the median-duration run of `repeatCount` runs, after one warm-up run. */
export async function measureMedianRun<Run extends { seconds: number }>(
  workload: () => Promise<Run>,
  repeatCount: number,
  stage = "bench",
  { signal, onProgress }: ExecutionContext = {},
): Promise<Run> {
  const runs: Run[] = [];
  for (let runIndex = 0; runIndex <= repeatCount; runIndex++) {
    signal?.throwIfAborted();
    runs.push(await workload());
    onProgress?.({ stage, done: runIndex + 1, total: repeatCount + 1 });
  }
  const timedRuns = runs.slice(1).sort((first, second) => first.seconds - second.seconds);
  return timedRuns[Math.floor(repeatCount / 2)];
}

export function computeMedian(values: readonly number[]): number {
  const sortedValues = values.toSorted((first, second) => first - second);
  const middleIndex = (sortedValues.length - 1) / 2;
  return (sortedValues[Math.floor(middleIndex)] + sortedValues[Math.ceil(middleIndex)]) / 2;
}
