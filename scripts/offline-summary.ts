// Formats the results of the offline bundle's completed steps, with the targets for an H100.
import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import type { Benchmark } from "../lib/bench/measurement.js";
import type { StepBenchmark } from "../lib/bench/step.js";

/** Returns undefined if the JSON result file of `stepName` is missing or truncated. */
export function readResult<Result>(directory: string, stepName: string): Result | undefined {
  const path = join(directory, `${stepName}.json`);
  try {
    return existsSync(path) ? JSON.parse(readFileSync(path, "utf8")) : undefined;
  } catch (error) {
    if (error instanceof SyntaxError) return undefined;
    throw error;
  }
}

/** Formats the results in `directory` as a Markdown table. */
export function formatSummary(directory: string): string {
  const readStep = (name: string) => readResult<StepBenchmark>(directory, name)?.results[0];
  const [tree, defaultStep, flat] = ["reference-step", "default-step", "flat-step"].map(readStep);
  const train = readResult<Benchmark<unknown>>(directory, "train");
  const lossResult = readResult<Benchmark<unknown>>(directory, "loss")?.results[0];
  const peerResult = readResult<{ seconds: number }>(directory, "peer");
  const timings = tree?.time;
  const flops = train && train.results[0].share_of_limit * train.limits.flops_per_second;
  const peerRatio = tree && peerResult && peerResult.seconds / tree.seconds;
  const typescriptPercent = tree && (100 * tree.time.typescript) / tree.seconds;
  const erasurePercent =
    timings && (100 * timings.erasure) / (timings.decode + timings.prefill + timings.erasure);

  const rows: [metric: string, value: number | undefined, target: string][] = [
    ["Reference step, s", tree?.seconds, "11"],
    ["The PyTorch and Triton peer, times as long", peerRatio, "2"],
    ["cerl without sharing, times as long", tree && flat && flat.seconds / tree.seconds, ""],
    ["Default step, times its limit", defaultStep && 1 / defaultStep.share_of_limit, "1.3"],
    ["Forward and backward, TFLOP/s", flops && flops / 1e12, "593"],
    ["Loss and its gradients, ms", lossResult && lossResult.seconds * 1000, "41"],
    ["Its scratch, GB", lossResult && lossResult.pool_bytes / 1e9, "1.3"],
    ["Waiting for TypeScript, % of a step", typescriptPercent, "3"],
    ["Erasure, % of rollout", erasurePercent, "3"],
  ];
  const lines = rows.map(([metric, value, target]) => {
    const formattedValue = value === undefined ? "not measured" : Number(value.toPrecision(3));
    return `| ${metric} | ${formattedValue} | ${target} |`;
  });
  const header = "| Metric | Measured | Target on an H100, at the default sizes |";
  return [header, "|---|---|---|", ...lines, ""].join("\n");
}
