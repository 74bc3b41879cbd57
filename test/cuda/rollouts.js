import { NO_PARTIAL, PAGE_TOKENS } from "../../dist/lib/addon/types.js";
import { Random } from "../../dist/lib/common/random.js";
import { encodeRecords, range } from "./native-model.js";

const GREEDY = { temperature: 0, topK: 0, topP: 1 };

/** A token sequence with dedicated pages, allocated downward from the end of the pool. */
class Segment {
  pages = [];
  length = 0;

  constructor(pool, start) {
    this.pool = pool;
    this.start = start;
  }

  append(count) {
    return range(count).map(() => {
      if (this.length % PAGE_TOKENS === 0) this.pages.push(--this.pool.pages);
      const slot = this.pages.at(-1) * PAGE_TOKENS + (this.length % PAGE_TOKENS);
      const token = this.pool.random.nextInt(this.pool.tokenizerSize);
      return { token, slot, position: this.start + this.length++ };
    });
  }

  get runs() {
    return this.pages.map((page, index) => {
      const offset = index * PAGE_TOKENS;
      return [page, Math.min(PAGE_TOKENS, this.length - offset), this.start + offset];
    });
  }
}

/**
 * A read is `count` rows from `first` attending to `runs`, in items of at most `queries` queries.
 */
function createPlan(model, rows, reads) {
  const groupSize = model.numAttentionHeads / model.numKeyValueHeads;
  const items = [];
  const runs = [];
  const rowPartials = range(rows).map(() => []);
  let partialCount = 0;
  for (const { first = 0, count = rows, queries = Infinity, ...read } of reads) {
    const maxRowCount = Math.max(
      1,
      Math.floor(Math.min(queries, model.info.attentionTile) / groupSize),
    );
    for (let offset = 0; offset < count; offset += maxRowCount) {
      const size = Math.min(maxRowCount, count - offset);
      const partial = read.isFullContext ? NO_PARTIAL : partialCount;
      items.push(first + offset, size, runs.length, read.runs.length, partial);
      if (read.isFullContext) continue;
      for (const row of range(size, first + offset)) rowPartials[row].push(partialCount++);
    }
    runs.push(...read.runs);
  }
  const mergeStarts = [0];
  for (const list of rowPartials) mergeStarts.push(mergeStarts.at(-1) + list.length);
  return {
    items: Int32Array.from(items),
    runs: Int32Array.from(runs.flat()),
    mergeStarts: Int32Array.from(mergeStarts),
    merges: Int32Array.from(rowPartials.flat()),
  };
}

async function runStep(model, rows, reads, samples) {
  const getColumn = (key) => Int32Array.from(rows, (row) => row[key]);
  const requests = samples.map(({ temperature, topK, topP }, index) => [
    [index, 7, rows.length, topK],
    [temperature, topP],
  ]);
  const results = await model.native.executeModel({
    ...createPlan(model, rows.length, reads),
    tokens: getColumn("token"),
    positions: getColumn("position"),
    slots: getColumn("slot"),
    samplePages: Int32Array.from(samples, (sample) => sample.page),
    samples: encodeRecords(requests),
    stopTokenIds: new Int32Array(),
    steps: 1,
    maxMasked: 1,
  });
  return {
    tokens: new Int32Array(results).filter((_, word) => word % 2 === 0),
    logprobs: new Float32Array(results).filter((_, word) => word % 2 === 1),
  };
}

function createPool({ pages, tokenizerSize }) {
  return { pages, tokenizerSize, random: new Random(2, "tokens") };
}

/**
 * Prefills a prompt and decodes branches from it with fixed tokens. Returns the maximum log-
 * probability after each page and step, which is a continuous function of the logits.
 */
export async function runForcedRollout(model, { promptTokens = 150, branchCount = 19 } = {}) {
  const pool = createPool(model);
  const logprobs = [];
  const recordStep = async (rows, reads, pages) => {
    const samples = pages.map((page) => ({ ...GREEDY, page }));
    logprobs.push(...(await runStep(model, rows, reads, samples)).logprobs);
  };

  // The second chunk's keys are in two items; the later item is fully masked for its first rows.
  const prompt = new Segment(pool, 0);
  await recordStep(prompt.append(37), [{ runs: prompt.runs, isFullContext: true }], prompt.pages);
  const chunk = prompt.append(promptTokens - prompt.length);
  await recordStep(
    chunk,
    [{ runs: prompt.runs.slice(0, -2) }, { runs: prompt.runs.slice(-2) }],
    prompt.pages,
  );

  // Steps from the second on replay one graph, each with a different plan: 1, 2 and 4 warps per
  // query tile, then no prefix sharing.
  const branches = range(branchCount).map(() => new Segment(pool, prompt.length));
  for (const queries of [64, 64, 32, 16, 0]) {
    const rows = branches.flatMap((branch) => branch.append(1));
    const reads = branches.map((branch, first) => {
      const runs = queries ? branch.runs : [...prompt.runs, ...branch.runs];
      return { first, count: 1, runs, isFullContext: !queries };
    });
    if (queries) reads.push({ runs: prompt.runs, queries });
    await recordStep(
      rows,
      reads,
      branches.map((branch) => branch.pages.at(-1)),
    );
  }
  return { logprobs: Float32Array.from(logprobs) };
}

export const SMALL_BATCH_VARIANTS = {
  dependent_launch: 1,
  small_batch_rows: 64,
  fused_norm_rows: 16,
  prefetch_mib: 16,
};

/** One row count for each instance of the small-batch kernel. */
export async function decodeSmallBatches(model) {
  const logprobs = [];
  for (const branchCount of [3, 13, 19, 41]) {
    logprobs.push(...(await runForcedRollout(model, { promptTokens: 50, branchCount })).logprobs);
  }
  return { logprobs: Float32Array.from(logprobs) };
}

/** Samples one token per element of `settings`, after a short prompt. */
export function sampleTokens(model, settings) {
  const prompt = new Segment(createPool(model), 0);
  const rows = prompt.append(3);
  const samples = settings.map((setting) => ({ ...GREEDY, ...setting, page: prompt.pages[0] }));
  return runStep(model, rows, [{ runs: prompt.runs, isFullContext: true }], samples);
}
