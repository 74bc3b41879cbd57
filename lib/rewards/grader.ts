import { access } from "node:fs/promises";
import { resolve } from "node:path";
import { CerlError, getErrorMessage } from "../common/errors.js";
import { fingerprintBytes, fingerprintFile } from "../common/fingerprint.js";
import type { RewardOptions } from "../options/data.js";
import { createCommandRunner } from "./runners/command.js";
import { createFunctionRunner } from "./runners/function.js";
import type { Job, Runner } from "./runners/runner.js";
import { ThreadRunner } from "./runners/thread.js";
import { extractLastState } from "./thoughts.js";
import type { Grade, Grader, Problem, RewardFunction } from "./types.js";
import { verifyExact } from "./verifiers/exact.js";

export type GraderOptions = RewardOptions & { rewardFunction?: RewardFunction };

/** Up to this many characters, an exact match on this thread is cheaper than a worker message. */
const MAX_INLINE_LENGTH = 256;

interface PendingJob extends Job {
  resolve(grade: Grade): void;
  reject(error: Error): void;
}

/** Batches the calls of one event loop iteration and dispatches them to idle runners. */
class GraderPool implements Grader, AsyncDisposable {
  readonly #runners: readonly Runner[];
  readonly #idleRunners: Runner[];
  /** The custom reward's name in error messages; undefined for the built-in verifiers. */
  readonly #rewardName: string | undefined;
  readonly #pendingJobs = new Set<PendingJob>();
  #queue: PendingJob[] = [];
  #queueHead = 0;
  #isScheduled = false;
  #isClosed = false;
  readonly #signal: AbortSignal | undefined;
  readonly #onAbort = (): void => void this.close().catch(() => undefined);

  constructor(runners: Runner[], reward: string | undefined, signal: AbortSignal | undefined) {
    this.#runners = runners;
    this.#idleRunners = runners.toReversed();
    this.#rewardName = reward;
    this.#signal = signal;
    signal?.addEventListener("abort", this.#onAbort);
  }

  async grade(problem: Problem, text: string): Promise<Grade> {
    this.#signal?.throwIfAborted();
    if (this.#isClosed) throw new CerlError("Cannot grade: the grader is closed.");
    const completion = extractLastState(text);
    if (this.#rewardName === undefined) {
      if (problem.answer === undefined) {
        throw new CerlError(`Cannot grade ${problem.sourceLocation}: no answer or reward.`);
      }
      const isShort = completion.length + problem.answer.length <= MAX_INLINE_LENGTH;
      if (problem.verifier === "exact" && isShort) {
        const { correct, extracted } = verifyExact(completion, problem.answer);
        return { score: Number(correct), extracted, timedOut: false };
      }
    }
    return new Promise((resolve, reject) => {
      const job = { problem, completion, resolve, reject };
      this.#pendingJobs.add(job);
      this.#queue.push(job);
      if (!this.#isScheduled) setImmediate(() => this.#dispatchJobs());
      this.#isScheduled = true;
    });
  }

  async close(): Promise<void> {
    this.#isClosed = true;
    this.#signal?.removeEventListener("abort", this.#onAbort);
    const error = this.#signal?.reason ?? new CerlError("Cannot grade: the grader is closed.");
    for (const job of this.#pendingJobs) job.reject(error);
    this.#pendingJobs.clear();
    await Promise.all(this.#runners.map((runner) => runner.close()));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  #dispatchJobs(): void {
    this.#isScheduled = false;
    while (!this.#isClosed && this.#queueHead < this.#queue.length) {
      const runner = this.#idleRunners.pop();
      if (!runner) break;
      const jobs = this.#queue.slice(this.#queueHead, this.#queueHead + runner.batchSize);
      this.#queueHead += jobs.length;
      void this.#runBatch(runner, jobs);
    }
    if (this.#queueHead * 2 >= this.#queue.length) {
      this.#queue = this.#queue.slice(this.#queueHead);
      this.#queueHead = 0;
    }
  }

  async #runBatch(runner: Runner, jobs: PendingJob[]): Promise<void> {
    try {
      (await runner.run(jobs)).forEach((grade, index) => {
        if (!grade) this.#queue.push(jobs[index]);
        else if (this.#pendingJobs.delete(jobs[index])) jobs[index].resolve(grade);
      });
    } catch (cause) {
      for (const job of jobs) {
        const messagePrefix = `${this.#rewardName ?? "The verifier"} failed on ${job.problem.sourceLocation}`;
        this.#pendingJobs.delete(job);
        job.reject(new CerlError(`${messagePrefix}: ${getErrorMessage(cause)}`, { cause }));
      }
    }
    this.#idleRunners.push(runner);
    this.#dispatchJobs();
  }
}

/** True if `options` replace the built-in verifiers, in which case rows require no answer. */
export function hasCustomReward(options: GraderOptions): boolean {
  return (options.reward ?? options.reward_command ?? options.rewardFunction) !== undefined;
}

export async function fingerprintReward(options: GraderOptions): Promise<string | undefined> {
  const { reward, rewardFunction } = options;
  if (rewardFunction) return fingerprintBytes([String(rewardFunction)]);
  // `openGrader` reports the error for an unreadable module.
  return reward && fingerprintFile(reward).catch(() => undefined);
}

/** Aborting `signal` closes the grader and rejects its queued jobs. */
export async function openGrader(
  options: GraderOptions,
  signal?: AbortSignal,
): Promise<Grader & AsyncDisposable> {
  const { reward, reward_command: command, rewardFunction } = options;
  const timeoutSeconds = options.reward_timeout;
  if ([reward, command, rewardFunction].filter((value) => value !== undefined).length > 1) {
    throw new CerlError("Specify only one of reward, reward_command and rewardFunction.");
  }
  const createRunners = <T>(createRunner: () => T): T[] =>
    Array.from({ length: options.reward_concurrency }, createRunner);
  if (rewardFunction) {
    const runners = createRunners(() => createFunctionRunner(rewardFunction, timeoutSeconds));
    return new GraderPool(runners, "The reward function", signal);
  }
  if (command !== undefined) {
    const runners = createRunners(() => createCommandRunner(command, timeoutSeconds));
    return new GraderPool(runners, `The reward command "${command}"`, signal);
  }
  const runners = createRunners(() => new ThreadRunner(reward && resolve(reward), timeoutSeconds));
  if (reward === undefined) return new GraderPool(runners, undefined, signal);
  try {
    await access(reward);
    await runners[0].start();
  } catch (cause) {
    await runners[0].close();
    throw new CerlError(`Cannot load the reward ${reward}: ${getErrorMessage(cause)}`, { cause });
  }
  return new GraderPool(runners, `The reward ${reward}`, signal);
}
