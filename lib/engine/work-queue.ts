import { AsyncLocalStorage } from "node:async_hooks";
import { addAbortListener, setMaxListeners } from "node:events";
import { setImmediate } from "node:timers/promises";

/** The queue that is blocked on the current asynchronous context. */
const blockedQueueStorage = new AsyncLocalStorage<WorkQueue>();

function rejectOnAbort<Result>(task: Promise<Result>, signal: AbortSignal): Promise<Result> {
  // Every path of a batch may add a listener, and Node warns above 10 listeners.
  setMaxListeners(0, signal);
  const { promise, resolve, reject } = Promise.withResolvers<Result>();
  const listener = addAbortListener(signal, () => reject(signal.reason));
  task.then(resolve, reject).finally(() => listener[Symbol.dispose]());
  return promise;
}

/** Runs tasks one at a time, in FIFO order. */
export class WorkQueue {
  #tail: Promise<unknown> = Promise.resolve();
  #isBlockingEnabled = true;
  #unblock: (() => void) | undefined;

  add<Result>(task: () => Promise<Result>): Promise<Result> {
    const result = this.#tail.then(task);
    this.#tail = result.catch(() => undefined);
    return result;
  }

  /** Blocks the queue until `task`, which has already started, settles and its caller resumes. */
  async waitFor<Result>(task: Promise<Result>, signal?: AbortSignal): Promise<Result> {
    const result = signal ? rejectOnAbort(task, signal) : task;
    const settledPromise = Promise.allSettled([result]);
    const unblockPromise = this.add(() => {
      const { promise, resolve } = Promise.withResolvers<void>();
      this.#unblock = resolve;
      if (this.#isBlockingEnabled) void settledPromise.then(() => resolve());
      else resolve();
      return promise;
    });
    void this.add(() => setImmediate());
    await unblockPromise;
    return result;
  }

  /** Makes current and future `waitFor` calls non-blocking. */
  disableBlocking(): void {
    this.#isBlockingEnabled = false;
    this.#unblock?.();
  }

  /** Starts a task for `waitFor` that may itself use the queue. */
  runReentrant<Result>(task: () => Result): Result {
    return blockedQueueStorage.run(this, task);
  }

  /** Prevents a deadlock when the caller is a task on which the queue is blocked. */
  unblockIfReentrant(): void {
    if (blockedQueueStorage.getStore() === this) this.disableBlocking();
  }
}
