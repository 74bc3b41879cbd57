import { type PackedBatch, WORDS } from "../addon/types.js";
import { CerlError } from "../common/errors.js";
import { type Context, countCommonPrefix } from "./context.js";

/** Token ids to predict after `context`. An id whose log-probability is null is not a target. */
export interface TrainingSequence {
  context: Context;
  ids: readonly number[];
  logprobs: readonly (number | null)[];
  supervised: boolean;
  temperature: number;
  weight: number;
  advantage: number;
}

export interface MicroBatch {
  batch: PackedBatch;
  /** Per target: the index of its sequence, and its index in that sequence's `ids`. */
  sequenceIndices: Int32Array;
  tokenIndices: Int32Array;
}

/** Word offsets in a target record. */
export const TARGET = { token: 0, policy: 1, weight: 2, advantage: 3, sampler: 4, reference: 5 };

interface PackingEntry {
  sequence: TrainingSequence;
  sequenceIndex: number;
  /** The input tokens: the context, then `ids` up to but excluding the last target. */
  tokens: Int32Array;
  /** The length of the prefix that is shared with the micro-batch's previous entry. */
  sharedCount: number;
}

function createEntry(sequence: TrainingSequence, sequenceIndex: number): PackingEntry[] {
  const { context, ids, logprobs } = sequence;
  const lastTargetIndex = logprobs.findLastIndex((logprob) => logprob !== null);
  if (lastTargetIndex < 0) return [];
  if (context.length === 0 && logprobs[0] !== null) {
    throw new CerlError("Cannot predict the first token of a sequence: its context is empty.");
  }
  const tokens = new Int32Array(context.length + lastTargetIndex);
  for (let node = context; node.parent; node = node.parent)
    tokens.set(node.ids, node.parent.length);
  tokens.set(ids.slice(0, lastTargetIndex), context.length);
  return [{ sequence, sequenceIndex, tokens, sharedCount: 0 }];
}

/** Orders entries by temperature, then by depth-first traversal of their prefix tree. */
function compareEntries(left: PackingEntry, right: PackingEntry): number {
  const temperatureDelta = left.sequence.temperature - right.sequence.temperature;
  if (temperatureDelta !== 0) return temperatureDelta;
  const prefixLength = countCommonPrefix(left.tokens, right.tokens);
  return (left.tokens[prefixLength] ?? -1) - (right.tokens[prefixLength] ?? -1);
}

/** A row has one temperature, so entries with different temperatures share no rows. */
function countSharedTokens(previousEntry: PackingEntry | undefined, entry: PackingEntry): number {
  if (previousEntry?.sequence.temperature !== entry.sequence.temperature) return 0;
  return countCommonPrefix(previousEntry.tokens, entry.tokens);
}

/** Counts only a proper prefix: an unshared baseline trains a thought in one state's sequence. */
function countContainedTokens(
  previousEntry: PackingEntry | undefined,
  entry: PackingEntry,
): number {
  const count = countSharedTokens(previousEntry, entry);
  return count === entry.tokens.length && count !== previousEntry?.tokens.length ? count : 0;
}

function buildMicroBatch(entries: readonly PackingEntry[], rowCount: number): MicroBatch {
  const tokens = new Int32Array(rowCount);
  const positions = new Int32Array(rowCount);
  const ends = new Int32Array(rowCount);
  const targetCounts = new Int32Array(rowCount);
  const rowTemperatures = new Float32Array(rowCount);
  const unsortedTargets: { row: number; entry: PackingEntry; index: number }[] = [];
  /** The row at each position of the current entry. */
  const pathRows: number[] = [];
  let nextRowIndex = 0;
  const truncatePath = (length: number): void => {
    for (const rowIndex of pathRows.splice(length)) ends[rowIndex] = nextRowIndex;
  };
  for (const entry of entries) {
    truncatePath(entry.sharedCount);
    for (; pathRows.length < entry.tokens.length; pathRows.push(nextRowIndex++)) {
      tokens[nextRowIndex] = entry.tokens[pathRows.length];
      positions[nextRowIndex] = pathRows.length;
    }
    const { context, logprobs, temperature } = entry.sequence;
    for (let index = 0; index < logprobs.length; index++) {
      if (logprobs[index] === null) continue;
      const row = pathRows[context.length + index - 1];
      targetCounts[row]++;
      rowTemperatures[row] = temperature;
      unsortedTargets.push({ row, entry, index });
    }
  }
  truncatePath(0);

  const targetRows = new Int32Array(
    targetCounts.keys().filter((rowIndex) => targetCounts[rowIndex] > 0),
  );
  const temperatures = Float32Array.from(targetRows, (rowIndex) => rowTemperatures[rowIndex]);
  const targetStarts = new Int32Array(targetRows.length + 1);
  const nextTargetIndices = new Int32Array(rowCount);
  for (const [index, rowIndex] of targetRows.entries()) {
    nextTargetIndices[rowIndex] = targetStarts[index];
    targetStarts[index + 1] = targetStarts[index] + targetCounts[rowIndex];
  }

  const targets = new Int32Array(unsortedTargets.length * WORDS.target);
  const floatView = new Float32Array(targets.buffer);
  const sequenceIndices = new Int32Array(unsortedTargets.length);
  const tokenIndices = new Int32Array(unsortedTargets.length);
  for (const { row, entry, index } of unsortedTargets) {
    const targetIndex = nextTargetIndices[row]++;
    const wordOffset = targetIndex * WORDS.target;
    sequenceIndices[targetIndex] = entry.sequenceIndex;
    tokenIndices[targetIndex] = index;
    targets[wordOffset + TARGET.token] = entry.sequence.ids[index];
    targets[wordOffset + TARGET.policy] = entry.sequence.supervised ? 0 : 1;
    floatView[wordOffset + TARGET.weight] = entry.sequence.weight;
    floatView[wordOffset + TARGET.advantage] = entry.sequence.advantage;
    floatView[wordOffset + TARGET.sampler] = entry.sequence.logprobs[index] ?? 0;
  }
  const batch = { tokens, positions, ends, targetRows, temperatures, targetStarts, targets };
  return { batch, sequenceIndices, tokenIndices };
}

/**
 * Packs `sequences` into prefix trees of up to `microBatchRows` rows, or `maxPassRows` if a split
 * would recompute over half of the rows. A longer sequence forms a separate micro-batch. If `share`
 * is false, each leaf path has separate rows.
 */
export function packSequences(
  sequences: readonly TrainingSequence[],
  limits: { microBatchRows: number; maxPassRows: number },
  share = true,
): MicroBatch[] {
  const batches: MicroBatch[] = [];
  let entries: PackingEntry[] = [];
  let rowCount = 0;
  const sortedEntries = sequences.flatMap(createEntry).sort(compareEntries);
  // In reverse order, an entry directly follows an entry of which it is a prefix.
  for (const entry of share ? sortedEntries : sortedEntries.reverse()) {
    let sharedCount = (share ? countSharedTokens : countContainedTokens)(entries.at(-1), entry);
    const newRowCount = entry.tokens.length - sharedCount;
    const rowLimit = Math.max(limits.microBatchRows, Math.min(2 * sharedCount, limits.maxPassRows));
    if (rowCount > 0 && newRowCount > 0 && rowCount + newRowCount > rowLimit) {
      batches.push(buildMicroBatch(entries, rowCount));
      [entries, rowCount, sharedCount] = [[], 0, 0];
    }
    entries.push({ ...entry, sharedCount });
    rowCount += entry.tokens.length - sharedCount;
  }
  if (rowCount > 0) batches.push(buildMicroBatch(entries, rowCount));
  return batches;
}
