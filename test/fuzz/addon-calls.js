/** Random addon calls. Each is within every limit, but is not necessarily meaningful. */
import { MASKED, NO_PARTIAL, PAGE_TOKENS } from "../../dist/lib/addon/types.js";
import { createAdapterSpec } from "../../dist/lib/models/adapter.js";
import { createDecoderSpec } from "../../dist/lib/models/families/decoder.js";
import { PROJECTIONS } from "../../dist/lib/options/lora.js";

export const POOL_BYTES = 2 ** 19;
export const LIMITS = { maxNumBatchedTokens: 40, maxNumSeqs: 12 };
const BUFFER_KINDS = ["weights", "reference", "gradient", "expAvg", "expAvgSq", "base"];
const EXTREMES = [0, -0, 1e-45, 1e-20, 1e20, -3e38, 3e38];

const createList = (length, createElement) =>
  Array.from({ length }, (_, index) => createElement(index));
const drawInteger = (random, min, max) => min + random.nextInt(max - min + 1);
const drawFlag = (random) => random.nextInt(2) === 0;
const getFloatBits = (value) => new Int32Array(Float32Array.of(value).buffer)[0];
const drawFloat = (random) =>
  random.nextInt(8) === 0 ? random.pick(EXTREMES) : random.nextGaussian();
const drawPositive = (random) => Math.max(Math.abs(drawFloat(random)), 1e-45);

/** The start offsets of `listCount` consecutive lists, followed by their total length. */
function drawStarts(listCount, drawLength) {
  const offsets = [0];
  for (let index = 0; index < listCount; index++) offsets.push(offsets[index] + drawLength());
  return offsets;
}

function drawAdapter(random, spec, vocabSize) {
  const drawTokens = () => createList(random.nextInt(4), () => random.nextInt(vocabSize));
  const shape = {
    rank: random.pick([1, 3, 8, 16]),
    targets: PROJECTIONS.filter(() => drawFlag(random)),
    embeddingTokens: drawTokens(),
    headTokens: drawTokens(),
  };
  return { ...createAdapterSpec({ spec }, shape), scale: drawFloat(random) };
}

/** Half of the models have dimensions that the CUDA back end supports. */
export function drawModelCall(random) {
  const isUnaligned = drawFlag(random);
  const numKeyValueHeads = drawInteger(random, 1, 2);
  const headDim = random.pick(isUnaligned ? [2, 6, 24] : [16, 32, 64]);
  const vocabSize = drawInteger(random, 1, 70);
  const spec = createDecoderSpec({
    layers: drawInteger(random, 1, 2),
    hiddenSize: random.pick(isUnaligned ? [1, 7, 33] : [8, 16, 48]),
    intermediateSize: random.pick(isUnaligned ? [1, 9, 50] : [8, 16, 40]),
    numAttentionHeads: numKeyValueHeads * random.pick([1, 2, 3, 7]),
    numKeyValueHeads,
    headDim,
    vocabSize,
    tiedEmbeddings: drawFlag(random),
    attentionBias: drawFlag(random),
    outputBias: drawFlag(random),
    feedForwardBias: drawFlag(random),
    headNorms: drawFlag(random),
    normEpsilon: random.pick([1e-6, 1e-6, 0]),
    ropeFrequencies: Float32Array.from(createList(headDim / 2, () => drawFloat(random))),
    ropeScale: 1,
  });
  return {
    ...spec,
    dtype: random.pick(["float32", "bfloat16"]),
    threads: random.pick([1, 1, 1, 3]),
    tokenizerSize: drawInteger(random, 1, vocabSize),
    adapter: random.nextInt(3) ? undefined : drawAdapter(random, spec, vocabSize),
  };
}

export function drawMemoryCall(random) {
  const buffers = { optimizer: random.nextInt(8) > 0, reference: random.nextInt(8) > 0 };
  const pass = {
    logitRows: drawInteger(random, 1, 64),
    gradientCheckpointing: drawFlag(random),
    passRows: 64,
  };
  const offload = { hostOptimizer: !random.nextInt(4), hostReference: !random.nextInt(4) };
  return { ...buffers, ...offload, ...LIMITS, ...pass, poolBytes: POOL_BYTES };
}

