import { join } from "node:path";
import { CerlError } from "../common/errors.js";
import { fingerprintRows } from "../common/fingerprint.js";
import { parseWithSchema } from "../common/json.js";
import { JsonlLog } from "../common/jsonl-log.js";
import { lockOutputDirectory } from "../common/output-directory.js";
import { SINGLE_PROCESS } from "../common/process-group.js";
import { writeJsonAtomic } from "../common/write-file.js";
import { loadProblems, type TaskContext } from "../data/load.js";
import { Engine } from "../engine/engine.js";
import { fingerprintModel } from "../models/fingerprint.js";
import { openModel } from "../models/open.js";
import type { ModelSource } from "../models/types.js";
import type { EvalOptions, evalOptions } from "../options/eval.js";
import type { OptionsInput } from "../options/parse.js";
import { fingerprintReward, hasCustomReward, openGrader } from "../rewards/grader.js";
import type { Grader, Problem } from "../rewards/types.js";
import { applySystemPrompt, createRoundSettings, type RoundSettings } from "../rollout/settings.js";
import { type Evaluation, MetricAccumulator } from "./evaluation.js";
import { EVALUATION_FILE_NAME, readEvaluation, SAMPLES_FILE_NAME } from "./files.js";
import { parseEvalOptions } from "./inherited-options.js";
import { checkProtocol, type ProtocolContext, runProtocol } from "./protocol.js";
import { type EvalSample, sampleSchema } from "./sample.js";

export type EvalContext = TaskContext;

interface Job {
  options: EvalOptions;
  model: ModelSource;
  problems: Problem[];
  settings: RoundSettings;
  grader: Grader;
}

const MUTABLE_OPTIONS: readonly (keyof EvalOptions)[] = [
  "model",
  "data",
  "reward",
  "output_dir",
  "threads",
  "memory_gb",
  "kernel_variants",
  "reward_concurrency",
];

async function runJob(job: Job, executionContext: ProtocolContext): Promise<Evaluation> {
  const { options, model, problems, settings, grader } = job;
  await using engine = await Engine.open(model, options, {}, executionContext);
  return await runProtocol(engine, problems, grader, settings, options, executionContext);
}

async function loadSavedSamples(log: JsonlLog, job: Job): Promise<MetricAccumulator> {
  const accumulator = new MetricAccumulator();
  for await (const record of log.readRecords()) {
    const location = `${log.path}:${accumulator.sampleCount + 1}`;
    const sample = parseWithSchema(sampleSchema, record, location);
    const index = sample.problem * job.options.num_samples + sample.sample;
    if (index !== accumulator.sampleCount || sample.problem >= job.problems.length) {
      throw new CerlError(`${location} is out of order. Truncate the file at that line and rerun.`);
    }
    accumulator.add(sample);
  }
  return accumulator;
}

async function runInDirectory(
  job: Job,
  directory: string,
  executionContext: EvalContext,
): Promise<Evaluation> {
  const { options, model, problems } = job;
  const { ranks = SINGLE_PROCESS, rewardFunction, onNotice } = executionContext;
  const fingerprints = {
    model: await fingerprintModel(model, executionContext),
    data: await fingerprintRows(problems.map(({ environment, ...problem }) => problem)),
    reward: await fingerprintReward({ ...options, rewardFunction }),
  };
  await ranks.assertEqualAcrossRanks(fingerprints);
  const identity = { kind: "eval", options, exemptOptions: MUTABLE_OPTIONS, fingerprints } as const;
  await using _lock = ranks.isMainProcess
    ? await lockOutputDirectory(directory, identity, executionContext)
    : undefined;
  const savedEvaluation = await ranks.runOnMainProcess(() => readEvaluation(directory));
  if (savedEvaluation) return savedEvaluation;
  if (!ranks.isMainProcess) return runJob(job, executionContext);

  await using log = await JsonlLog.open(join(directory, SAMPLES_FILE_NAME));
  const accumulator = await loadSavedSamples(log, job);
  const { sampleCount } = accumulator;
  if (sampleCount > 0) onNotice?.(`Resuming after ${sampleCount} samples in ${directory}.`);
  const onSample = (sample: EvalSample): void => log.append([sample]);
  const evaluation = await runJob(job, { ...executionContext, accumulator, onSample });
  await log.flush();
  await writeJsonAtomic(join(directory, EVALUATION_FILE_NAME), evaluation);
  return evaluation;
}

/** Runs the Erasure Dependence Protocol on a model and a data set. */
export async function evaluate(
  rawOptions: OptionsInput<typeof evalOptions>,
  executionContext: EvalContext = {},
): Promise<Evaluation> {
  const { ranks = SINGLE_PROCESS } = executionContext;
  const options = await ranks.runMainProcessFirst(() =>
    parseEvalOptions(rawOptions, executionContext),
  );
  const graderOptions = { ...options, rewardFunction: executionContext.rewardFunction };
  const problems = await ranks.runMainProcessFirst(() =>
    loadProblems(options, hasCustomReward(graderOptions) ? "prompt" : "answer", executionContext),
  );
  const modelSource = await ranks.runMainProcessFirst(() =>
    openModel(options.model, executionContext),
  );
  const model = applySystemPrompt(modelSource, options);
  const settings = await createRoundSettings(model, options, "always");
  checkProtocol(model, settings, options);

  await using grader = await openGrader(graderOptions, executionContext.signal);
  try {
    const job = { options, model, problems, settings, grader };
    if (options.output_dir === undefined) return await runJob(job, executionContext);
    return await runInDirectory(job, options.output_dir, executionContext);
  } catch (error) {
    executionContext.signal?.throwIfAborted();
    throw error;
  }
}
