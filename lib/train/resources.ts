/** Checks a run's memory and disk requirements before anything is allocated or written. */
import { existsSync } from "node:fs";
import { access, constants, statfs } from "node:fs/promises";
import { dirname, resolve } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { PAGE_TOKENS } from "../addon/types.js";
import type { Objective } from "../algorithms/objective.js";
import { CerlError } from "../common/errors.js";
import type { ExecutionContext } from "../common/progress.js";
import { wrapWriteError } from "../common/write-file.js";
import { Engine } from "../engine/engine.js";
import { formatGib, GIB, type MemoryPlan } from "../engine/memory-plan.js";
import type { TrainOptions } from "../options/train.js";
import { computeCheckpointBytes, listCheckpoints } from "./checkpoint.js";
import type { RunInputs } from "./inputs.js";
import { measurePathLengths, type PathLength, type PathLengths } from "./lengths.js";
import { getBreakingChanges, type ResumePoint } from "./resume.js";
import { getRuntimeInfo, type RunState } from "./run-state.js";

type EngineConfig = Pick<Engine, "device" | "dtype" | "plan">;

export function getMemoryRequirements({ loss }: Objective, { offload }: TrainOptions) {
  return { optimizer: true, reference: loss.beta > 0, offload };
}

/** Returns the reason that `saved.plan` is not reusable, or undefined if it is. */
function checkSavedPlan(savedState: RunState, currentConfig: EngineConfig, options: TrainOptions) {
  const runtime = getRuntimeInfo(currentConfig);
  const savedRuntime = Object.values(savedState.setup).join(", ");
  if (
    !isDeepStrictEqual(savedState.setup, runtime) ||
    savedState.plan.pageBytes !== currentConfig.plan.pageBytes
  ) {
    return `the checkpoint has a different runtime (cerl ${savedRuntime})`;
  }
  const { ranks = 1 } = savedState.plan;
  if (ranks !== (currentConfig.plan.ranks ?? 1)) return `the number of ranks was ${ranks}`;
  const { kind, info } = currentConfig.device;
  const deviceBytes = kind === "cpu" ? info.totalBytes : info.freeBytes;
  const maxBytes = options.memory_gb ? options.memory_gb * GIB : deviceBytes;
  const planBytes = savedState.plan.fixedBytes + savedState.plan.poolBytes;
  if (planBytes <= maxBytes) return undefined;
  return `the saved plan needs ${formatGib(planBytes)}, but ${formatGib(maxBytes)} are available`;
}

/** Reuses a checkpoint's plan if possible: the plan determines batching, and therefore rounding. */
async function planMemory(
  inputs: RunInputs,
  { state, changes }: ResumePoint,
  executionContext: ExecutionContext,
  longestPath?: number,
): Promise<EngineConfig> {
  const { objective, options, model } = inputs;
  const requirements = { ...getMemoryRequirements(objective, options), longestPath };
  const dtype = options.dtype === "auto" ? (state?.setup.dtype ?? "auto") : options.dtype;
  const engineOptions: TrainOptions = { ...options, dtype };
  const currentConfig = await Engine.describe(model, engineOptions, requirements, executionContext);
  if (!state || getBreakingChanges(changes).length > 0) return currentConfig;
  const reason = checkSavedPlan(state, currentConfig, options);
  const isReusable = !reason && state.plan.reference === requirements.reference;
  if (isReusable) return { ...currentConfig, plan: state.plan };
  executionContext.onNotice?.(
    `The memory plan was recomputed, so results may round differently from an uninterrupted ` +
      `run: ${reason ?? "beta has changed"}.`,
  );
  return currentConfig;
}

function checkMemory({ objective }: RunInputs, plan: MemoryPlan, lengths: PathLengths): void {
  const throwLengthError = (phase: string, { tokens, description }: PathLength, limit: number) => {
    const hint =
      !objective.samplesRollouts && phase === "trained"
        ? "shorten the examples"
        : "reduce max_thought_tokens, max_state_tokens or max_rounds";
    throw new CerlError(
      `The longest path to be ${phase} has ${tokens} tokens (${description}), but the limit is ` +
        `${limit} with a pool of ${formatGib(plan.poolBytes)} (weights, optimizer state and ` +
        `workspace use ${formatGib(plan.fixedBytes)}). Increase memory_gb, ` +
        `${plan.reference ? "set beta to 0 to omit the reference weights, " : ""}or ${hint}.`,
    );
  };
  const { trained, sampled } = lengths;
  if (trained.tokens > plan.maxPassRows) throwLengthError("trained", trained, plan.maxPassRows);
  if (sampled.pages > plan.pages) {
    const paddedPath = { ...sampled, tokens: sampled.pages * PAGE_TOKENS };
    throwLengthError("sampled", paddedPath, plan.pages * PAGE_TOKENS);
  }
}

/** The peak number of checkpoints on disk, in addition to the existing ones. */
async function countNewCheckpoints({ options, budget }: RunInputs, start: ResumePoint) {
  if (start.finished) return 0;
  const corruptCount = start.corruptSteps.length;
  const { save_steps: saveInterval, save_total_limit: limit = Infinity, output_dir } = options;
  const startStep = start.state?.step ?? 0;
  const saveCount = Math.ceil(budget.steps / saveInterval) - Math.floor(startStep / saveInterval);
  const timedSaveCount = options.save_minutes > 0 && saveInterval > 1 && budget.steps > 1 ? 1 : 0;
  const validCount = start.state ? (await listCheckpoints(output_dir)).length - corruptCount : 0;
  // An old checkpoint is removed only after the new one is durable.
  const peakCount = Math.max(1, Math.min(saveCount + timedSaveCount, limit + 1 - validCount));
  return Number.isFinite(peakCount) ? peakCount : 1;
}

async function checkDiskSpace(inputs: RunInputs, resumePoint: ResumePoint) {
  const { output_dir: directory } = inputs.options;
  let ancestorDirectory = resolve(directory);
  while (!existsSync(ancestorDirectory)) ancestorDirectory = dirname(ancestorDirectory);
  await access(ancestorDirectory, constants.W_OK).catch((error: unknown) => {
    throw wrapWriteError(directory, error);
  });
  const { bavail, bsize, blocks } = await statfs(ancestorDirectory);
  const checkpointBytes = computeCheckpointBytes(inputs.model);
  const count = await countNewCheckpoints(inputs, resumePoint);
  const disk = { checkpointBytes, neededBytes: count * checkpointBytes, freeBytes: bavail * bsize };
  // A mounted object store may report 0 blocks.
  if (disk.neededBytes <= disk.freeBytes || blocks === 0) return disk;
  throw new CerlError(
    `${count} x ${formatGib(checkpointBytes)} of checkpoints exceeds the free space of ` +
      `${formatGib(disk.freeBytes)} in ${directory}. Set save_total_limit, increase save_steps, ` +
      "set save_minutes to 0, free disk space or change output_dir.",
  );
}

export async function checkResources(
  inputs: RunInputs,
  resumePoint: ResumePoint,
  executionContext: ExecutionContext,
) {
  let config = await planMemory(inputs, resumePoint, executionContext);
  const disk = await checkDiskSpace(inputs, resumePoint);
  const lengths = await measurePathLengths(inputs, config.plan.maxPassRows, executionContext);
  if (lengths.trained.tokens > config.plan.maxPassRows) {
    config = await planMemory(inputs, resumePoint, executionContext, lengths.trained.tokens);
  }
  checkMemory(inputs, config.plan, lengths);
  return { ...config, lengths, disk };
}
