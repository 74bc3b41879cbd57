/** Opens a model on a device and plans its memory. */
import { availableParallelism, cpus } from "node:os";
import { closeNativeEngine, createNativeEngine } from "../addon/lifetime.js";
import { chooseDevice, type Device, getFastestDtype } from "../addon/load.js";
import type { Dtype, NamedTensor, NativeEngine } from "../addon/types.js";
import type { VariantValues } from "../addon/variants.js";
import { CerlError, getErrorMessage } from "../common/errors.js";
import { type ProcessGroup, SINGLE_PROCESS } from "../common/process-group.js";
import type { ExecutionContext } from "../common/progress.js";
import { createAdapterSpec, getTrainableTensors } from "../models/adapter.js";
import type { ModelSource } from "../models/types.js";
import type { EngineOptions } from "../options/engine.js";
import type { SchedulerOutput } from "./batch-planner.js";
import {
  computeMemoryBudget,
  type MemoryPlan,
  type MemoryRequirements,
  planMemory,
} from "./memory-plan.js";
import { matchTensors } from "./parameter-buffers.js";

export interface EngineSettings extends Partial<Omit<MemoryRequirements, "ranks">> {
  /** Overrides `options.device`. */
  device?: Device;
  /** Overrides fields of the computed plan, e.g. with the values from a checkpoint. */
  plan?: Partial<MemoryPlan>;
  /** A checkpoint's kernel variants. `kernel_variants` and the environment override them. */
  storedVariants?: VariantValues;
  /** If false, decode reads a shared segment once per row. A baseline for benchmarks. */
  share?: boolean;
  /** Called after each rollout batch with its execution time. */
  onStep?: (batch: SchedulerOutput, seconds: number) => void;
}

export type OpenArguments = [
  model: ModelSource,
  options: EngineOptions,
  settings?: EngineSettings,
  executionContext?: ExecutionContext,
];

export interface PlannedEngine {
  native: NativeEngine;
  device: Device;
  dtype: Dtype;
  layout: NamedTensor[];
  plan: MemoryPlan;
  ranks: ProcessGroup;
}

/** Avoids oversubscription whether or not the launcher bound each local rank to separate cores. */
function getDefaultThreadCount({ localWorldSize }: ProcessGroup): number {
  if (localWorldSize === 1) return availableParallelism();
  return Math.min(availableParallelism(), Math.max(1, Math.floor(cpus().length / localWorldSize)));
}

/** Compares UUIDs, since a launcher may map every rank's GPU to index 0. */
async function checkDistinctGpus({ info }: Device, ranks: ProcessGroup): Promise<void> {
  const uuids = await ranks.allGatherObject(info.uuid);
  const rank = uuids.findIndex((uuid, index) => uuid !== "" && uuids.indexOf(uuid) < index);
  if (rank < 0) return;
  throw new CerlError(
    `Ranks ${uuids.indexOf(uuids[rank])} and ${rank} have the same GPU (UUID ${uuids[rank]}). ` +
      "Start one rank per GPU, and list all of the machine's GPUs in CUDA_VISIBLE_DEVICES.",
  );
}

/** Opens the native engine and plans its memory. Closes it if planning or `onPlanned` throws. */
export async function planEngine<Result>(
  [model, options, settings = {}, executionContext = {}]: OpenArguments,
  onPlanned: (plannedEngine: PlannedEngine) => Promise<Result>,
): Promise<Result> {
  const device = settings.device ?? chooseDevice(options.device);
  const dtype = options.dtype === "auto" ? getFastestDtype(device) : options.dtype;
  const { architecture, adapter } = model;
  const { ranks = SINGLE_PROCESS } = executionContext;
  await ranks.assertEqualAcrossRanks({ device: device.kind, dtype });
  await checkDistinctGpus(device, ranks);
  const native = createNativeEngine(device.addon);
  try {
    const layout = await native.open({
      ...architecture.spec,
      tokenizerSize: model.tokenizer.size,
      adapter: adapter && createAdapterSpec(architecture, adapter),
      dtype,
      threads: options.threads ?? getDefaultThreadCount(ranks),
    });
    matchTensors(layout, new Map([...model.tensors, ...getTrainableTensors(model)]), model.name);
    const { optimizer = false, reference = false, offload, longestPath } = settings;
    const requirements = { optimizer, reference, offload, longestPath, ranks: ranks.worldSize };
    const budget = computeMemoryBudget(device, options.memory_gb, ranks.localWorldSize);
    const computedPlan = await planMemory(native, architecture, device.kind, budget, requirements);
    const plan = { ...computedPlan, ...settings.plan };
    return await onPlanned({ native, device, dtype, layout, ranks, plan });
  } catch (cause) {
    await closeNativeEngine(native);
    if (cause instanceof CerlError || executionContext.signal?.aborted) throw cause;
    const message = `Cannot load ${model.name} on ${device.kind}: ${getErrorMessage(cause)}`;
    throw new CerlError(message, { cause });
  }
}
