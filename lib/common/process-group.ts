import { CerlError, getErrorMessage } from "./errors.js";

/** Blocks until every rank has sent a message, then returns all messages in rank order. */
export type AllGather = <Message>(message: Message) => Promise<Message[]>;

type Message<Value> = { value: Value } | { stop: string };

/** Thrown by a collective when another rank has called `stop`. */
export class RankStoppedError extends CerlError {}

/**
 * The processes of a data-parallel job. Every rank must call the collectives in the same order, one
 * at a time. Values are sent as structured clones. Only rank 0 writes files and reports progress.
 */
export class ProcessGroup {
  readonly #allGather: AllGather;
  #isStopped = false;

  constructor(
    readonly rank: number,
    readonly worldSize: number,
    /** Number of ranks on this host, including this one. */
    readonly localWorldSize: number,
    allGather: AllGather,
  ) {
    this.#allGather = allGather;
  }

  get isMainProcess(): boolean {
    return this.rank === 0;
  }

  /** True after a coordinated `stop`, when no rank is blocked in a collective. */
  get stopped(): boolean {
    return this.#isStopped;
  }

  /** Returns this rank's contiguous shard. The shards concatenate to `items` in rank order. */
  getLocalShard<Item>(items: readonly Item[]): Item[] {
    const getOffset = (rank: number): number => Math.ceil((rank * items.length) / this.worldSize);
    return items.slice(getOffset(this.rank), getOffset(this.rank + 1));
  }

  /** Returns every rank's `value`, in rank order. */
  async allGatherObject<Value>(value: Value): Promise<Value[]> {
    const messages = await this.#allGather<Message<Value>>({ value });
    return messages.map((message, rank) => {
      if ("value" in message) return message.value;
      throw new RankStoppedError(`Rank ${rank}: ${message.stop}`);
    });
  }

  /**
   * Replaces this rank's next collective, which throws `RankStoppedError` on the other ranks. They
   * pass that error as `cause`, and then all ranks run `finalize`.
   */
  async stop(cause: unknown, finalize: () => Promise<void>): Promise<void> {
    if (!(cause instanceof RankStoppedError))
      await this.#allGather({ stop: getErrorMessage(cause) });
    await finalize();
    this.#isStopped = true;
  }

  async barrier(): Promise<void> {
    await this.allGatherObject(undefined);
  }

  async allReduceSum(value: number): Promise<number> {
    return (await this.allGatherObject(value)).reduce((sum, addend) => sum + addend);
  }

  /** Runs `callback` on rank 0 and broadcasts its result. */
  async runOnMainProcess<Result>(callback: () => Result | Promise<Result>): Promise<Result> {
    const [result] = await this.allGatherObject(this.isMainProcess ? await callback() : undefined);
    return result as Result;
  }

  /** Runs `callback` on rank 0 first, so that the other ranks find its downloads in the cache. */
  async runMainProcessFirst<Result>(callback: () => Promise<Result>): Promise<Result> {
    if (!this.isMainProcess) await this.barrier();
    const result = await callback();
    if (this.isMainProcess) await this.barrier();
    return result;
  }

  /** Throws if `values` differ between ranks, for example on differently configured hosts. */
  async assertEqualAcrossRanks(values: Record<string, string | undefined>): Promise<void> {
    const valuesByRank = await this.allGatherObject(values);
    for (const name of Object.keys(values)) {
      const rankValues = valuesByRank.map((record) => record[name]);
      const rank = rankValues.findIndex((value) => value !== rankValues[0]);
      if (rank < 0) continue;
      throw new CerlError(
        `Ranks 0 and ${rank} differ in their ${name} (${rankValues[0]} and ${rankValues[rank]}). ` +
          "Use identical files and options on every rank, and one GPU per rank with CUDA.",
      );
    }
  }
}

export const SINGLE_PROCESS = new ProcessGroup(0, 1, 1, async (message) => [message]);
