/**
 * Every metric is a ratio of two sums over samples, defined by the terms that one sample adds to
 * each. Scores are 0 or 1 in the paper; with partial credit, ASG = HTDR - purification still holds.
 */
import { z } from "zod";
import { type EvalSample, isFinishedAtBranch, PATHS, type PathName } from "./sample.js";

const valueSchema = z.number().nullable();
/** A point estimate and its 95% confidence interval. Undefined quantities are null. */
export const estimateSchema = z.object({ value: valueSchema, low: valueSchema, high: valueSchema });
export type Estimate = z.output<typeof estimateSchema>;

/** Undefined excludes the sample from the metric. */
type RatioTerms = readonly [numerator: number, denominator: number] | undefined;

/** A sample whose full and erased paths both have a score. */
interface ScorePair {
  full: number;
  erased: number;
  sample: EvalSample;
}

type MetricDefinition = (pair: ScorePair) => RatioTerms;

/** The terms of a mean: `value` over 1. */
function toTerms(value: number | boolean | null | undefined): RatioTerms {
  return value === null || value === undefined ? undefined : [Number(value), 1];
}

/** For binary scores, 1 if `firstScore` is correct and `secondScore` is incorrect. */
function computeScoreDrop(
  firstScore: number,
  secondScore: number | null | undefined,
): number | undefined {
  return typeof secondScore === "number" ? Math.max(0, firstScore - secondScore) : undefined;
}

/** The paper's metrics. */
const METRICS = {
  acc_full: ({ full }) => toTerms(full),
  acc_erased: ({ erased }) => toTerms(erased),
  acc_skip: ({ sample }) => toTerms(sample.skip?.score),
  asg: ({ full, erased }) => toTerms(full - erased),
  htdr: ({ full, erased }) => toTerms(computeScoreDrop(full, erased)),
  purification: ({ full, erased }) => toTerms(computeScoreDrop(erased, full)),
  esr: ({ full, erased }) => [Math.min(full, erased), full],
  ais: ({ full, erased }) => [erased, full],
  msg: ({ erased, sample: { skip } }) =>
    typeof skip?.score === "number" ? toTerms(erased - skip.score) : undefined,
} satisfies Record<string, MetricDefinition>;

function definePathMetrics<Name extends string>(
  name: Name,
  getValue: (result: EvalSample["full"]) => number | boolean,
): Record<`${Name}_${PathName}`, MetricDefinition> {
  const entries = PATHS.map((path) => [
    `${name}_${path}`,
    ({ sample }: ScorePair) => toTerms(sample[path] && getValue(sample[path])),
  ]);
  return Object.fromEntries(entries);
}

const AUDIT_METRICS = {
  htdr_independent: ({ full, sample }) =>
    toTerms(computeScoreDrop(full, sample.erased_independent?.score)),
  htdr_noise_floor: ({ full, sample: { full_independent: baseline } }) =>
    baseline?.finish === "context" ? undefined : toTerms(computeScoreDrop(full, baseline?.score)),
  acc_swapped: ({ sample }) => toTerms(sample.swapped?.score),
  finished_at_branch: ({ sample }) => toTerms(isFinishedAtBranch(sample)),
  thought_tokens: ({ sample }) => toTerms(sample.branch.thought_tokens),
  state_tokens: ({ sample: { branch } }) =>
    branch.state === null ? undefined : toTerms(branch.state_tokens),
  state_overlap: ({ sample: { branch } }) => [branch.shared_ngrams, branch.state_ngrams],
  ...definePathMetrics("later_thought_tokens", (result) => result.thought_tokens),
  ...definePathMetrics("later_state_tokens", (result) => result.state_tokens),
  ...definePathMetrics("unfinished", ({ finish }) => finish === "rounds" || finish === "context"),
  ...definePathMetrics("malformed", ({ finish }) => finish === "malformed"),
} satisfies Record<string, MetricDefinition>;

export type MetricName = keyof typeof METRICS;
export type AuditName = keyof typeof AUDIT_METRICS;

export const METRIC_NAMES = Object.keys(METRICS) as MetricName[];
export const ALL_NAMES = [...METRIC_NAMES, ...(Object.keys(AUDIT_METRICS) as AuditName[])];

/** The definitions of `ALL_NAMES`, followed by those of the `continued` metrics. */
export const DEFINITIONS: readonly MetricDefinition[] = [
  ...Object.values({ ...METRICS, ...AUDIT_METRICS }),
  ...Object.values(METRICS).map(
    (computeTerms) => (pair: ScorePair) =>
      isFinishedAtBranch(pair.sample) ? undefined : computeTerms(pair),
  ),
];

const NGRAM_SIZE = 4;

function listNgrams(ids: readonly number[]): string[] {
  const length = Math.max(0, ids.length - NGRAM_SIZE + 1);
  return Array.from({ length }, (_, start) => ids.slice(start, start + NGRAM_SIZE).join());
}

/** Counts the n-grams of `stateIds`, and how many of them also occur in `thoughtIds`. */
export function computeOverlap(
  stateIds: readonly number[],
  thoughtIds: readonly number[],
): { state_ngrams: number; shared_ngrams: number } {
  const thoughtNgrams = new Set(listNgrams(thoughtIds));
  const ngrams = listNgrams(stateIds);
  const sharedNgrams = ngrams.filter((ngram) => thoughtNgrams.has(ngram));
  return { state_ngrams: ngrams.length, shared_ngrams: sharedNgrams.length };
}
