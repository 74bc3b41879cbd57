import type { ProcessGroup } from "../common/process-group.js";

/** Default maximum number of concurrent calls. Fills any batch, and bounds memory use. */
const WINDOW_SIZE = 1024;

/** Maps `items` with up to `windowSize` concurrent calls, and yields the results in order. */
export async function* mapInOrder<Item, Result>(
  items: readonly Item[],
  mapItem: (item: Item, index: number) => Promise<Result>,
  windowSize = WINDOW_SIZE,
): AsyncGenerator<Result> {
  // Fixed windows, unlike a sliding window, make batching independent of timing.
  for (let startIndex = 0; startIndex < items.length; startIndex += windowSize) {
    const windowItems = items.slice(startIndex, startIndex + windowSize);
    const results = windowItems.map((item, index) => mapItem(item, startIndex + index));
    for (const result of results) result.catch(() => undefined);
    for (const result of results) yield await result;
  }
}

/** Like `mapInOrder`, but each rank maps its shard of a window. All ranks yield every result. */
export async function* mapInOrderOnRanks<Item, Result>(
  ranks: ProcessGroup,
  items: readonly Item[],
  mapItem: (item: Item, index: number) => Promise<Result>,
  windowSize = WINDOW_SIZE,
): AsyncGenerator<Result> {
  if (ranks.worldSize === 1) return yield* mapInOrder(items, mapItem, windowSize);
  const entries = [...items.entries()];
  const globalWindowSize = windowSize * ranks.worldSize;
  for (let startIndex = 0; startIndex < entries.length; startIndex += globalWindowSize) {
    const localEntries = ranks.getLocalShard(
      entries.slice(startIndex, startIndex + globalWindowSize),
    );
    const results = await Promise.all(localEntries.map(([index, item]) => mapItem(item, index)));
    for (const shard of await ranks.allGatherObject(results)) yield* shard;
  }
}
