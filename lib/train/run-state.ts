import { z } from "zod";
import { version } from "../common/version.js";
import type { Engine } from "../engine/engine.js";
import type { MemoryPlan } from "../engine/memory-plan.js";

const countSchema = z.int().min(0);
const sizeSchema = z.int().min(1);

const planSchema = z
  .object({
    optimizer: z.boolean(),
    reference: z.boolean(),
    hostOptimizer: z.boolean().optional(),
    hostReference: z.boolean().optional(),
    maxRows: sizeSchema,
    maxSamples: sizeSchema,
    poolBytes: sizeSchema,
    fixedBytes: sizeSchema,
    hostBytes: countSchema,
    pageBytes: sizeSchema,
    pages: sizeSchema,
    maxIdlePages: countSchema,
    logitRows: sizeSchema,
    microBatchRows: sizeSchema,
    keptPassRows: countSchema,
    maxPassRows: sizeSchema,
    ranks: sizeSchema.optional(),
  })
  .transform(({ maxRows, maxSamples, ...plan }): MemoryPlan => {
    return { ...plan, maxNumBatchedTokens: maxRows, maxNumSeqs: maxSamples };
  });

/** The inverse of `runStateSchema`: two of the plan's keys are stored under other names. */
export function serializeRunState({
  plan: { maxNumBatchedTokens, maxNumSeqs, ...plan },
  ...state
}: RunState): z.input<typeof runStateSchema> {
  return { ...state, plan: { ...plan, maxRows: maxNumBatchedTokens, maxSamples: maxNumSeqs } };
}

/** These values and the memory plan determine a run's floating-point rounding. */
const runtimeInfoSchema = z.object({
  cerl: z.string(),
  device: z.enum(["cpu", "cuda"]),
  processor: z.string(),
  dtype: z.enum(["float32", "bfloat16"]),
  /** The instruction set or the libraries, and the number of attention workers. */
  kernels: z.string().optional(),
});

/** In a checkpoint without `variants`, `kernels` may end with these five values. */
const POSITIONAL_VARIANTS =
  /, tuning (?<tile_scale>.+)\/(?<split_scale>.+)\/(?<split_pages>.+)\/(?<forward_keys>.+)\/(?<backward_rows>.+)$/;

/**
 * The state required to resume, excluding the weights and optimizer moments. The data offset and
 * all random numbers are derived from `step` and the seed.
 */
const storedStateSchema = z.object({
  /** Completed steps. */
  step: countSchema,
  sampledTokens: countSchema,
  /** Optimizer updates applied, and updates skipped because the gradient was not finite. */
  counts: z.object({ updates: countSchema, skipped: countSchema, skippedInARow: countSchema }),
  setup: runtimeInfoSchema,
  plan: planSchema,
  /** The kernel variants' values, by name. */
  variants: z.record(z.string(), z.number()).optional(),
  /** The byte length of each log after `step`, by file name. */
  logBytes: z.record(z.string(), countSchema),
});

export const runStateSchema = storedStateSchema.transform(({ setup, variants, ...state }) => {
  const positional = Object.entries(setup.kernels?.match(POSITIONAL_VARIANTS)?.groups ?? {});
  if (setup.kernels) setup.kernels = setup.kernels.replace(POSITIONAL_VARIANTS, "");
  variants ??= Object.fromEntries(positional.map(([name, value]) => [name, Number(value)]));
  return { ...state, setup, variants };
});

export type RunState = z.output<typeof runStateSchema>;
export type RuntimeInfo = z.output<typeof runtimeInfoSchema>;
/** The fields that training steps modify. */
export type TrainerState = Pick<RunState, "step" | "sampledTokens" | "counts">;

export function createTrainerState(): TrainerState {
  return { step: 0, sampledTokens: 0, counts: { updates: 0, skipped: 0, skippedInARow: 0 } };
}

export function getRuntimeInfo({ device, dtype }: Pick<Engine, "device" | "dtype">): RuntimeInfo {
  const { name, details, attentionWorkers } = device.info;
  const kernels = `${details}, ${attentionWorkers} workers`;
  return { cerl: version, device: device.kind, processor: name, dtype, kernels };
}
