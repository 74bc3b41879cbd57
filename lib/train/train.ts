import { DirectoryLock } from "../common/output-directory.js";
import { SINGLE_PROCESS } from "../common/process-group.js";
import { throwRedacted } from "../common/secrets.js";
import { Engine } from "../engine/engine.js";
import { parseTrainOptions, type TrainOptionsInput } from "../options/train.js";
import { openGrader } from "../rewards/grader.js";
import { getCheckpointPath, pruneCheckpoints, restoreCheckpoint } from "./checkpoint.js";
import { readInputs, type TrainingInputs } from "./inputs.js";
import { checkResources } from "./resources.js";
import { findResumePoint, getJobIdentity, type ResumePoint, RUN_KIND } from "./resume.js";
import { shouldEvaluate, type TrainContext, TrainingLoop } from "./run.js";
import { RunDirectory, scanEvaluationLog } from "./run-directory.js";
import { createTrainerState, type TrainerState } from "./run-state.js";

export type { TrainContext } from "./run.js";

export interface TrainResult {
  /** The last checkpoint's directory. */
  checkpoint: string;
  steps: number;
  sampled_tokens: number;
}

/** All validation precedes the first write to `output_dir`. `lock` is defined only on rank 0. */
async function runTraining(
  lock: DirectoryLock | undefined,
  inputs: TrainingInputs,
  start: ResumePoint,
  executionContext: TrainContext,
): Promise<TrainerState> {
  const { options, model } = inputs;
  const { ranks = SINGLE_PROCESS } = executionContext;
  const trainerState = start.state ?? createTrainerState();
  const evalLog = await ranks.runOnMainProcess(() =>
    scanEvaluationLog(options.output_dir, trainerState.step),
  );
  const needsEvaluation = shouldEvaluate(inputs, trainerState) && evalLog.step < trainerState.step;
  if (start.finished && !needsEvaluation) {
    if (lock && start.corruptSteps.length === 0) {
      await pruneCheckpoints(lock.directory, options.save_total_limit);
    }
    return trainerState;
  }

  const { device, dtype, plan } = await checkResources(inputs, start, executionContext);
  const needsGrader = inputs.objective.samplesRollouts || options.eval_steps !== undefined;
  const { rewardFunction } = executionContext;
  await using grader = needsGrader ? await openGrader({ ...options, rewardFunction }) : undefined;
  // Kernel variants tuned for one processor may be slow or unsupported on another.
  const storedVariants =
    start.state?.setup.processor === device.info.name ? start.state.variants : undefined;
  const settings = { device, plan, storedVariants, optimizer: true, reference: plan.reference };
  await using engine = await Engine.open(model, { ...options, dtype }, settings, executionContext);
  if (start.state) {
    const checkpointPath = getCheckpointPath(options.output_dir, trainerState.step);
    await restoreCheckpoint(checkpointPath, engine, !start.finished, executionContext);
  }
  await ranks.barrier();
  // Write the job record first: a non-empty directory without one is rejected as unrelated.
  if (lock && !lock.isResumed) await lock.writeRecord(getJobIdentity(inputs));
  await using directory = lock && (await RunDirectory.open(options, start, executionContext));
  if (lock?.isResumed && !start.finished) await lock.writeRecord(getJobIdentity(inputs));
  const components = { engine, inputs, directory, grader, executionContext };
  await new TrainingLoop(components, trainerState).runToCompletion(evalLog.step);
  return trainerState;
}

/**
 * Trains a model with CERL, GRPO or SFT, and writes the run to `output_dir`. If that directory
 * contains this run, resumes from its newest checkpoint. An abort saves the last completed step.
 */
export async function train(
  rawOptions: TrainOptionsInput,
  executionContext: TrainContext = {},
): Promise<TrainResult> {
  const options = parseTrainOptions(rawOptions);
  const { ranks = SINGLE_PROCESS } = executionContext;
  await using lock = ranks.isMainProcess
    ? await DirectoryLock.acquire(options.output_dir, RUN_KIND, executionContext)
    : undefined;
  const inputs = await ranks.runMainProcessFirst(() => readInputs(options, executionContext));
  await ranks.assertEqualAcrossRanks(inputs.fingerprints);
  if (options.batch_size < ranks.worldSize) {
    const warning = `batch_size ${options.batch_size} is less than the rank count ${ranks.worldSize}`;
    executionContext.onNotice?.(`${warning}, so some ranks are idle.`);
  }
  const resumePoint = await ranks.runOnMainProcess(() =>
    findResumePoint(lock?.previous, inputs, executionContext),
  );
  const state = await runTraining(lock, inputs, resumePoint, executionContext).catch(throwRedacted);
  const checkpoint = getCheckpointPath(options.output_dir, state.step);
  return { checkpoint, steps: state.step, sampled_tokens: state.sampledTokens };
}
