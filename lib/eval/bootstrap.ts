import { setImmediate as yieldToEventLoop } from "node:timers/promises";
import { Random } from "../common/random.js";
import type { Estimate } from "./metrics.js";

/** The probability mass in each tail outside the interval. */
export const TAIL_PROBABILITY = 0.025;
const RESAMPLE_COUNT = 1000;
const ADDITIONS_PER_YIELD = 4_000_000;

function sumRows(rows: readonly Float64Array[], weights: Int32Array, sums: Float64Array): void {
  sums.fill(0);
  for (let index = 0; index < rows.length; index++) {
    const weight = weights[index];
    if (weight === 0) continue;
    const row = rows[index];
    for (let columnIndex = 0; columnIndex < row.length; columnIndex++)
      sums[columnIndex] += weight * row[columnIndex];
  }
}

function computeRatio(sums: Float64Array, index: number): number | null {
  return sums[2 * index + 1] === 0 ? null : sums[2 * index] / sums[2 * index + 1];
}

function computeInterval(replicates: readonly number[]): Pick<Estimate, "low" | "high"> {
  if (replicates.length === 0) return { low: null, high: null };
  const sorted = Float64Array.from(replicates).sort();
  const tailCount = Math.floor(TAIL_PROBABILITY * (sorted.length - 1));
  return { low: sorted[tailCount], high: sorted[sorted.length - 1 - tailCount] };
}

/**
 * Computes percentile intervals of ratios of sums. Each row is one problem, with a numerator and a
 * denominator per ratio. Resampling rows keeps a problem's samples together and the paths paired.
 */
export async function bootstrapRatios(
  rows: readonly Float64Array[],
  ratioCount: number,
  seed: number,
): Promise<Estimate[]> {
  const sums = new Float64Array(2 * ratioCount);
  const weights = new Int32Array(rows.length).fill(1);
  sumRows(rows, weights, sums);
  const values = Array.from({ length: ratioCount }, (_, index) => computeRatio(sums, index));

  const random = new Random(seed, "bootstrap");
  const replicates = values.map((): number[] => []);
  const resamplesPerYield = Math.ceil(ADDITIONS_PER_YIELD / (rows.length * sums.length));
  // The variance between problems cannot be estimated from a single row.
  for (let resample = 1; resample <= RESAMPLE_COUNT && rows.length > 1; resample++) {
    weights.fill(0);
    for (let drawIndex = 0; drawIndex < rows.length; drawIndex++)
      weights[random.nextInt(rows.length)]++;
    sumRows(rows, weights, sums);
    for (let index = 0; index < ratioCount; index++) {
      const value = computeRatio(sums, index);
      if (value !== null) replicates[index].push(value);
    }
    if (resample % resamplesPerYield === 0) await yieldToEventLoop();
  }
  return values.map((value, index) => ({ value, ...computeInterval(replicates[index]) }));
}
