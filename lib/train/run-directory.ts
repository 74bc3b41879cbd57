import { existsSync } from "node:fs";
import { readFile, rename } from "node:fs/promises";
import { join } from "node:path";
import type { Metrics } from "../algorithms/training-sample.js";
import { JsonlLog } from "../common/jsonl-log.js";
import type { ExecutionContext } from "../common/progress.js";
import { wrapWriteError } from "../common/write-file.js";
import { getTokenIds } from "../engine/context.js";
import type { Engine } from "../engine/engine.js";
import type { Evaluation } from "../eval/evaluation.js";
import type { ModelSource } from "../models/types.js";
import type { TrainOptions } from "../options/train.js";
import { decodeSpanText } from "../rollout/trace.js";
import { getCheckpointPath, pruneCheckpoints, saveCheckpoint } from "./checkpoint.js";
import { EVALS_FILE, METRICS_FILE, ROLLOUTS_FILE, TIMINGS_FILE } from "./log-files.js";
import type { WeightedSample } from "./policy-trainer.js";
import type { ResumePoint } from "./resume.js";
import { getRuntimeInfo, type TrainerState } from "./run-state.js";
import { ScalarLog } from "./tensorboard.js";

/**
 * Returns the byte length of evals.jsonl through `step`, and the step of the last such line. A
 * checkpoint cannot store this length, because it is saved before its step's evaluation.
 */
export async function scanEvaluationLog(directory: string, step: number) {
  const path = join(directory, EVALS_FILE);
  const prefix = { bytes: 0, step: 0 };
  const text = existsSync(path) ? await readFile(path, "utf8") : "";
  for (const line of text.split("\n").slice(0, -1)) {
    const lineStep = Number(/^\{"step":(\d+),[^\0]*\}$/.exec(line)?.[1]);
    if (!(lineStep <= step)) break;
    prefix.bytes += Buffer.byteLength(line) + 1;
    prefix.step = lineStep;
  }
  return prefix;
}

/** Writes a run's logs and checkpoints. */
export class RunDirectory implements AsyncDisposable {
  readonly #logs = new Map<string, JsonlLog>();
  #scalarLog: ScalarLog | undefined;

  /** Truncates the logs to the checkpoint of `resumePoint`, and opens them for appending. */
  static async open(
    options: TrainOptions,
    resumePoint: ResumePoint,
    executionContext: ExecutionContext,
  ): Promise<RunDirectory> {
    const directory = new RunDirectory(options);
    try {
      await directory.#rollBackFiles(resumePoint, executionContext);
      return directory;
    } catch (error) {
      await directory[Symbol.asyncDispose]();
      throw wrapWriteError(options.output_dir, error);
    }
  }

  private constructor(readonly options: TrainOptions) {}

  logStep(step: number, metrics: Metrics, timings: Metrics): void {
    this.#logs.get(METRICS_FILE)?.append([metrics]);
    this.#logs.get(TIMINGS_FILE)?.append([{ step, ...timings }]);
    this.#scalarLog?.append(step, { ...metrics, ...timings }, "train/");
  }

  async logEvaluation(step: number, evaluation: Evaluation): Promise<void> {
    this.#logs.get(EVALS_FILE)?.append([{ step, ...evaluation }]);
    const values = Object.entries(evaluation).map(([key, metric]) => [key, Object(metric).value]);
    this.#scalarLog?.append(step, Object.fromEntries(values), "eval/");
    await this.#logs.get(EVALS_FILE)?.flush();
  }

  async logSamples(model: ModelSource, step: number, samples: WeightedSample[]): Promise<void> {
    const records = samples.map(async (sample) => {
      const { kind, group, ids, logprobs, reward, advantage, weight } = sample;
      const text = await decodeSpanText(model, sample);
      const context_ids = getTokenIds(sample.context);
      return { step, kind, group, text, context_ids, ids, logprobs, reward, advantage, weight };
    });
    this.#logs.get(ROLLOUTS_FILE)?.append(await Promise.all(records));
  }

  /** Flushes the logs first, so that they contain every step that the checkpoint includes. */
  async saveCheckpoint(engine: Engine, { step, sampledTokens, counts }: TrainerState) {
    const logBytes: Record<string, number> = {};
    for (const [name, log] of this.#logs) {
      if (name === EVALS_FILE) continue;
      await log.flush();
      logBytes[name] = log.length;
    }
    const { plan, variants } = engine;
    const state = { step, sampledTokens, counts, setup: getRuntimeInfo(engine), plan, variants };
    await saveCheckpoint(this.options.output_dir, engine, { ...state, logBytes });
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await Promise.all(this.#logs.values().map((log) => log.close()));
  }

  async #rollBackFiles(
    { state, corruptSteps, changes }: ResumePoint,
    { onNotice }: ExecutionContext,
  ): Promise<void> {
    const { output_dir: directory, save_rollouts, eval_steps } = this.options;
    for (const step of corruptSteps) {
      // No run reads or removes a directory with this suffix.
      const checkpointPath = getCheckpointPath(directory, step);
      let suffix = 1;
      while (existsSync(`${checkpointPath}.damaged-${suffix}`)) suffix++;
      const renamedPath = `${checkpointPath}.damaged-${suffix}`;
      await rename(checkpointPath, renamedPath);
      onNotice?.(`Renamed to ${renamedPath}, which is corrupt and can be deleted.`);
    }
    await pruneCheckpoints(directory, this.options.save_total_limit);

    const evalLogPrefix = await scanEvaluationLog(directory, state?.step ?? 0);
    const logByteLengths: Record<string, number> = {
      ...state?.logBytes,
      [EVALS_FILE]: evalLogPrefix.bytes,
    };
    const enabledLogs = {
      [METRICS_FILE]: true,
      [TIMINGS_FILE]: true,
      [ROLLOUTS_FILE]: save_rollouts,
      [EVALS_FILE]: eval_steps,
    };
    for (const [name, isEnabled] of Object.entries(enabledLogs)) {
      const path = join(directory, name);
      // Logs of a run with different options would not be regenerated, so preserve them.
      if (!state && changes.length > 0 && existsSync(path)) await rename(path, `${path}.old`);
      if (!isEnabled && !existsSync(path)) continue;
      const length = logByteLengths[name] ?? 0;
      const log = await JsonlLog.open(path, length);
      this.#logs.set(name, log);
      if (log.length < length) onNotice?.(`${path} is missing lines of earlier steps.`);
    }
    this.#scalarLog = await ScalarLog.open(join(directory, "tensorboard"), (state?.step ?? 0) + 1);
  }
}
