import { Worker } from "node:worker_threads";
import type { Grade } from "../types.js";
import type { VerifierInput } from "../verifiers/verify.js";
import { createSample, type Job, type Runner, TIMEOUT_GRADE } from "./runner.js";
import { Stopwatch } from "./stopwatch.js";
import type { WorkerConfig, WorkerReply } from "./worker.js";

const VERIFIER_BATCH_SIZE = 256;
const POLL_INTERVAL_MS = 50;
/** The timeout for loading a module is the larger of this and `reward_timeout`. */
const LOAD_TIMEOUT_SECONDS = 60;
/** A worker blocked in a native call cannot be terminated, and must not hang the main thread. */
const TERMINATION_TIMEOUT_MS = 1000;

/** One worker thread. Only a pending `receive` keeps the process alive. */
class Thread {
  readonly #worker: Worker;
  readonly #stopwatch = new Stopwatch();
  #onReply: ((reply: WorkerReply) => void) | undefined;
  #exitFailure: WorkerReply | undefined;

  constructor(modulePath: string | undefined) {
    const workerData: WorkerConfig = { modulePath, stopwatch: this.#stopwatch.memory };
    const onFailure = (failure: string): void => {
      this.#exitFailure ??= { failure };
      this.#onReply?.(this.#exitFailure);
    };
    this.#stopwatch.start(0);
    this.#worker = new Worker(new URL("./worker.js", import.meta.url), { workerData, execArgv: [] })
      .on("message", (reply: WorkerReply) => this.#onReply?.(reply))
      .on("error", (error) => onFailure(String(error)))
      .on("exit", (code) => onFailure(`the worker thread exited with code ${code}`));
    this.#worker.unref();
  }

  send(batch: unknown[]): void {
    this.#worker.postMessage(batch);
  }

  /** Returns the next reply's grades, or the index of the job that exceeded `timeoutSeconds`. */
  async receive(timeoutSeconds: number): Promise<Grade[] | number> {
    const { promise, resolve } = Promise.withResolvers<WorkerReply | number>();
    if (this.#exitFailure) resolve(this.#exitFailure);
    this.#onReply = resolve;
    using _watchdog = setInterval(() => {
      const timedOutIndex = this.#stopwatch.getOverdueIndex(timeoutSeconds);
      if (timedOutIndex !== undefined) resolve(timedOutIndex);
    }, POLL_INTERVAL_MS);
    const reply = await promise;
    if (typeof reply === "number") return reply;
    if ("failure" in reply) throw new Error(reply.failure);
    return reply.grades;
  }

  async terminate(): Promise<void> {
    const { promise: timeout, resolve } = Promise.withResolvers<void>();
    using _timer = setTimeout(resolve, TERMINATION_TIMEOUT_MS);
    await Promise.race([this.#worker.terminate(), timeout]);
  }
}

function createVerifierInput({ problem, completion }: Job): VerifierInput {
  return { verifier: problem.verifier, answer: problem.answer ?? "", completion };
}

/** Runs the module at `modulePath`, or else the built-in verifiers. Replaces a hung worker. */
export class ThreadRunner implements Runner {
  readonly batchSize: number;
  readonly #modulePath: string | undefined;
  readonly #timeoutSeconds: number;
  #thread: Thread | undefined;

  constructor(modulePath: string | undefined, timeoutSeconds: number) {
    this.batchSize = modulePath === undefined ? VERIFIER_BATCH_SIZE : 1;
    this.#modulePath = modulePath;
    this.#timeoutSeconds = timeoutSeconds;
  }

  async run(jobs: readonly Job[]): Promise<(Grade | undefined)[]> {
    try {
      const thread = this.#thread ?? (await this.start());
      const createInput = this.#modulePath === undefined ? createVerifierInput : createSample;
      thread.send(jobs.map<unknown>(createInput));
      const result = await thread.receive(this.#timeoutSeconds);
      if (typeof result !== "number") return result;
      await this.close();
      return jobs.map((_, index) => (index === result ? TIMEOUT_GRADE : undefined));
    } catch (error) {
      await this.close();
      throw error;
    }
  }

  async start(): Promise<Thread> {
    const thread = new Thread(this.#modulePath);
    this.#thread = thread;
    const timeoutSeconds = Math.max(LOAD_TIMEOUT_SECONDS, this.#timeoutSeconds);
    if (typeof (await thread.receive(timeoutSeconds)) === "number") {
      throw new Error(`loading timed out after ${timeoutSeconds} seconds`);
    }
    return thread;
  }

  async close(): Promise<void> {
    const thread = this.#thread;
    this.#thread = undefined;
    await thread?.terminate();
  }
}
