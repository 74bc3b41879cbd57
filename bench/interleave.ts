// Interleaves the candidates' runs, so that drift in the machine's speed affects all equally.
import { setTimeout as sleep } from "node:timers/promises";
import { computeMedian } from "../lib/bench/workloads.js";
import type { Candidate } from "./workload-spec.js";

/** The delay before each run, so that the previous candidate's threads stop busy-waiting. */
const PAUSE_MS = 250;
/** A setting that has never reached this fraction of its system's best rate is not run again. */
const MIN_RATE_FRACTION = 2 / 3;

export interface Ranking {
  name: string;
  setting: string;
  /** Tokens per second. */
  median: number;
  runs: number[];
}

/** Returns each system's best setting, in the order of `candidates`. */
export async function measureInterleaved(
  candidates: Candidate[],
  runCount: number,
): Promise<Ranking[]> {
  for (const candidate of candidates) await candidate.warmUp?.();
  let entries = candidates.map((candidate) => ({ ...candidate, runs: [] as number[] }));
  const getBestRate = (name: string): number =>
    Math.max(...entries.filter((entry) => entry.name === name).flatMap(({ runs }) => runs));
  for (let runIndex = 0; runIndex < runCount; runIndex++) {
    for (const { run, runs } of entries) {
      await sleep(PAUSE_MS);
      runs.push(await run());
    }
    entries = entries.filter(
      ({ name, runs }) => Math.max(...runs) >= MIN_RATE_FRACTION * getBestRate(name),
    );
  }
  const bestRankings = new Map<string, Ranking>();
  for (const { name, setting, runs } of entries) {
    const ranking = { name, setting, median: computeMedian(runs), runs };
    if (ranking.median > (bestRankings.get(name)?.median ?? 0)) bestRankings.set(name, ranking);
  }
  return [...bestRankings.values()];
}
