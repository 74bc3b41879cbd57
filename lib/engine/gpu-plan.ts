import { openNativeEngine } from "../addon/lifetime.js";
import { loadDevice } from "../addon/load.js";
import type { Dtype } from "../addon/types.js";
import { createAdapterSpec } from "../models/adapter.js";
import type { AdapterShape, Architecture } from "../models/types.js";
import { GPU_MEMORY_GIB, type GpuName } from "../options/engine.js";
import { computeGpuBudget, GIB, type MemoryRequirements, planMemory } from "./memory-plan.js";

export interface GpuPlanSettings extends MemoryRequirements {
  card: GpuName;
  dtype: Dtype;
  adapter?: AdapterShape;
  /** Overrides the GPU's memory size. */
  memory_gb?: number;
}

/**
 * Returns the plan that an engine would compute on `card`, given unlimited host memory. Every
 * addon has the same memory layout code, so the CPU addon measures it.
 */
export async function planGpuMemory(
  architecture: Architecture,
  { card, dtype, adapter, memory_gb, ...requirements }: GpuPlanSettings,
) {
  const deviceBytes = memory_gb ? memory_gb * GIB : computeGpuBudget(GPU_MEMORY_GIB[card] * GIB);
  const budget = { device: deviceBytes, host: Infinity };
  await using engineHandle = await openNativeEngine(loadDevice("cpu").addon, {
    ...architecture.spec,
    tokenizerSize: architecture.vocabSize,
    adapter: adapter && createAdapterSpec(architecture, adapter),
    sizedUnpacked: true,
    dtype,
    threads: 1,
  });
  return await planMemory(engineHandle.native, architecture, "cuda", budget, requirements);
}
