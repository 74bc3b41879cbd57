import { addAbortListener } from "node:events";
import type { Metrics } from "../algorithms/training-sample.js";
import { CerlError, EngineError, getErrorMessage } from "../common/errors.js";
import { RankStoppedError } from "../common/process-group.js";
import type { TaskContext } from "../data/load.js";
import type { Engine } from "../engine/engine.js";
import { runProtocol } from "../eval/protocol.js";
import { protocolOptions } from "../options/eval.js";
import { parseOptions } from "../options/parse.js";
import type { Grader } from "../rewards/types.js";
import { getCheckpointPath, pruneCheckpoints } from "./checkpoint.js";
import type { TrainingInputs } from "./inputs.js";
import { PolicyTrainer, type WeightedSample } from "./policy-trainer.js";
import { RolloutQueue } from "./rollout-queue.js";
import type { RunDirectory } from "./run-directory.js";
import type { TrainerState } from "./run-state.js";
import { computeLearningRate, computeProgress } from "./schedule.js";

export interface TrainContext extends TaskContext {
  /** Called with each line of metrics.jsonl, and awaited. */
  onStep?: (metrics: Metrics) => void | Promise<void>;
}

export interface TrainingLoopComponents {
  engine: Engine;
  inputs: TrainingInputs;
  /** Defined only on rank 0. */
  directory: RunDirectory | undefined;
  /** Undefined if the run neither samples rollouts nor evaluates. */
  grader: Grader | undefined;
  executionContext: TrainContext;
}

/** The names of the metrics displayed with the progress bar. */
const PROGRESS_METRICS = ["loss", "reward", "acc_erased", "acc_full"];
const SECOND_MS = 1000;
const MINUTE_MS = 60_000;
/** The suffix of the addon's allocation error message. */
const OUT_OF_MEMORY_SUFFIX = "out of memory";
const OUT_OF_MEMORY_HINT = "Stop other processes that use device memory, or reduce memory_gb.";

function formatProgressMetrics(metrics: Metrics): string {
  const names = PROGRESS_METRICS.filter((name) => typeof metrics[name] === "number");
  return names.map((name) => `${name} ${metrics[name]?.toFixed(3)}`).join("  ");
}

export function shouldEvaluate({ options, budget }: TrainingInputs, state: TrainerState): boolean {
  if (options.eval_steps === undefined || state.step === 0) return false;
  return state.step % options.eval_steps === 0 || computeProgress(state, budget) >= 1;
}

/** Each step collects a batch, updates the weights and logs. Some steps also save and evaluate. */
export class TrainingLoop {
  readonly #rolloutQueue: RolloutQueue;
  readonly #policyTrainer: PolicyTrainer;
  /** Aborts the running rollouts when one fails. */
  readonly #abortController = new AbortController();
  readonly #signal: AbortSignal;
  #savedStep: number;
  #savedAtMs = performance.now();
  /** The last checkpoint's step, if `save_minutes` triggered it. The next save replaces it. */
  #timedSaveStep: number | undefined;
  /**
   * True when the weights, `trainerState` and logs are at the same step boundary. An all-gather
   * precedes every change to false, so all ranks receive a stop request before they modify weights.
   */
  #isAtStepBoundary = true;
  /** True if a rollout failed outside the engine, as in a reward function or an environment. */
  #hasRolloutFailed = false;

  /** Each step modifies `trainerState` in place. */
  constructor(
    readonly components: TrainingLoopComponents,
    readonly trainerState: TrainerState,
  ) {
    const { engine, inputs, grader, executionContext } = components;
    this.#savedStep = trainerState.step;
    this.#signal = AbortSignal.any(
      [this.#abortController.signal, executionContext.signal ?? []].flat(),
    );
    this.#rolloutQueue = new RolloutQueue(engine, inputs, grader);
    const trainerOptions = { ...inputs.options, loss: inputs.objective.loss };
    this.#policyTrainer = new PolicyTrainer(engine, trainerOptions, trainerState.counts);
  }

  /** Trains until the budget is exhausted. `evaluatedStep` is the last step in evals.jsonl. */
  async runToCompletion(evaluatedStep: number): Promise<void> {
    const { engine, inputs, grader } = this.components;
    // Closing the grader prevents a slow reward function from delaying the final save.
    const closeGrader = (): void => void grader?.close().catch(() => undefined);
    using _abortListener = addAbortListener(this.#signal, closeGrader);
    try {
      if (evaluatedStep < this.trainerState.step) await this.#runScheduledEvaluation();
      while (computeProgress(this.trainerState, inputs.budget) < 1) {
        this.#signal.throwIfAborted();
        await this.#runStep();
      }
      await engine.ranks.barrier();
    } catch (error) {
      throw await this.#handleError(error);
    }
  }

  readonly #rethrowRolloutError = (error: unknown): never => {
    this.#hasRolloutFailed = !(error instanceof EngineError);
    throw error;
  };

