import { Engine } from "../engine/engine.js";
import type { EngineSettings } from "../engine/initialize.js";
import { getRuntimeInfo, type RuntimeInfo } from "./benchmark-model.js";
import { resolveMachineLimits, type TimingSetup } from "./limits.js";
import { type MachineLimits, Roofline } from "./roofline.js";
import { measureMedianRun, type Throughput } from "./workloads.js";

export interface Measurement {
  name: string;
  tokens: number;
  seconds: number;
  tokens_per_second: number;
  /** The weights, optimizer state and workspace, and the pool's peak usage. */
  peak_bytes: number;
  /** The memory pool's portion of `peak_bytes`: KV pages or activations. */
  pool_bytes: number;
  limit_seconds: number;
  share_of_limit: number;
}

export interface Benchmark<Sizes, Result extends Measurement = Measurement> extends RuntimeInfo {
  limits: MachineLimits;
  sizes: Sizes;
  results: Result[];
}

/** `limitSeconds` is the roofline time. Fields of `Run` not in `Throughput` are also reported. */
export interface BenchmarkCase<Run extends Throughput = Throughput> {
  name: string;
  workload: () => Promise<Run>;
  limitSeconds: number;
}

/** Opens an engine with `settings`, and measures the cases on it in order. */
export async function runBenchmark<Sizes, Run extends Throughput>(
  setup: TimingSetup & { limits?: MachineLimits | undefined },
  sizes: Sizes,
  settings: EngineSettings,
  createCases: (engine: Engine, roofline: Roofline) => BenchmarkCase<Run>[],
): Promise<Benchmark<Sizes, Measurement & Omit<Run, keyof Throughput>>> {
  const { options, device, model, executionContext } = setup;
  const limits = setup.limits ?? (await resolveMachineLimits(setup));
  await using engine = await Engine.open(model, options, { device, ...settings }, executionContext);
  const roofline = new Roofline(model.architecture, engine.dtype, limits);
  const results = [];
  for (const { name, workload, limitSeconds } of createCases(engine, roofline)) {
    const run = await measureMedianRun(workload, options.repeats, name, executionContext);
    const { tokens, seconds, tokensPerSecond, ...details } = run;
    const passBytes = settings.optimizer ? await engine.measurePeakPassBytes() : 0;
    const poolBytes = Math.max(engine.stats.peakPages * engine.plan.pageBytes, passBytes);
    results.push({
      name,
      tokens,
      seconds,
      tokens_per_second: tokensPerSecond,
      peak_bytes: engine.plan.fixedBytes + poolBytes,
      pool_bytes: poolBytes,
      limit_seconds: limitSeconds,
      share_of_limit: limitSeconds / seconds,
      ...details,
    });
  }
  return { ...getRuntimeInfo(engine, options.threads), limits, sizes, results };
}
