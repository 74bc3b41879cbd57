import { z } from "zod";
import type { ProtocolOptions } from "../options/eval.js";
import { bootstrapRatios, TAIL_PROBABILITY } from "./bootstrap.js";
import { ALL_NAMES, DEFINITIONS, type Estimate, estimateSchema, METRIC_NAMES } from "./metrics.js";
import { type EvalSample, isFinishedAtBranch, PATHS } from "./sample.js";

function createRecord<Name extends string, Value>(
  names: readonly Name[],
  getValue: (index: number) => Value,
): Record<Name, Value> {
  const entries = names.map((name, index) => [name, getValue(index)]);
  return Object.fromEntries(entries);
}

/** The schema of eval.json and of the output of `cerl eval --json`. */
export const evaluationSchema = z.object({
  ...createRecord(ALL_NAMES, () => estimateSchema),
  /** The metrics, excluding samples that finished at the branch. */
  continued: z.object(createRecord(METRIC_NAMES, () => estimateSchema)),
  /** The persistent-state sufficiency test: whether `continued.asg` is at most `margin`. */
  verdict: z.enum(["holds", "fails", "undecided"]),
  verdict_reason: z.string(),
  margin: z.number(),
  branch_round: z.int(),
  counts: z.object({
    problems: z.int(),
    samples: z.int(),
    /** The samples included in the metrics: `samples - outgrew_context - unscored`. */
    pairs: z.int(),
    outgrew_context: z.int(),
    unscored: z.int(),
    /** The pairs that continued after the branch. */
    continued: z.int(),
    reward_timeouts: z.int(),
  }),
});

export type Evaluation = z.output<typeof evaluationSchema>;

/** Uses the `continued` metrics: samples that finished at the branch would bias ASG towards 0. */
function computeVerdict(
  { asg, acc_full, acc_erased }: Record<"asg" | "acc_full" | "acc_erased", Estimate>,
  { pairs, problems }: { pairs: number; problems: number },
  margin: number,
): [Evaluation["verdict"], string] {
  if (pairs === 0) return ["undecided", "no pair was scored"];
  if (asg.value === null) return ["undecided", "every rollout ended at the branch"];
  if (!acc_full.value && !acc_erased.value) {
    return ["undecided", "no answer after the branch was right"];
  }
  // Zero variance gives a zero-width interval, but a `minHalfWidth` fraction may be unobserved.
  const minHalfWidth = 1 - TAIL_PROBABILITY ** (1 / problems);
  const { value, low, high } = asg;
  const isSufficient = high !== null && Math.max(high, value + minHalfWidth) <= margin;
  const isDependent = low !== null && Math.min(low, value - minHalfWidth) > margin;
  if (isSufficient) return ["holds", `where rollouts go on, ASG is at most ${margin}`];
  if (isDependent) return ["fails", `where rollouts go on, ASG is above ${margin}`];
  return ["undecided", `too few problems to tell ASG from ${margin}`];
}

/** Accumulates metric terms per problem. Retains no sample text. */
export class MetricAccumulator {
  readonly #rows = new Map<number, Float64Array>();
  readonly #problemIndices = new Set<number>();
  readonly #continuedProblems = new Set<number>();
  readonly #counts = {
    samples: 0,
    pairs: 0,
    outgrew_context: 0,
    unscored: 0,
    continued: 0,
    reward_timeouts: 0,
  };

  get sampleCount(): number {
    return this.#counts.samples;
  }

  add(sample: EvalSample): void {
    const counts = this.#counts;
    const fullScore = sample.full.score;
    const erasedScore = sample.erased.score;
    this.#problemIndices.add(sample.problem);
    counts.samples++;
    if (PATHS.some((path) => sample[path]?.timed_out)) counts.reward_timeouts++;
    if (sample.full.finish === "context") counts.outgrew_context++;
    else if (fullScore === null || erasedScore === null) counts.unscored++;
    else this.#addPair(sample, fullScore, erasedScore);
  }

  async computeEvaluation({ seed, margin, branch_round }: ProtocolOptions): Promise<Evaluation> {
    const rows = [...this.#rows.values()];
    const estimates = await bootstrapRatios(rows, DEFINITIONS.length, seed);
    const metrics = createRecord(ALL_NAMES, (index) => estimates[index]);
    const continued = createRecord(METRIC_NAMES, (index) => estimates[ALL_NAMES.length + index]);
    const scoredCounts = { pairs: this.#counts.pairs, problems: this.#continuedProblems.size };
    const [verdict, verdict_reason] = computeVerdict(continued, scoredCounts, margin);
    const counts = { problems: this.#problemIndices.size, ...this.#counts };
    return { ...metrics, continued, verdict, verdict_reason, margin, branch_round, counts };
  }

  #addPair(sample: EvalSample, full: number, erased: number): void {
    this.#counts.pairs++;
    if (!isFinishedAtBranch(sample)) {
      this.#counts.continued++;
      this.#continuedProblems.add(sample.problem);
    }
    const termCount = 2 * DEFINITIONS.length;
    const row = this.#rows.getOrInsertComputed(sample.problem, () => new Float64Array(termCount));
    const pair = { full, erased, sample };
    for (const [index, computeTerms] of DEFINITIONS.entries()) {
      const [numerator, denominator] = computeTerms(pair) ?? [0, 0];
      row[2 * index] += numerator;
      row[2 * index + 1] += denominator;
    }
  }
}
