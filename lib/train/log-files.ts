export const METRICS_FILE = "metrics.jsonl";
/** Timings have a separate file, so that the other logs are reproducible byte for byte. */
export const TIMINGS_FILE = "timings.jsonl";
export const ROLLOUTS_FILE = "rollouts.jsonl";
export const EVALS_FILE = "evals.jsonl";
