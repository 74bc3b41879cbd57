import { Engine } from "../engine/engine.js";
import { createRandomModel } from "../models/random.js";
import type { BenchModelOptions, TimingOptions } from "../options/bench.js";
import type { BenchmarkSetup } from "./benchmark-model.js";
import { type MachineLimits, Roofline } from "./roofline.js";
import { createDecodeWorkload, createPrefillWorkload, type Workload } from "./workloads.js";

export type TimingSetup = BenchmarkSetup<BenchModelOptions & TimingOptions>;

const GIGA = 1e9;
const RUN_COUNT = 4;
const MLP_RATIO = 6;

/** Models whose time is dominated by matrix products, and whose weights exceed every cache. */
const PROBE_SIZES = {
  cpu: { width: 2048, prompts: 12, promptTokens: 32, newTokens: 8 },
  cuda: { width: 4096, prompts: 126, promptTokens: 32, newTokens: 64 },
};

async function measureBestRate(workload: Workload, signal?: AbortSignal): Promise<number> {
  let bestRate = 0;
  for (let runIndex = 0; runIndex < RUN_COUNT; runIndex++) {
    signal?.throwIfAborted();
    bestRate = Math.max(bestRate, (await workload()).tokensPerSecond);
  }
  return bestRate;
}

async function measureLimits(setup: TimingSetup): Promise<MachineLimits> {
  const { device, executionContext } = setup;
  const { width, prompts, promptTokens, newTokens } = PROBE_SIZES[device.kind];
  const config = {
    num_hidden_layers: 4,
    hidden_size: width,
    intermediate_size: MLP_RATIO * width,
    num_attention_heads: 4,
    head_dim: 64,
    vocab_size: 512,
    dtype: "bfloat16",
  };
  const name = "the roofline probe model";
  const model = { ...(await createRandomModel({ config, seed: 0 })), name };
  const options = { ...setup.options, kernel_variants: "default" };
  await using engine = await Engine.open(model, options, { device }, executionContext);
  const unit = { bytes_per_second: 1, flops_per_second: 1 };
  const { layerParameters, elementBytes } = new Roofline(model.architecture, engine.dtype, unit);
  const decode = createDecodeWorkload(engine, { samples: 1, promptTokens, newTokens });
  const prefillWorkload = createPrefillWorkload(engine, { prompts, promptTokens });
  const { signal } = executionContext;
  return {
    bytes_per_second: elementBytes * layerParameters * (await measureBestRate(decode, signal)),
    flops_per_second: 2 * layerParameters * (await measureBestRate(prefillWorkload, signal)),
  };
}

/** `limit_gbps` and `limit_gflops` if set, or else the engine's best measured matmul rates. */
export async function resolveMachineLimits(setup: TimingSetup): Promise<MachineLimits> {
  const { limit_gbps: gbps, limit_gflops: gflops } = setup.options;
  const overrides = {
    ...(gbps && { bytes_per_second: gbps * GIGA }),
    ...(gflops && { flops_per_second: gflops * GIGA }),
  };
  if (gbps && gflops) return overrides as MachineLimits;
  return { ...(await measureLimits(setup)), ...overrides };
}
