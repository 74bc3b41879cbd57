import { existsSync } from "node:fs";
import { rename, rm } from "node:fs/promises";
import { basename, join } from "node:path";
import { readJobRecord } from "../common/output-directory.js";
import { SINGLE_PROCESS } from "../common/process-group.js";
import type { ExecutionContext, Progress } from "../common/progress.js";
import { PARTIAL_SUFFIX, writeJsonAtomic } from "../common/write-file.js";
import { evaluate } from "../eval/evaluate.js";
import type { Evaluation } from "../eval/evaluation.js";
import { getTrainableTensors } from "../models/adapter.js";
import { openModel } from "../models/open.js";
import { writeModel } from "../models/save.js";
import type { ModelSource } from "../models/types.js";
import type { ArmName } from "../options/compare.js";
import { writeReport } from "../report/report.js";
import type { RewardFunction } from "../rewards/types.js";
import { type TrainResult, train } from "../train/train.js";
import { writeTrainConfig } from "./config.js";
import { ARMS, type ComparisonPlan, getRunOptions, WARM_START } from "./plan.js";

export type CompareContext = ExecutionContext & { rewardFunction?: RewardFunction };

export interface Comparison {
  arms: Partial<Record<ArmName, Evaluation>>;
  /** Tokens sampled during training, per RL arm. */
  sampled_tokens: Partial<Record<ArmName, number>>;
  notes: string[];
  report: string;
}

/** Sorted by descending duration, so that concurrent arms finish at similar times. */
const ARM_ORDER = ["grpo", "grpo_erased", "cerl", "paper", "long_sft", "warm_start"] as const;
const PERCENT = 100;

/** Copies a model to `directory` atomically, unless the directory exists. */
export async function saveModelOnce(
  directory: string,
  loadSource: () => Promise<ModelSource>,
): Promise<void> {
  if (existsSync(directory)) return;
  const model = await loadSource();
  const partialDirectory = directory + PARTIAL_SUFFIX;
  await rm(partialDirectory, { recursive: true, force: true });
  const tensors = getTrainableTensors(model);
  await writeModel(partialDirectory, model, { tensors, dtype: "float32" });
  await rename(partialDirectory, directory);
}

/** Each stage is a run or an evaluation, which resumes or returns its stored result. */
class StageRunner {
  readonly #runs = new Map<ArmName, Promise<TrainResult>>();
  readonly #progressByArm = new Map<ArmName, Progress>();
  readonly #abortController = new AbortController();
  readonly evaluations = new Map<ArmName, Evaluation>();

  constructor(
    readonly plan: ComparisonPlan,
    readonly executionContext: CompareContext,
  ) {}

  runArm(arm: ArmName): Promise<TrainResult> {
    const run = this.#runs.get(arm) ?? this.#trainArm(arm);
    this.#runs.set(arm, run);
    return run;
  }

  async #trainArm(arm: ArmName): Promise<TrainResult> {
    const options = getRunOptions(this.plan, arm);
    const { ranks = SINGLE_PROCESS } = this.executionContext;
    if (arm === "cerl")
      await ranks.runOnMainProcess(() => writeTrainConfig(this.plan.directory, options));
    else if (options.method !== "sft" && options.max_sampled_tokens === undefined) {
      options.max_sampled_tokens = (await this.runArm("cerl")).sampled_tokens;
      options.max_steps = undefined;
    }
    return train(options, this.#createContext(arm));
  }

  /** If one arm fails, the others save and stop before the error is rethrown. */
  async finishArms(): Promise<void> {
    const { arms, concurrency, evaluation, directory } = this.plan;
    const { ranks = SINGLE_PROCESS } = this.executionContext;
    const queue = ARM_ORDER.filter((arm) => arms.includes(arm)).values();
    const runQueue = async (): Promise<void> => {
      for (const arm of queue) {
        const model = (await this.runArm(arm)).checkpoint;
        const options = { ...evaluation, model, output_dir: join(directory, "eval", arm) };
        await ranks.runOnMainProcess(() => this.#archiveEvaluation(options.output_dir, model));
        this.evaluations.set(arm, await evaluate(options, this.#createContext(arm)));
        this.#progressByArm.delete(arm);
      }
    };
    const startWorker = (): Promise<void> =>
      runQueue().catch((error: unknown) => this.#abortController.abort(error));
    await Promise.all(Array.from({ length: concurrency }, startWorker));
    this.#abortController.signal.throwIfAborted();
  }

  /** Archives `directory` if it evaluated another checkpoint, so that the arm is re-evaluated. */
  async #archiveEvaluation(directory: string, checkpoint: string): Promise<void> {
    const record = await readJobRecord(directory, "eval");
    const evaluatedName = basename(String(record?.options.model ?? checkpoint));
    if (evaluatedName === basename(checkpoint)) return;
    const archive = `${directory}-${evaluatedName}`;
    await rename(directory, archive);
    this.executionContext.onNotice?.(`The evaluation of ${evaluatedName} is now ${archive}.`);
  }

  #createContext(arm: ArmName): CompareContext {
    const signals = [this.#abortController.signal, this.executionContext.signal];
    const signal = AbortSignal.any(signals.filter((signal) => signal !== undefined));
    const onProgress = (progress: Progress): void => this.#reportProgress(arm, progress);
    return { ...this.executionContext, signal, onProgress };
  }

  #reportProgress(arm: ArmName, progress: Progress): void {
    if (progress.done < progress.total) this.#progressByArm.set(arm, progress);
    else this.#progressByArm.delete(arm);
    const [[firstArm, displayedProgress] = [arm, progress], ...otherEntries] = this.#progressByArm;
    const otherDetails = otherEntries.map(
      ([name, { done, total }]) => `| ${name} ${Math.floor((PERCENT * done) / total)}%`,
    );
    const detail = [displayedProgress.detail ?? "", ...otherDetails].join(" ");
    const stage = `${firstArm}: ${displayedProgress.stage}`;
    this.executionContext.onProgress?.({ ...displayedProgress, stage, detail });
  }
}

export async function runComparison(
  plan: ComparisonPlan,
  executionContext: CompareContext,
): Promise<Comparison> {
  const { directory, title, notes } = plan;
  const { ranks = SINGLE_PROCESS } = executionContext;
  const stageRunner = new StageRunner(plan, executionContext);
  const { checkpoint } = await stageRunner.runArm("warm_start");
  await ranks.runOnMainProcess(() =>
    saveModelOnce(join(directory, WARM_START), () => openModel(checkpoint)),
  );
  await stageRunner.finishArms();

  const report = join(directory, "report.html");
  const comparison: Comparison = { arms: {}, sampled_tokens: {}, notes, report };
  const arms: Record<string, object> = {};
  for (const arm of plan.arms) {
    comparison.arms[arm] = stageRunner.evaluations.get(arm);
    const { sampled_tokens } = await stageRunner.runArm(arm);
    if (sampled_tokens > 0) comparison.sampled_tokens[arm] = sampled_tokens;
    arms[arm] = { label: ARMS[arm].label, run: ARMS[arm].directory, eval: join("eval", arm) };
  }
  if (!ranks.isMainProcess) return comparison;
  await writeJsonAtomic(join(directory, "compare.json"), { title, notes, arms });
  await writeReport({ folders: [directory], output: report });
  return comparison;
}
