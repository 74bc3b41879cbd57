import { addAbortListener } from "node:events";
import { setImmediate } from "node:timers/promises";
import { EngineError } from "../common/errors.js";
import type { SchedulerOutput } from "./batch-planner.js";
import type { ModelRunner, ModelRunnerOutput } from "./model-runner.js";
import type { Sample, SampleRequest } from "./request.js";
import type { Scheduler } from "./scheduler.js";
import { WorkQueue } from "./work-queue.js";

const CLOSED_MESSAGE = "The model was closed.";

/** The step loop. Batches and `runExclusive` tasks execute serially, in the order of `queue`. */
export class EngineCore {
  readonly queue = new WorkQueue();
  /** Time spent awaiting the runner. A batch with any prefill counts as prefill. */
  readonly timings = { decodeSeconds: 0, prefillSeconds: 0, updateSeconds: 0 };
  #isLoopRunning = false;
  #closePromise: Promise<void> | undefined;

  constructor(
    readonly scheduler: Scheduler,
    readonly runner: Pick<ModelRunner, "executeModel" | "interrupt">,
    readonly deviceKind: string,
    readonly onStep?: (batch: SchedulerOutput, seconds: number) => void,
  ) {}

  addRequest(request: SampleRequest): Promise<Sample> {
    const sample = this.scheduler.addRequest(request);
    // Only a streaming request interrupts the batch in flight, making batching timing-dependent.
    if (request.onToken) this.runner.interrupt();
    if (!this.#isLoopRunning) void this.#runLoop();
    return sample;
  }

  /** Preempts all requests and runs `task`, which may overwrite or invalidate the KV cache. */
  async runExclusive<Result>(task: () => Promise<Result>): Promise<Result> {
    this.beginCall();
    return this.queue.add(() => {
      this.scheduler.preemptAll();
      return this.#timeCall("updateSeconds", task());
    });
  }

  /** Throws after `close`. Otherwise unblocks the queue if it is waiting for the caller. */
  beginCall(): void {
    if (this.#closePromise) throw new EngineError(CLOSED_MESSAGE);
    this.queue.unblockIfReentrant();
  }

  /** Waits for the batch in flight, rejects unfinished requests and calls `release` once. */
  close(release: () => Promise<void>): Promise<void> {
    this.queue.disableBlocking();
    this.runner.interrupt();
    this.#closePromise ??= this.queue.add(() => {
      this.scheduler.rejectAll(new EngineError(CLOSED_MESSAGE));
      return release();
    });
    return this.#closePromise;
  }

  async #runLoop(): Promise<void> {
    this.#isLoopRunning = true;
    while (this.scheduler.hasUnfinishedRequests) {
      // Callers that awaited the last batch add their next requests before scheduling, so batches
      // depend on the sampled tokens and never on timing.
      await setImmediate();
      await this.queue.add(() => this.#runStep());
    }
    this.#isLoopRunning = false;
  }

  async #runStep(): Promise<void> {
    try {
      const batch = this.scheduler.schedule();
      if (!batch) return;
      const timerName = batch.prefills.length > 0 ? "prefillSeconds" : "decodeSeconds";
      const previousSeconds = this.timings[timerName];
      const output = await this.#timeCall(timerName, this.#executeBatch(batch));
      this.onStep?.(batch, this.timings[timerName] - previousSeconds);
      this.scheduler.updateFromOutput(batch, output);
    } catch (error) {
      this.scheduler.rejectAll(error);
    }
  }

  /** Aborting any request interrupts a multi-step batch. */
  async #executeBatch(schedulerOutput: SchedulerOutput): Promise<ModelRunnerOutput> {
    using listeners = new DisposableStack();
    for (const signal of schedulerOutput.batch.steps > 1 ? this.scheduler.signals : []) {
      listeners.use(addAbortListener(signal, () => this.runner.interrupt()));
    }
    return await this.runner.executeModel(schedulerOutput);
  }

  /** Times `pendingCall` under `timerName`, and wraps a plain `Error` in an `EngineError`. */
  async #timeCall<Result>(timerName: keyof EngineCore["timings"], pendingCall: Promise<Result>) {
    const startMs = performance.now();
    try {
      return await pendingCall;
    } catch (cause) {
      if (!(cause instanceof Error) || cause.name !== "Error") throw cause;
      throw new EngineError(`The ${this.deviceKind} engine failed: ${cause.message}`, { cause });
    } finally {
      this.timings[timerName] += (performance.now() - startMs) / 1000;
    }
  }
}
