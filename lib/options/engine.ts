import { z } from "zod";
import { optionalString, type ParsedOptions, positiveCount, requiredPath } from "./parse.js";

const MAX_THREADS = 1024;
const MAX_RANKS = 4096;

export const deviceOptions = {
  device: z
    .enum(["auto", "cpu", "cuda"])
    .default("auto")
    .describe("Compute device; auto prefers the GPU"),
  dtype: z
    .enum(["auto", "bfloat16", "float32"])
    .default("auto")
    .describe("Compute dtype; auto is bfloat16 if the device accelerates it"),
  threads: positiveCount.max(MAX_THREADS).optional().describe("CPU threads (one per core)"),
  memory_gb: z
    .number()
    .positive()
    .optional()
    .describe("Device memory budget in GiB (80% of RAM, or free GPU memory minus 2)"),
  kernel_variants: optionalString.describe(
    "Skip autotuning: default, or a list such as forward_keys=64,split_scale=2",
  ),
};

export const offloadOptions = {
  offload: z
    .enum(["auto", "none", "reference", "all"])
    .default("auto")
    .describe("Offload to host memory: reference weights, or also optimizer state"),
};

/** Usable memory of each GPU model, in GiB. */
export const GPU_MEMORY_GIB = {
  rtx4090: 23,
  "a100-40gb": 39,
  l40s: 44,
  a100: 78,
  h100: 78,
  h200: 139,
};
export type GpuName = keyof typeof GPU_MEMORY_GIB;

export const gpuPlanOptions = {
  card: z
    .enum(Object.keys(GPU_MEMORY_GIB) as GpuName[])
    .optional()
    .describe("With dry_run: only plan memory for this GPU, from the model config"),
  ranks: positiveCount
    .max(MAX_RANKS)
    .optional()
    .describe("With card: number of GPUs sharding the optimizer state (1)"),
};

export const modelOptions = {
  model: requiredPath.describe("Hub id or Hugging Face directory"),
  ...deviceOptions,
};

export const seedOptions = {
  seed: z.int().min(0).default(0).describe("Seed for sampling and data order"),
};

export type Offload = ParsedOptions<typeof offloadOptions>["offload"];
export type EngineOptions = ParsedOptions<typeof deviceOptions>;