function drawRolloutCall(random, { vocabSize, pageCount, maxItemRows }) {
  const steps = random.pick([1, 1, 2, 5]);
  const rowCount = random.nextInt(1 + (steps > 1 ? LIMITS.maxNumSeqs : LIMITS.maxNumBatchedTokens));
  const sampleCount = steps > 1 ? rowCount : random.nextInt(1 + LIMITS.maxNumSeqs);
  const drawPage = () => random.pick([0, pageCount - 1, random.nextInt(pageCount)]);
  const drawPosition = () => random.pick([0, random.nextInt(40), random.nextInt(40), 2 ** 24]);
  const drawSlot = () =>
    random.nextInt(9) ? drawPage() * PAGE_TOKENS + random.nextInt(PAGE_TOKENS) : MASKED;
  const totalRunCount = drawInteger(random, 1, 9);
  const mergeStarts = drawStarts(rowCount, () => random.nextInt(3));
  const partialCount = mergeStarts[rowCount];
  const drawItem = () => {
    const itemRowCount = drawInteger(random, 1, Math.min(rowCount, maxItemRows));
    const runCount = drawInteger(random, 1, totalRunCount);
    const isUnsplit = itemRowCount > partialCount || drawFlag(random);
    const firstPartial = isUnsplit
      ? NO_PARTIAL
      : drawInteger(random, 0, partialCount - itemRowCount);
    const firstRun = drawInteger(random, 0, totalRunCount - runCount);
    return [
      drawInteger(random, 0, rowCount - itemRowCount),
      itemRowCount,
      firstRun,
      runCount,
      firstPartial,
    ];
  };
  const drawSample = () => [
    random.nextInt(2 ** 32),
    random.nextInt(2 ** 32),
    drawPosition(),
    random.pick([0, 1, 3, 2 ** 31 - 1]),
    getFloatBits(Math.abs(drawFloat(random))),
    getFloatBits(random.pick([1, 0.5, 1e-45])),
  ];
  const createWords = (length, createElement) =>
    Int32Array.from(createList(length, createElement).flat());
  return {
    tokens: createWords(rowCount, () => random.nextInt(vocabSize)),
    positions: createWords(rowCount, drawPosition),
    slots: createWords(rowCount * steps, drawSlot),
    items: createWords(rowCount && random.nextInt(6), drawItem),
    runs: createWords(totalRunCount, () => [
      drawPage(),
      drawInteger(random, 1, PAGE_TOKENS),
      drawPosition(),
    ]),
    mergeStarts: Int32Array.from(mergeStarts),
    merges: createWords(partialCount, () => random.nextInt(partialCount)),
    samplePages: createWords(sampleCount, drawPage),
    samples: createWords(sampleCount, drawSample),
    stopTokenIds: createWords(random.nextInt(3), () => random.nextInt(vocabSize)),
    steps,
    maxMasked: random.nextInt(rowCount + 2),
  };
}

function drawPassCall(random, { model, vocabSize }) {
  const rowCount = drawInteger(random, 1, random.pick([3, 20, 70]));
  const ends = [];
  const ancestorEnds = [rowCount];
  for (let row = 0; row < rowCount; row++) {
    while (ancestorEnds.at(-1) <= row) ancestorEnds.pop();
    ends.push(
      random.nextInt(3) ? ancestorEnds.at(-1) : drawInteger(random, row + 1, ancestorEnds.at(-1)),
    );
    ancestorEnds.push(ends[row]);
  }
  const targetRows = [...ends.keys()].filter((row) => row === rowCount - 1 || drawFlag(random));
  const targetStarts = drawStarts(targetRows.length, () => drawInteger(random, 1, 3));
  const drawTarget = () => [
    random.nextInt(model.tokenizerSize),
    random.nextInt(2),
    ...createList(4, () => getFloatBits(drawFloat(random))),
  ];
  return {
    tokens: Int32Array.from(ends, () => random.nextInt(vocabSize)),
    positions: Int32Array.from(ends, () => random.nextInt(rowCount)),
    ends: Int32Array.from(ends),
    targetRows: Int32Array.from(targetRows),
    temperatures: Float32Array.from(targetRows, () => drawPositive(random)),
    targetStarts: Int32Array.from(targetStarts),
    targets: Int32Array.from(createList(targetStarts.at(-1), drawTarget).flat()),
    epsilonLow: drawFloat(random),
    epsilonHigh: drawFloat(random),
    beta: drawFloat(random),
    kind: random.pick(["score", "reference", "gradient", "gradient"]),
    logitRows: drawInteger(random, 1, 64),
    gradientCheckpointing: drawFlag(random),
  };
}

function drawRange(random, { layout }) {
  const { offset, shape } = random.pick(layout);
  const size = shape.reduce((product, length) => product * length);
  return { store: random.pick(BUFFER_KINDS), offset, count: drawInteger(random, 1, size) };
}

/** Random bytes also encode NaNs and infinities. */
function drawWriteCall(random, engine) {
  const { count, ...destination } = drawRange(random, engine);
  const bytes = Uint8Array.from(createList(4 * Math.ceil(count / 2), () => random.nextInt(256)));
  return { ...destination, dtype: random.pick(["float32", "bfloat16", "float16"]), bytes };
}

function drawOptimizerCall(random) {
  const names = ["gradientScale", "beta1", "beta2", "stepSize", "rootCorrection2", "epsilon"];
  return Object.fromEntries([...names, "decay"].map((name) => [name, drawFloat(random)]));
}

/** Argument generators for an allocated engine, by method name. */
export const CALLS = {
  executeModel: drawRolloutCall,
  forwardBackward: drawPassCall,
  write: drawWriteCall,
  read: drawRange,
  stepOptimizer: drawOptimizerCall,
  measure: drawMemoryCall,
  gradientNorm: () => ({}),
  clearGradients: () => ({}),
};
