import { ProcessGroup } from "../../dist/lib/common/process-group.js";

/** Creates one in-process `ProcessGroup` per rank. */
export function createRanks(worldSize) {
  let pending = [];
  const createExchange = (rank) => (message) =>
    new Promise((resolve) => {
      pending.push({ rank, message, resolve });
      if (pending.length < worldSize) return;
      const entries = pending.sort((left, right) => left.rank - right.rank);
      pending = [];
      for (const receiver of entries)
        receiver.resolve(structuredClone(entries.map((entry) => entry.message)));
    });
  return Array.from(
    { length: worldSize },
    (_, rank) => new ProcessGroup(rank, worldSize, 1, createExchange(rank)),
  );
}
