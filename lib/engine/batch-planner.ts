import { MASKED, PAGE_TOKENS, type RolloutBatch, WORDS } from "../addon/types.js";
import { type AttentionLimits, AttentionPlanner, type KvRange } from "./attention-plan.js";
import type { Sample, SampleRequest } from "./request.js";
import type { Segment } from "./segment-tree.js";

/** The scheduler's record of a request. A waiting sequence holds no pages. */
export interface Sequence {
  resolve(sample: Sample): void;
  reject(reason: unknown): void;
  readonly request: SampleRequest;
  readonly ids: number[];
  readonly logprobs: (number | null)[];
  /** The maximum length of `ids`. */
  readonly maxLength: number;
}

export interface RunningSequence {
  readonly sequence: Sequence;
  /** An open segment that aliases `sequence.ids`. */
  readonly segment: Segment;
}

/** The tokens of one segment that a batch prefills. */
export interface PrefillChunk {
  segment: Segment;
  tokens: number;
}

/** The input of one `executeModel` call. */
export interface SchedulerOutput {
  batch: RolloutBatch;
  prefills: PrefillChunk[];
  /** In the order of `batch.samples`. */
  sampledSequences: RunningSequence[];
}

/** A node of the subtree that running sequences pin. Its decode rows are contiguous. */
interface PinnedNode {
  segment: Segment;
  children: PinnedNode[];
  running: RunningSequence | undefined;
  firstRow: number;
  rowCount: number;
}

/** A batch ends early when this fraction of its rows has stopped, so their children can start. */
const MAX_MASKED_FRACTION = 1 / 8;

/** The segment's number of computed tokens after `stepCount` more decode steps. */
export function countTokensAfter(
  { sequence, segment }: RunningSequence,
  stepCount: number,
): number {
  return Math.min(segment.numComputedTokens + stepCount, sequence.maxLength - 1);
}

function buildPinnedTree(root: Segment, sequences: readonly RunningSequence[]): PinnedNode {
  const createNode = (segment: Segment, running?: RunningSequence): PinnedNode => {
    return { segment, children: [], running, firstRow: 0, rowCount: 0 };
  };
  const rootNode = createNode(root);
  const nodes = new Map([[root, rootNode]]);
  for (const running of sequences) {
    let node: PinnedNode | undefined = createNode(running.segment, running);
    while (node) {
      const segment: Segment = node.segment.parent ?? root;
      const isLinked = nodes.has(segment);
      const parent = nodes.getOrInsertComputed(segment, createNode);
      parent.children.push(node);
      node = isLinked ? undefined : parent;
    }
  }
  return rootNode;
}

function getSlot(segment: Segment, index: number): number {
  return segment.pages[Math.floor(index / PAGE_TOKENS)] * PAGE_TOKENS + (index % PAGE_TOKENS);
}

function getKvRange(segment: Segment, tokens = segment.ids.length): KvRange {
  return { pages: segment.pages, start: segment.start, tokens };
}

/**
 * Selects the rows of one batch. Decode rows come first, in depth-first order, so the rows under a
 * segment are contiguous. Prefills use the remaining token budget.
 */
export class BatchPlanner {
  readonly decodes: RunningSequence[] = [];
  readonly #prefills: PrefillChunk[] = [];
  /** Sequences that sample without a decode row: after a prefill, or from the parent's last row. */
  readonly #prefilledSequences: RunningSequence[] = [];
  readonly #root: PinnedNode;
  #tokenBudget: number;

  constructor(root: Segment, running: readonly RunningSequence[], maxNumBatchedTokens: number) {
    this.#root = buildPinnedTree(root, running);
    this.#tokenBudget = maxNumBatchedTokens - running.length;
    this.#selectRows(this.#root);
  }

  /** Only a decode-only batch can run for several steps. */
  get isDecodeOnly(): boolean {
    return this.#prefills.length === 0 && this.#prefilledSequences.length === 0;
  }

  #selectRows(node: PinnedNode): void {
    const { segment, running } = node;
    const uncomputedCount = segment.ids.length - segment.numComputedTokens;
    node.firstRow = this.decodes.length;
    if (running && uncomputedCount === 1) {
      this.decodes.push(running);
    } else {
      const tokens = Math.min(uncomputedCount, this.#tokenBudget);
      this.#tokenBudget -= tokens;
      if (tokens > 0) this.#prefills.push({ segment, tokens });
      if (tokens < uncomputedCount) return;
      if (running) this.#prefilledSequences.push(running);
      for (const child of node.children) this.#selectRows(child);
    }
    node.rowCount = this.decodes.length - node.firstRow;
  }

