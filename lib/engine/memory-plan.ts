import { totalmem } from "node:os";
import type { Device, DeviceKind } from "../addon/load.js";
import { type MemorySettings, type NativeEngine, PAGE_TOKENS } from "../addon/types.js";
import { CerlError } from "../common/errors.js";
import type { Architecture } from "../models/types.js";
import type { Offload } from "../options/engine.js";

/** An engine's memory layout. It determines batching, so checkpoints store it. */
export interface MemoryPlan extends MemorySettings {
  /** Weights, optimizer state and the workspace of a rollout step. */
  fixedBytes: number;
  /** Buffers offloaded to host memory. */
  hostBytes: number;
  pageBytes: number;
  pages: number;
  /** The maximum number of unpinned pages in the prefix cache. */
  maxIdlePages: number;
  logitRows: number;
  /** The target micro-batch size. */
  microBatchRows: number;
  /** The maximum pass length without gradient checkpointing, and with it. */
  keptPassRows: number;
  maxPassRows: number;
  /** The number of ranks that shard the optimizer state. Absent for one rank. */
  ranks?: number;
}

export interface MemoryRequirements {
  optimizer: boolean;
  reference: boolean;
  offload?: Offload;
  /** The token count of the longest training path, if known. */
  longestPath?: number;
  /** The number of ranks that shard the optimizer state. */
  ranks?: number;
}

export const GIB = 2 ** 30;
const MAX_LOGIT_BYTES = 1.2 * GIB;
/** A float32 logit and its gradient in bfloat16. */
const BYTES_PER_LOGIT = 6;
const ROW_MULTIPLE = 64;
/** Below this row count, a larger micro-batch with gradient checkpointing is faster. */
const MIN_EFFICIENT_ROWS = 1024;
/** A larger pool is never filled, and reserving its address space may fail. */
const MAX_POOL_TOKENS = 2 ** 23;
/** `offload: auto` fits at least this path length, since the pool also holds the KV cache. */
const LONG_PATH_ROW_COUNT = 32_768;
const RAM_FRACTION = 0.8;
const GPU_MARGIN_BYTES = 2 * GIB;
/** In decreasing order of speed and of device memory use. */
const OFFLOAD_FALLBACKS = ["reference", "all"] as const;

const DEVICE_LIMITS = {
  cpu: {
    maxNumBatchedTokens: 1024,
    maxNumSeqs: 256,
    logitRows: 1024,
    microBatchRows: 4096,
    maxIdleBytes: 2 * GIB,
    maxIdlePages: 2 ** 13,
  },
  cuda: {
    maxNumBatchedTokens: 4096,
    maxNumSeqs: 1024,
    logitRows: 8192,
    microBatchRows: 16384,
    maxIdleBytes: Infinity,
    maxIdlePages: 2 ** 17,
  },
};

/** Rounds down to GiB, so that small changes in `freeBytes` do not change the plan. */
export function computeGpuBudget(freeBytes: number): number {
  return Math.max(Math.floor((freeBytes - GPU_MARGIN_BYTES) / GIB) * GIB, freeBytes / 2);
}

/** The budget per rank, in bytes. Ignores the currently free RAM, for reproducibility. */
export function computeMemoryBudget({ kind, info }: Device, memoryGib = 0, localRankCount = 1) {
  const hostBytes = Math.min(totalmem(), process.constrainedMemory() || Infinity);
  const cpuBytes = (RAM_FRACTION * info.totalBytes) / localRankCount;
  const device = memoryGib * GIB || (kind === "cpu" ? cpuBytes : computeGpuBudget(info.freeBytes));
  return { device, host: (RAM_FRACTION * hostBytes) / localRankCount };
}

export function formatGib(bytes: number): string {
  return `${(bytes / GIB).toPrecision(3)} GiB`;
}

/** Binary search for the maximum row count in [0, `limit`] for which `canFit` is true. */
async function findMaxRows(limit: number, canFit: (rowCount: number) => Promise<boolean>) {
  if (await canFit(limit)) return limit;
  let low = 0;
  let high = limit;
  while (high - low > 1) {
    const middle = Math.floor((low + high) / 2);
    if (await canFit(middle)) low = middle;
    else high = middle;
  }
  return low;
}

