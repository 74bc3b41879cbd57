/** Computes a run's memory plan from the model's config, without access to the GPU. */
import { existsSync } from "node:fs";
import { PAGE_TOKENS } from "../addon/types.js";
import { createObjective } from "../algorithms/registry.js";
import type { ExecutionContext } from "../common/progress.js";
import { planGpuMemory } from "../engine/gpu-plan.js";
import { formatGib } from "../engine/memory-plan.js";
import { getAdapterShapes } from "../models/adapter.js";
import { getTensorShapes, parseArchitecture } from "../models/architecture.js";
import { openModelDescription } from "../models/open.js";
import { SHAPES, type ShapeName } from "../models/shapes.js";
import { countElements } from "../models/tensor.js";
import type { GpuName } from "../options/engine.js";
import { isLoraEnabled } from "../options/lora.js";
import { parseTrainOptions, type TrainOptionsInput } from "../options/train.js";
import { resolveAdapterShape } from "./lora.js";
import { getMemoryRequirements } from "./resources.js";

/** The output of `cerl train --dry-run --card NAME --json`. Sizes are per rank. */
export interface GpuPlan {
  model: string;
  parameters: number;
  trained_parameters: number;
  dtype: string;
  card: GpuName;
  ranks: number;
  memory: {
    fixed_bytes: number;
    pool_bytes: number;
    host_bytes: number;
    offload: "none" | "reference" | "all";
    kv_cache_tokens: number;
    micro_batch_tokens: number;
    /** The path length limit without gradient checkpointing. `max_trained_path` applies with it. */
    max_kept_path: number;
    max_trained_path: number;
  };
}

/** Placeholders for required options: planning reads no data and writes no files. */
const PLACEHOLDER_OPTIONS = { data: "none", output_dir: "none" };

function countParameters(shapes: ReadonlyMap<string, readonly number[]>): number {
  return shapes.values().reduce((sum, shape) => sum + countElements(shape), 0);
}

export async function cardPlan(
  rawOptions: Omit<TrainOptionsInput, keyof typeof PLACEHOLDER_OPTIONS>,
  { card, ranks = 1 }: { card: GpuName; ranks?: number },
  executionContext: ExecutionContext = {},
): Promise<GpuPlan> {
  const options = parseTrainOptions({ ...rawOptions, ...PLACEHOLDER_OPTIONS });
  const { model, memory_gb } = options;
  const architecture =
    Object.hasOwn(SHAPES, model) && !existsSync(model)
      ? parseArchitecture(SHAPES[model as ShapeName], model)
      : (await openModelDescription(model, executionContext)).architecture;
  const adapter = isLoraEnabled(options) ? resolveAdapterShape(options) : undefined;
  const dtype = options.dtype === "auto" ? "bfloat16" : options.dtype;
  const requirements = getMemoryRequirements(createObjective(options), options);
  const settings = { ...requirements, card, ranks, dtype, adapter, memory_gb };
  const plan = await planGpuMemory(architecture, settings);
  const referenceOffload = plan.hostBytes > 0 ? "reference" : "none";
  const shapes = getTensorShapes(architecture);
  const trainedShapes = adapter ? getAdapterShapes(architecture, adapter) : shapes;
  return {
    model,
    parameters: countParameters(shapes),
    trained_parameters: countParameters(trainedShapes),
    dtype,
    card,
    ranks,
    memory: {
      fixed_bytes: plan.fixedBytes,
      pool_bytes: plan.poolBytes,
      host_bytes: plan.hostBytes,
      offload: plan.hostOptimizer ? "all" : referenceOffload,
      kv_cache_tokens: plan.pages * PAGE_TOKENS,
      micro_batch_tokens: plan.microBatchRows,
      max_kept_path: plan.keptPassRows,
      max_trained_path: plan.maxPassRows,
    },
  };
}

export function formatGpuPlan(plan: GpuPlan): string {
  const { memory } = plan;
  const formatInt = (count: number): string => count.toLocaleString("en");
  const rankSuffix = plan.ranks > 1 ? `, on each of ${plan.ranks}` : "";
  return [
    `Model     ${plan.model}: ${formatInt(plan.parameters)} parameters, ` +
      `${formatInt(plan.trained_parameters)} trained, in ${plan.dtype}`,
    `Card      ${plan.card}: ${formatGib(memory.fixed_bytes)} of weights, optimizer state and ` +
      `workspace, and a pool of ${formatGib(memory.pool_bytes)}${rankSuffix}`,
    `Host      ${memory.host_bytes > 0 ? formatGib(memory.host_bytes) + rankSuffix : "nothing"} ` +
      `(offload ${memory.offload})`,
    `Rollout   ${formatInt(memory.kv_cache_tokens)} tokens of KV cache; other requests are queued`,
    `Update    micro-batches of ${formatInt(memory.micro_batch_tokens)} tokens; a path of up to ` +
      `${formatInt(memory.max_trained_path)}, recomputed past ${formatInt(memory.max_kept_path)}`,
    "\nThis is a calculation from the config. No GPU, weights or data were used.",
  ].join("\n");
}