  /** `pending` lists the ancestors' ranges that are not yet planned for the rows of `node`. */
  #planDecode(planner: AttentionPlanner, node: PinnedNode, pending: KvRange[], stepCount: number) {
    if (node.running) {
      const leafRange = getKvRange(node.segment, countTokensAfter(node.running, stepCount));
      planner.addRead([...pending, leafRange], node.firstRow, 1);
      return;
    }
    let ranges = [...pending, getKvRange(node.segment)];
    const isFork = !node.children.some((child) => child.rowCount === node.rowCount);
    const tokenCount = ranges.reduce((sum, range) => sum + range.tokens, 0);
    if (isFork && tokenCount >= planner.limits.minSharedTokens) {
      planner.addRead(ranges, node.firstRow, node.rowCount);
      ranges = [];
    }
    for (const child of node.children) {
      if (child.rowCount > 0) this.#planDecode(planner, child, ranges, stepCount);
    }
  }

  buildBatch(steps: number, limits: AttentionLimits): SchedulerOutput {
    const planner = new AttentionPlanner(limits);
    const rowCount = this.#prefills.reduce((sum, chunk) => sum + chunk.tokens, this.decodes.length);
    const tokens = new Int32Array(rowCount);
    const positions = new Int32Array(rowCount);
    const slots = new Int32Array(steps * rowCount).fill(MASKED);

    let rowIndex = 0;
    for (const running of this.decodes) {
      const { segment } = running;
      const [start, end] = [segment.numComputedTokens, countTokensAfter(running, steps)];
      tokens[rowIndex] = segment.ids[start];
      positions[rowIndex] = segment.start + start;
      for (let index = start; index < end; index++) {
        slots[(index - start) * rowCount + rowIndex] = getSlot(segment, index);
      }
      rowIndex++;
    }
    if (rowIndex > 0) this.#planDecode(planner, this.#root, [], steps);

    for (const { segment, tokens: tokenCount } of this.#prefills) {
      const end = segment.numComputedTokens + tokenCount;
      const ranges = [getKvRange(segment, end)];
      for (let node = segment.parent; node; node = node.parent) ranges.push(getKvRange(node));
      planner.addRead(ranges.reverse(), rowIndex, tokenCount, true);
      for (let index = segment.numComputedTokens; index < end; index++, rowIndex++) {
        tokens[rowIndex] = segment.ids[index];
        positions[rowIndex] = segment.start + index;
        slots[rowIndex] = getSlot(segment, index);
      }
    }

    const sampledSequences = [...this.decodes, ...this.#prefilledSequences];
    const maxMasked = Math.ceil(rowCount * MAX_MASKED_FRACTION);
    const metadata = { ...planner.buildPlan(rowCount), ...encodeSamples(sampledSequences) };
    const batch = { tokens, positions, slots, steps, maxMasked, ...metadata };
    return { batch, prefills: this.#prefills, sampledSequences };
  }
}

function encodeSamples(sequences: readonly RunningSequence[]) {
  const samples = new Int32Array(sequences.length * WORDS.sample);
  const floatView = new Float32Array(samples.buffer);
  const samplePages = new Int32Array(sequences.length);
  const stopLists = new Set<readonly number[]>();
  for (const [index, { sequence, segment }] of sequences.entries()) {
    const { seed, sampling, forced, stopTokenIds } = sequence.request;
    const lastSegment = segment.ids.length > 0 ? segment : (segment.parent ?? segment);
    samplePages[index] = lastSegment.pages[Math.floor((lastSegment.ids.length - 1) / PAGE_TOKENS)];
    let wordOffset = index * WORDS.sample;
    samples[wordOffset++] = seed.low;
    samples[wordOffset++] = seed.high;
    samples[wordOffset++] = sequence.ids.length - forced.length;
    samples[wordOffset++] = sampling.topK;
    floatView[wordOffset++] = sampling.temperature;
    floatView[wordOffset] = sampling.topP;
    stopLists.add(stopTokenIds);
  }
  return { samples, samplePages, stopTokenIds: new Int32Array(new Set([...stopLists].flat())) };
}
