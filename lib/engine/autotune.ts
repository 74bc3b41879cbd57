/** Coordinate descent over the kernel variants. */
import type { KernelVariant, WorkloadName } from "../addon/types.js";
import type { VariantValues } from "../addon/variants.js";

export interface AutotuneTarget {
  /** Returns the duration in seconds of each case of `workloads`, in a deterministic order. */
  measure(variants: VariantValues, workloads: readonly WorkloadName[]): Promise<number[]>;
  isCorrect(variants: VariantValues): Promise<boolean>;
}

/** A smaller speedup may be measurement noise. */
const MIN_SPEEDUP = 1.01;
/** No variant is benchmarked after this timeout, so that autotuning ends within a minute. */
const TIMEOUT_SECONDS = 40;

function computeGeometricSpeedup(baseline: number[], candidate: number[]): number {
  const logSum = baseline.reduce((sum, seconds, i) => sum + Math.log(seconds / candidate[i]), 0);
  return Math.exp(logSum / baseline.length);
}

/** Selects each variant's fastest correct value, from `initialValues`, which must be correct. */
export async function autotune(
  target: AutotuneTarget,
  variants: readonly KernelVariant[],
  initialValues: VariantValues,
  onVariantDone?: (doneCount: number) => void,
): Promise<VariantValues> {
  const deadline = performance.now() + TIMEOUT_SECONDS * 1000;
  let bestValues = initialValues;
  for (const [index, { name, values, workloads }] of variants.entries()) {
    if (performance.now() > deadline) break;
    const baseline = await target.measure(bestValues, workloads);
    const faster: { candidate: VariantValues; speedup: number }[] = [];
    for (const value of values.filter((value) => value !== bestValues[name])) {
      const candidate = { ...bestValues, [name]: value };
      const speedup = computeGeometricSpeedup(baseline, await target.measure(candidate, workloads));
      if (speedup >= MIN_SPEEDUP) faster.push({ candidate, speedup });
    }
    for (const { candidate } of faster.sort((first, second) => second.speedup - first.speedup)) {
      if (!(await target.isCorrect(candidate))) continue;
      bestValues = candidate;
      break;
    }
    onVariantDone?.(index + 1);
  }
  return bestValues;
}
