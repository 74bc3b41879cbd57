const START_TIME_SLOT = 0;
const JOB_INDEX_SLOT = 1;

/**
 * The index and start time of a worker's current job, in memory shared with the main thread. The
 * timeout therefore applies per job, regardless of batch size and main-thread load.
 */
export class Stopwatch {
  readonly #slots: BigInt64Array;

  constructor(readonly memory = new SharedArrayBuffer(2 * BigInt64Array.BYTES_PER_ELEMENT)) {
    this.#slots = new BigInt64Array(memory);
  }

  start(index: number): void {
    Atomics.store(this.#slots, START_TIME_SLOT, process.hrtime.bigint());
    Atomics.store(this.#slots, JOB_INDEX_SLOT, BigInt(index));
  }

  stop(): void {
    Atomics.store(this.#slots, START_TIME_SLOT, 0n);
  }

  /** Returns the current job's index if it has run for more than `timeoutSeconds`. */
  getOverdueIndex(timeoutSeconds: number): number | undefined {
    const index = Number(Atomics.load(this.#slots, JOB_INDEX_SLOT));
    const startTime = Atomics.load(this.#slots, START_TIME_SLOT);
    const elapsedSeconds = Number(process.hrtime.bigint() - startTime) / 1e9;
    return startTime !== 0n && elapsedSeconds > timeoutSeconds ? index : undefined;
  }
}