  async #runStep(): Promise<void> {
    const { inputs, executionContext } = this.components;
    const { options, budget } = inputs;
    const metrics = await this.#trainBatch();
    const { step } = this.trainerState;
    const progress = computeProgress(this.trainerState, budget);
    if (progress >= 1 || step % options.save_steps === 0) await this.#saveCheckpoint();
    else if (await this.#hasSaveIntervalElapsed()) {
      await this.#saveCheckpoint();
      this.#timedSaveStep = step;
    }
    const total = Math.max(step, Math.round(step / progress));
    const detail = formatProgressMetrics(metrics);
    executionContext.onProgress?.({ stage: options.method, done: step, total, detail });
    await this.#runScheduledEvaluation();
    await executionContext.onStep?.(metrics);
  }

  async #trainBatch(): Promise<Metrics> {
    const { engine, inputs, directory } = this.components;
    const { options, budget } = inputs;
    const step = this.trainerState.step + 1;
    const progress = computeProgress(this.trainerState, budget);
    const startMs = performance.now();
    // A step without an update leaves KV cache entries that a resumed run would not have.
    await engine.clearCache();
    const initialTokenCount = engine.stats.sampledTokens;
    const batch = await this.#rolloutQueue
      .collectBatch(step, progress, this.#signal)
      .catch(this.#rethrowRolloutError);
    const localTokenCount = engine.stats.sampledTokens - initialTokenCount;
    const sampledTokenCount = await engine.ranks.allReduceSum(localTokenCount);
    const rolloutSeconds = (performance.now() - startMs) / SECOND_MS;

    this.#isAtStepBoundary = false;
    const learningRate = computeLearningRate(options, step, progress);
    const update = await this.#policyTrainer.trainStep(batch.samples, learningRate);
    const seconds = (performance.now() - startMs) / SECOND_MS;
    const metrics = {
      step,
      ...update.metrics,
      ...batch.metrics,
      sampled_tokens: sampledTokenCount,
    };
    directory?.logStep(step, metrics, {
      seconds,
      rollout_seconds: rolloutSeconds,
      update_seconds: seconds - rolloutSeconds,
      sampled_tokens_per_second: sampledTokenCount / seconds,
      trained_tokens_per_second: Number(update.metrics.trained_tokens) / seconds,
    });
    if (options.save_rollouts) await this.#logSamples(step, update.samples);
    this.trainerState.step = step;
    this.trainerState.sampledTokens += sampledTokenCount;
    this.#isAtStepBoundary = true;
    return metrics;
  }

  /** Logs in single-process order: by problem, with replay samples last. */
  async #logSamples(step: number, localSamples: WeightedSample[]): Promise<void> {
    const { engine, directory } = this.components;
    const samples = (await engine.ranks.allGatherObject(localSamples)).flat();
    samples.sort((a, b) => Number(a.kind === "replay") - Number(b.kind === "replay"));
    await directory?.logSamples(engine.model, step, samples);
  }

  /** Uses the clock of rank 0, because all ranks must save together. */
  #hasSaveIntervalElapsed(): Promise<boolean> {
    const { engine, inputs } = this.components;
    const intervalMs = (inputs.options.save_minutes || Infinity) * MINUTE_MS;
    return engine.ranks.runOnMainProcess(() => performance.now() - this.#savedAtMs >= intervalMs);
  }

  async #saveCheckpoint(): Promise<void> {
    const { engine, inputs, directory } = this.components;
    const { output_dir, save_total_limit } = inputs.options;
    this.#isAtStepBoundary = false;
    await engine.readOnMainProcess(async () =>
      directory?.saveCheckpoint(engine, this.trainerState),
    );
    this.#savedStep = this.trainerState.step;
    if (directory) await pruneCheckpoints(output_dir, save_total_limit, this.#timedSaveStep);
    this.#timedSaveStep = undefined;
    this.#savedAtMs = performance.now();
    this.#isAtStepBoundary = true;
  }

  async #runScheduledEvaluation(): Promise<void> {
    const { engine, inputs, directory, grader, executionContext } = this.components;
    if (!grader || !shouldEvaluate(inputs, this.trainerState)) return;
    const { evalProblems, settings, options } = inputs;
    const protocol = { ...parseOptions(protocolOptions, {}), seed: options.seed };
    const evalContext = { signal: this.#signal, onProgress: executionContext.onProgress };
    const result = runProtocol(engine, evalProblems, grader, settings, protocol, evalContext);
    const evaluation = await result.catch(this.#rethrowRolloutError);
    await directory?.logEvaluation(this.trainerState.step, evaluation);
  }

  /**
   * Saves the last completed step if the weights are known to be valid: after an engine error or a
   * NaN, saving could evict a valid checkpoint. Returns the error to throw.
   */
  async #handleError(error: unknown): Promise<unknown> {
    const { engine, inputs } = this.components;
    const { signal, onNotice } = this.components.executionContext;
    const isAborted = signal?.aborted;
    const isRemoteStop = error instanceof RankStoppedError;
    const canSave = this.#isAtStepBoundary && (isAborted || this.#hasRolloutFailed || isRemoteStop);
    this.#abortController.abort();
    if (canSave) {
      const savePendingCheckpoint = async (): Promise<void> => {
        if (this.trainerState.step > this.#savedStep) await this.#saveCheckpoint();
      };
      await engine.ranks
        .stop(isAborted && !isRemoteStop ? signal?.reason : error, savePendingCheckpoint)
        .catch((saveError: unknown) => onNotice?.(getErrorMessage(saveError)));
    }
    const checkpointPath = getCheckpointPath(inputs.options.output_dir, this.#savedStep);
    const resumeHint = `The last checkpoint is ${checkpointPath}. Run the same command to resume.`;
    if (isAborted || !(error instanceof CerlError)) {
      if (this.#savedStep > 0) onNotice?.(resumeHint);
      return isAborted ? signal?.reason : error;
    }
    const lines = [error.message];
    if (error.message.endsWith(OUT_OF_MEMORY_SUFFIX)) lines.push(OUT_OF_MEMORY_HINT);
    if (this.#savedStep > 0) lines.push(resumeHint);
    return new CerlError(lines.join("\n"), { cause: error });
  }
}
