/** The data passed to the page script. Shared by Node and the browser, so it imports only types. */
import type { Estimate } from "../eval/metrics.js";
import type { EvalSample, PathResult } from "../eval/sample.js";

export type Point = readonly [step: number, value: number];

export const LENGTH_LABELS = {
  thought: "Thought",
  state: "State",
  full: "Later thoughts, full path",
  erased: "Later thoughts, erased path",
};
export type LengthName = keyof typeof LENGTH_LABELS;

/** The metrics plotted from a run's periodic evaluations. */
export const PERIODIC_METRIC_LABELS = {
  acc_full: "Accuracy, full path",
  acc_erased: "Accuracy, erased path",
  asg: "ASG",
  msg: "MSG",
};
export type PeriodicMetricName = keyof typeof PERIODIC_METRIC_LABELS;

export interface SampleIndex {
  /** The number of saved samples. The page may embed fewer. */
  total: number;
  /** One bitmask per embedded sample. Bit i is set if the sample matches `FILTERS[i]`. */
  matches: number[];
  /** Histograms of lengths in tokens. */
  lengths: Record<LengthName, [tokens: number, count: number][]>;
}

/** One column of the report: an arm, a run or an evaluation. */
export interface ReportColumn {
  label: string;
  accuracy?: Record<"full" | "erased" | "skip", Estimate>;
  curves: Record<string, Point[]>;
  tracked: ({ step: number } & Record<PeriodicMetricName, Estimate>)[];
  samples?: SampleIndex;
}

/** A chart of `value` by `size`, stored as JSON in a placeholder's `data-sweep` attribute. */
export interface Sweep {
  title: string;
  size: string;
  series: { label: string; color: string }[];
  points: { label: string; size: number; value: number }[];
}

export const DATA_ID = "data";

/** Samples per chunk. A chunk is one element of base64 gzipped JSON, decoded on demand. */
export const SAMPLES_PER_CHUNK = 50;

export function getChunkId(columnIndex: number, chunkIndex: number): string {
  return `samples-${columnIndex}-${chunkIndex}`;
}

function hasHigherScore(first: PathResult, second: PathResult | undefined): boolean {
  return first.score !== null && typeof second?.score === "number" && first.score > second.score;
}

export function isExcluded({ full, erased }: EvalSample): boolean {
  return full.finish === "context" || full.score === null || erased.score === null;
}

type Predicate = (sample: EvalSample) => boolean;

function matchIncluded(predicate: Predicate): Predicate {
  return (sample) => !isExcluded(sample) && predicate(sample);
}

function createScoreFilter(score: number): Predicate {
  return matchIncluded(({ full, erased }) => full.score === score && erased.score === score);
}

export const FILTERS: readonly (readonly [label: string, predicate: Predicate])[] = [
  ["All samples", () => true],
  ["Full right, erased wrong", matchIncluded(({ full, erased }) => hasHigherScore(full, erased))],
  ["Full wrong, erased right", matchIncluded(({ full, erased }) => hasHigherScore(erased, full))],
  ["Erased right, skip wrong", matchIncluded(({ erased, skip }) => hasHigherScore(erased, skip))],
  ["Full and erased right", createScoreFilter(1)],
  ["Full and erased wrong", createScoreFilter(0)],
  ["Finished at the branch", matchIncluded(({ erased }) => erased.rounds.length === 0)],
  [
    "Unfinished or malformed",
    ({ full, erased }) => full.finish !== "stop" || erased.finish !== "stop",
  ],
  ["Excluded from the metrics", isExcluded],
];
