import { type LossSpec, WORDS } from "../addon/types.js";
import type { Engine } from "./engine.js";
import { type MicroBatch, packSequences, TARGET, type TrainingSequence } from "./pack.js";

/** Float offsets in a target's `LossOutput` record. */
const RESULT_OFFSETS = { logprob: 0, entropy: 1, loss: 2, kl: 3, clipped: 4 };
const SCORING_LOSS: LossSpec = { epsilonLow: 0, epsilonHigh: 0, beta: 0 };

/** Sums over the targets of a pass. `gap` sums |trainer logprob - sampler logprob|. */
const ZERO_SUMS = { loss: 0, entropy: 0, kl: 0, clipped: 0, gap: 0, targets: 0, policyTargets: 0 };
type PassSums = typeof ZERO_SUMS & { maxGap: number };

/**
 * Reduces `partialSums`, such as one per rank, to metrics. `entropy` is the mean over all targets, and
 * the other means are over the policy targets. A mean of no targets is null.
 */
export function computePassMetrics(partialSums: readonly PassSums[]) {
  const sumField = (name: keyof PassSums): number =>
    partialSums.reduce((sum, partial) => sum + partial[name], 0);
  const computeMean = (name: keyof PassSums, count: number): number | null =>
    count > 0 ? sumField(name) / count : null;
  const policyTargetCount = sumField("policyTargets");
  return {
    loss: sumField("loss"),
    kl: computeMean("kl", policyTargetCount),
    clipShare: computeMean("clipped", policyTargetCount),
    logprobGap: computeMean("gap", policyTargetCount),
    maxLogprobGap:
      policyTargetCount > 0 ? Math.max(...partialSums.map(({ maxGap }) => maxGap)) : null,
    entropy: computeMean("entropy", sumField("targets")),
  };
}

/** Writes the reference's log-probabilities into the batches' targets. */
export async function scoreReference(engine: Engine, batches: MicroBatch[]): Promise<void> {
  for (const { batch } of batches) {
    const results = await engine.forwardBackward(batch, "reference", SCORING_LOSS);
    const floatView = new Float32Array(batch.targets.buffer);
    for (let targetIndex = 0; targetIndex < floatView.length / WORDS.target; targetIndex++) {
      const logprob = results[targetIndex * WORDS.targetResult + RESULT_OFFSETS.logprob];
      floatView[targetIndex * WORDS.target + TARGET.reference] = logprob;
    }
  }
}

/** In the result, `logprobs` has the trainer's values per sequence; null for a non-target id. */
export async function runPass(
  engine: Engine,
  sequences: readonly TrainingSequence[],
  batches: readonly MicroBatch[],
  kind: "score" | "gradient",
  loss: LossSpec,
) {
  const logprobs = sequences.map((sequence) => sequence.logprobs.slice());
  const sums = { ...ZERO_SUMS, maxGap: 0 };
  for (const { batch, sequenceIndices, tokenIndices } of batches) {
    const isLastMicroBatch = kind === "gradient" && batch === batches.at(-1)?.batch;
    const results = await engine.forwardBackward(batch, kind, loss, isLastMicroBatch);
    for (const [targetIndex, sequenceIndex] of sequenceIndices.entries()) {
      const wordOffset = targetIndex * WORDS.targetResult;
      const tokenIndex = tokenIndices[targetIndex];
      logprobs[sequenceIndex][tokenIndex] = results[wordOffset + RESULT_OFFSETS.logprob];
      sums.targets++;
      sums.loss += results[wordOffset + RESULT_OFFSETS.loss];
      sums.entropy += results[wordOffset + RESULT_OFFSETS.entropy];
      if (sequences[sequenceIndex].supervised) continue;
      const samplerLogprob = sequences[sequenceIndex].logprobs[tokenIndex] ?? 0;
      const gap = Math.abs(results[wordOffset + RESULT_OFFSETS.logprob] - samplerLogprob);
      sums.policyTargets++;
      sums.kl += results[wordOffset + RESULT_OFFSETS.kl];
      sums.clipped += results[wordOffset + RESULT_OFFSETS.clipped];
      sums.gap += gap;
      sums.maxGap = Math.max(sums.maxGap, gap);
    }
  }
  return { ...computePassMetrics([sums]), sums, logprobs };
}

/** Returns the log-probability of each id in its context, computed without the KV cache. */
export async function scoreSequences(
  engine: Engine,
  inputs: readonly Pick<TrainingSequence, "context" | "ids">[],
  temperature = 1,
): Promise<number[][]> {
  const sequences = inputs.map(({ context, ids }) => {
    engine.checkTokenIds(ids);
    const logprobs = ids.map(() => 0);
    return { context, ids, logprobs, supervised: true, temperature, weight: 0, advantage: 0 };
  });
  const batches = packSequences(sequences, engine.plan);
  const { logprobs } = await runPass(engine, sequences, batches, "score", SCORING_LOSS);
  return logprobs.map((values) => values.filter((value) => value !== null));
}
