/** Determines a run's resume point from `output_dir`. Writes no files. */
import { CerlError } from "../common/errors.js";
import type { JobIdentity, JobRecord, OptionChange } from "../common/output-directory.js";
import { createJobChangedError, listJobChanges } from "../common/output-directory.js";
import type { ExecutionContext } from "../common/progress.js";
import { loraOptions } from "../options/lora.js";
import { type TrainOptions, trainOptions } from "../options/train.js";
import { getCheckpointPath, listCheckpoints, verifyCheckpoint } from "./checkpoint.js";
import { CorruptCheckpointError } from "./checksums.js";
import type { TrainingInputs } from "./inputs.js";
import type { RunState } from "./run-state.js";
import { computeProgress } from "./schedule.js";

export const RUN_KIND = "train";

type OptionKeys = readonly (keyof TrainOptions)[];

/** Options that may change on resume: they do not affect training, or a fingerprint covers them. */
const MUTABLE_KEYS: OptionKeys = [
  "output_dir",
  "model",
  "data",
  "replay_data",
  "reward",
  "device",
  "threads",
  "memory_gb",
  "kernel_variants",
  "save_steps",
  "save_minutes",
  "save_total_limit",
  "save_rollouts",
  "allow_changes",
  "eval_steps",
  "eval_data",
  "eval_split",
  "eval_limit",
  "reward_timeout",
  "reward_concurrency",
];
const LENGTH_KEYS: OptionKeys = ["max_steps", "num_train_epochs", "max_sampled_tokens"];
/** Options that cannot change on resume, even with `allow_changes`. */
const IMMUTABLE_KEYS = ["model", "method", ...Object.keys(loraOptions)];

export interface ResumePoint {
  /** The state of the newest valid checkpoint. If undefined, the run starts at step 0. */
  state: RunState | undefined;
  /** True if `state` has exhausted the budget. */
  finished: boolean;
  corruptSteps: number[];
  /** Differences from the previous job in `output_dir`. */
  changes: OptionChange[];
}

export function createInitialResumePoint(): ResumePoint {
  return { state: undefined, finished: false, corruptSteps: [], changes: [] };
}

export function getJobIdentity({ options, fingerprints }: TrainingInputs): JobIdentity {
  return { kind: RUN_KIND, options, exemptOptions: MUTABLE_KEYS, fingerprints };
}

function hasChangedKey(changes: readonly OptionChange[], keys: readonly string[]): boolean {
  return changes.some(({ key }) => keys.includes(key));
}

/** Returns the `changes` whose key is not in `LENGTH_KEYS`. */
export function getBreakingChanges(changes: readonly OptionChange[]): OptionChange[] {
  return changes.filter((change) => !hasChangedKey([change], LENGTH_KEYS));
}

/** Options added to cerl after `record` was written take their default values. */
function applyDefaults(record: JobRecord): JobRecord {
  const fields = Object.entries(trainOptions);
  const defaults = fields.map(([key, field]) => [key, field.safeParse(undefined).data]);
  return { ...record, options: { ...Object.fromEntries(defaults), ...record.options } };
}

function checkChanges({ output_dir, allow_changes }: TrainOptions, changes: OptionChange[]): void {
  const breaking = getBreakingChanges(changes);
  if (hasChangedKey(breaking, IMMUTABLE_KEYS)) throw createJobChangedError(output_dir, breaking);
  if (breaking.length === 0 || allow_changes) return;
  throw createJobChangedError(output_dir, breaking, ", or accept the change with --allow-changes");
}

/** Returns the names of the schedules that depend on the run's length. */
function listLengthSchedules({ objective, options, settings }: TrainingInputs): string[] {
  const lastRound = objective.maxTrainedRound ?? settings.maxRounds;
  return [
    ...(options.lr_scheduler_type === "constant" ? [] : ["the learning rate"]),
    ...(objective.hasProgressCurriculum && lastRound > 1 ? ["the curriculum"] : []),
  ];
}

function formatChanges(inputs: TrainingInputs, { changes, finished }: ResumePoint): string[] {
  if (changes.length === 0) return [];
  const summary = `Since the last start, ${changes.map(({ text }) => text).join("; ")}.`;
  const hasLengthChanged = !finished && hasChangedKey(changes, LENGTH_KEYS);
  const schedules = hasLengthChanged ? listLengthSchedules(inputs) : [];
  const warning =
    `The new length changes ${schedules.join(" and ")} for the remaining steps only, so the ` +
    "result differs from that of a run started with the new length.";
  return schedules.length === 0 ? [summary] : [summary, warning];
}

export async function findResumePoint(
  previousJob: JobRecord | undefined,
  inputs: TrainingInputs,
  executionContext: ExecutionContext,
): Promise<ResumePoint> {
  const resumePoint = createInitialResumePoint();
  if (!previousJob) return resumePoint;
  const { onNotice } = executionContext;
  const { output_dir: directory } = inputs.options;
  const steps = await listCheckpoints(directory);
  resumePoint.changes = listJobChanges(applyDefaults(previousJob), getJobIdentity(inputs));
  // Without a checkpoint there is nothing to resume, so any option may change.
  if (steps.length === 0) return resumePoint;
  checkChanges(inputs.options, resumePoint.changes);

  const isFinished = (state: RunState): boolean => computeProgress(state, inputs.budget) >= 1;
  for (const step of steps.toReversed()) {
    const checkpointPath = getCheckpointPath(directory, step);
    try {
      resumePoint.state = await verifyCheckpoint(directory, step, isFinished, executionContext);
    } catch (error) {
      if (error instanceof Error && "syscall" in error) {
        throw new CerlError(`Cannot read ${checkpointPath}: ${error.message}`, { cause: error });
      }
      if (!(error instanceof CorruptCheckpointError)) throw error;
      onNotice?.(`Skipping corrupt checkpoint ${checkpointPath}: ${error.message}.`);
      resumePoint.corruptSteps.push(step);
      continue;
    }
    resumePoint.finished = isFinished(resumePoint.state);
    const status = resumePoint.finished ? "The run is already complete at" : "Continuing from";
    onNotice?.(`${status} ${checkpointPath}.`);
    for (const warning of formatChanges(inputs, resumePoint)) onNotice?.(warning);
    return resumePoint;
  }
  onNotice?.(`${directory} has no valid checkpoint, so the run restarts at step 1.`);
  return resumePoint;
}