/** Sizes come from dry runs of the native code, so they always match its allocations. */
async function planMemoryWithOffload(
  native: NativeEngine,
  architecture: Architecture,
  deviceKind: DeviceKind,
  budget: number,
  { optimizer, reference, ranks = 1 }: MemoryRequirements,
  offload: Exclude<Offload, "auto">,
): Promise<MemoryPlan> {
  const { maxNumBatchedTokens, maxNumSeqs, ...limits } = DEVICE_LIMITS[deviceKind];
  const maxLogitRows = MAX_LOGIT_BYTES / (BYTES_PER_LOGIT * architecture.vocabSize);
  const alignedRowCount = Math.ceil(maxLogitRows / ROW_MULTIPLE) * ROW_MULTIPLE;
  const logitRows = Math.min(limits.logitRows, alignedRowCount);
  const hostOptimizer = offload === "all";
  const buffers = { optimizer, reference, hostReference: offload !== "none", hostOptimizer };
  const settings = { ...buffers, maxNumBatchedTokens, maxNumSeqs, logitRows, poolBytes: 0 };
  const measurePass = (passRows: number, gradientCheckpointing: boolean) =>
    native.measure({ ...settings, passRows, gradientCheckpointing });

  const rowLimit = Math.max(architecture.contextLength, limits.microBatchRows);
  const bytes = await measurePass(rowLimit, false);
  const { storeBytes, workspaceBytes, pageBytes, passBytes, stateBytes } = bytes;
  const remoteBytes = stateBytes - Math.ceil(stateBytes / ranks);
  const fixedBytes = storeBytes + workspaceBytes - (hostOptimizer ? 0 : remoteBytes);
  const hostBytes = bytes.hostBytes - (hostOptimizer ? remoteBytes : 0);
  const maxPoolBytes = Math.max(passBytes, (MAX_POOL_TOKENS / PAGE_TOKENS) * pageBytes);
  const pages = Math.floor(Math.min(budget - fixedBytes, maxPoolBytes) / pageBytes);
  const poolBytes = pages * pageBytes;
  const canFitPass = async (rowCount: number, gradientCheckpointing: boolean): Promise<boolean> =>
    (await measurePass(rowCount, gradientCheckpointing)).passBytes <= poolBytes;
  const keptPassRows = await findMaxRows(rowLimit, (rowCount) => canFitPass(rowCount, false));
  const maxCheckpointedRows = await findMaxRows(rowLimit, (rowCount) => canFitPass(rowCount, true));
  const maxPassRows = Math.max(keptPassRows, maxCheckpointedRows);

  const efficientRowCount = keptPassRows >= MIN_EFFICIENT_ROWS ? keptPassRows : maxPassRows;
  return {
    ...settings,
    poolBytes,
    fixedBytes,
    hostBytes,
    pageBytes,
    pages,
    maxIdlePages: Math.min(limits.maxIdlePages, Math.floor(limits.maxIdleBytes / pageBytes)),
    microBatchRows: Math.min(limits.microBatchRows, efficientRowCount),
    keptPassRows,
    maxPassRows,
    ...(ranks > 1 && { ranks }),
  };
}

/** Returns the fastest plan that fits `requiredRowCount`, else the largest pool in `budget.host`. */
export async function planMemory(
  native: NativeEngine,
  architecture: Architecture,
  deviceKind: DeviceKind,
  budget: ReturnType<typeof computeMemoryBudget>,
  requirements: MemoryRequirements,
): Promise<MemoryPlan> {
  const { optimizer, offload = "auto" } = requirements;
  const createPlan = (mode: Exclude<Offload, "auto">): Promise<MemoryPlan> =>
    planMemoryWithOffload(native, architecture, deviceKind, budget.device, requirements, mode);
  let plan = await createPlan(offload === "auto" ? "none" : offload);
  // On the CPU, host and device memory are the same, so offloading saves nothing.
  const canOffload = offload === "auto" && deviceKind === "cuda" && optimizer;
  const requiredRowCount = Math.max(LONG_PATH_ROW_COUNT, requirements.longestPath ?? 0);
  for (const fallback of canOffload ? OFFLOAD_FALLBACKS : []) {
    if (plan.maxPassRows >= Math.min(requiredRowCount, architecture.contextLength)) break;
    const candidate = await createPlan(fallback);
    if (candidate.hostBytes <= budget.host && candidate.poolBytes > plan.poolBytes)
      plan = candidate;
  }
  if (plan.hostBytes > budget.host) {
    throw new CerlError(
      `offload ${requirements.offload} requires ${formatGib(plan.hostBytes)} of host memory, but ` +
        `${formatGib(budget.host)} is available. Set offload to auto.`,
    );
  }
  if (plan.pages >= 2 && (!plan.optimizer || plan.maxPassRows >= ROW_MULTIPLE)) return plan;
  throw new CerlError(
    `The weights${plan.optimizer ? ", optimizer state" : ""} and workspace require ` +
      `${formatGib(plan.fixedBytes)}, leaving too little of the ${formatGib(budget.device)} memory ` +
      "budget. Increase memory_gb if the device has more, " +
      (plan.optimizer ? "train a small adapter with lora_r, " : "") +
      (plan.reference ? "set beta to 0, which needs no reference weights, " : "") +
      "or use bfloat16 or a smaller model.",
  );
}
