import { resolve } from "node:path";
import type { Objective } from "../algorithms/objective.js";
import { createObjective } from "../algorithms/registry.js";
import { CerlError } from "../common/errors.js";
import { fingerprintRows } from "../common/fingerprint.js";
import type { JobIdentity } from "../common/output-directory.js";
import { getTestSource, type LoadOptions, loadProblems, type TaskContext } from "../data/load.js";
import { fingerprintModel } from "../models/fingerprint.js";
import { openModel } from "../models/open.js";
import type { ModelSource } from "../models/types.js";
import type { TrainOptions } from "../options/train.js";
import { fingerprintReward, hasCustomReward } from "../rewards/grader.js";
import type { Problem } from "../rewards/types.js";
import { addThinkTags, requireTags } from "../rollout/prompt.js";
import {
  applySystemPrompt,
  createRoundSettings,
  type RoundSettings,
  recordOptions,
} from "../rollout/settings.js";
import { configureAdapter } from "./lora.js";
import { type Budget, computeBudget } from "./schedule.js";

/** The inputs of a run. Reading them writes no files. */
export interface RunInputs {
  options: TrainOptions;
  objective: Objective;
  problems: readonly Problem[];
  replay: readonly Problem[];
  /** Empty without `eval_steps`. */
  evalProblems: readonly Problem[];
  /** The model as stored, without the think tags or adapter that `model` may add. */
  baseModel: ModelSource;
  model: ModelSource;
  settings: RoundSettings;
  budget: Budget;
}

export interface TrainingInputs extends RunInputs {
  fingerprints: JobIdentity["fingerprints"];
}

/** Hashes the fields that training reads. Set `includeRow` if custom code can read any column. */
function fingerprintProblems(problems: readonly Problem[], includeRow: boolean): Promise<string> {
  return fingerprintRows(
    problems.map((problem) => {
      const { messages, promptIds, tools, answer, verifier, rounds, erasedRounds } = problem;
      const row = includeRow ? problem.row : undefined;
      return { messages, promptIds, tools, answer, verifier, rounds, erasedRounds, row };
    }),
  );
}

/** If `replay_data` is `data`, uses the same options, so that held-out problems are excluded. */
function getReplayOptions(options: TrainOptions, data: string): LoadOptions {
  if (resolve(data) === resolve(options.data)) return { ...options, limit: undefined };
  const { seed, instruction, system_prompt, verifier, difficulty } = options;
  return { data, seed, instruction, system_prompt, verifier, difficulty };
}

export async function readRunInputs(
  options: TrainOptions,
  executionContext: TaskContext,
  forceThinkTags = false,
): Promise<RunInputs> {
  const objective = createObjective(options);
  const { samplesRollouts } = objective;
  const { replay_data, replay_size, eval_steps, eval_data } = options;
  const { rewardFunction } = executionContext;
  const gradedField = hasCustomReward({ ...options, rewardFunction }) ? "prompt" : "answer";
  const loadRows = (source: LoadOptions, field: typeof gradedField | "rounds") =>
    loadProblems(source, field, executionContext);
  const problems = await loadRows(options, samplesRollouts ? gradedField : "rounds");

  const usesReplay = samplesRollouts && replay_data !== undefined && replay_size > 0;
  const replay = usesReplay ? await loadRows(getReplayOptions(options, replay_data), "rounds") : [];
  const evalOptions = { ...options, ...getTestSource(options) };
  const evalProblems = eval_steps ? await loadRows(evalOptions, gradedField) : [];
  if (eval_data === undefined && evalProblems[0]?.sourceLocation === problems[0].sourceLocation) {
    throw new CerlError(
      `eval_steps would evaluate on the training problems of ${options.data}. Hold out a ` +
        "fraction, as in --holdout 0.1, or specify the test problems with --eval-data.",
    );
  }

  const baseModel = await openModel(options.model, executionContext);
  const taggedModel =
    forceThinkTags || !samplesRollouts ? await addThinkTags(baseModel) : baseModel;
  const trainableModel = await configureAdapter(baseModel, taggedModel, options, executionContext);
  const model = applySystemPrompt(recordOptions(trainableModel, options), options);
  if (objective.requiresThinkTags || usesReplay || eval_steps) requireTags(model);
  const settings = await createRoundSettings(model, options, "always");
  const maxSampledTokens = samplesRollouts ? options.max_sampled_tokens : undefined;
  const budget = computeBudget(options, problems.length, maxSampledTokens);
  return { options, objective, problems, replay, evalProblems, baseModel, model, settings, budget };
}

export async function readInputs(
  options: TrainOptions,
  executionContext: TaskContext,
): Promise<TrainingInputs> {
  const inputs = await readRunInputs(options, executionContext);
  const { objective, baseModel, problems, replay } = inputs;
  const rewardOptions = { ...options, rewardFunction: executionContext.rewardFunction };
  const hasCustomCode = hasCustomReward(rewardOptions) || !!executionContext.environment;
  return {
    ...inputs,
    fingerprints: {
      model: await fingerprintModel(baseModel, executionContext),
      data: await fingerprintProblems(problems, objective.samplesRollouts && hasCustomCode),
      replay_data: replay.length > 0 ? await fingerprintProblems(replay, false) : undefined,
      reward: objective.samplesRollouts ? await fingerprintReward(rewardOptions) : undefined,
    },
  };
}
