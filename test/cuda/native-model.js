import { closeNativeEngine, createNativeEngine } from "../../dist/lib/addon/lifetime.js";
import { applyVariants, completeVariants } from "../../dist/lib/addon/variants.js";
import { Random } from "../../dist/lib/common/random.js";
import { createDecoderSpec } from "../../dist/lib/models/families/decoder.js";

const SHAPE = {
  dtype: "float32",
  layers: 2,
  hiddenSize: 32,
  intermediateSize: 40,
  numAttentionHeads: 4,
  numKeyValueHeads: 2,
  headDim: 16,
  vocabSize: 70,
  tokenizerSize: 61,
  tiedEmbeddings: false,
  attentionBias: true,
  outputBias: true,
  feedForwardBias: true,
  headNorms: true,
  normEpsilon: 1e-6,
  ropeScale: 1.1,
  poolBytes: 2 ** 26,
};
const BFLOAT16_BITS = 0xffff0000;

/**
 * Absolute error of a log-probability, and relative L2 error of a tensor's gradient. The bfloat16
 * values are under twice the CPU's bfloat16 errors on the parity cases: 0.054 and 0.034.
 */
export const TOLERANCES = {
  float32: { logprob: 1e-4, gradient: 1e-4 },
  bfloat16: { logprob: 0.1, gradient: 0.06 },
};

/** Values are exact in bfloat16, and large enough that every key affects the attention output. */
function createRandomTensor({ name, shape }) {
  const random = new Random(1, name);
  const mean = name.endsWith("norm.weight") ? 1 : 0;
  const matrixDeviation = name.includes("embed") ? 0.5 : 1.2 / Math.sqrt(shape.at(-1));
  const deviation = shape.length === 1 ? 0.2 : matrixDeviation;
  const values = new Float32Array(shape.reduce((count, size) => count * size));
  const bits = new Uint32Array(values.buffer);
  for (let index = 0; index < values.length; index++) {
    values[index] = mean + deviation * random.nextGaussian();
    bits[index] &= BFLOAT16_BITS;
  }
  return values;
}

/**
 * Calls `use` with a random model on the addon itself, below the scheduler, so that a test chooses
 * every page and item. `edit(name, values)` may change a tensor first.
 */
export async function withModel(device, { edit, variants, ...overrides }, use) {
  const shape = { ...SHAPE, ...overrides };
  const pairs = shape.headDim / 2;
  const ropeFrequencies = Float32Array.from(
    { length: pairs },
    (_, index) => 1000 ** (-index / pairs),
  );
  const native = createNativeEngine(device.addon);
  try {
    const spec = createDecoderSpec({ ...shape, ropeFrequencies });
    const tensors = await native.open({ ...shape, ...spec, threads: 1 });
    await applyVariants(native, device.info, completeVariants(device.info, variants));
    const memory = {
      ...shape,
      optimizer: true,
      reference: false,
      maxNumBatchedTokens: 256,
      maxNumSeqs: 128,
    };
    await native.allocate(memory);
    for (const tensor of tensors) {
      const values = createRandomTensor(tensor);
      edit?.(tensor.name, values);
      const bytes = new Uint8Array(values.buffer);
      await native.write({ store: "weights", offset: tensor.offset, dtype: "float32", bytes });
    }
    const sizes = await native.measure({
      ...memory,
      passRows: 1,
      logitRows: 1,
      gradientCheckpointing: false,
    });
    const pages = Math.floor(shape.poolBytes / sizes.pageBytes);
    return await use({ native, tensors, pages, ...shape, info: device.info });
  } finally {
    await closeNativeEngine(native);
  }
}

/** Returns the values of every tensor, keyed by name. */
export async function readTensors({ native, tensors }, store) {
  const entries = tensors.map(async ({ name, offset, shape }) => {
    const count = shape.reduce((product, size) => product * size);
    return [name, new Float32Array(await native.read({ store, offset, count }))];
  });
  return Object.fromEntries(await Promise.all(entries));
}

/** Encodes records as 32-bit words: each record's integers, then its floats. */
export function encodeRecords(records) {
  const words = records.flatMap(([integers, floats]) => [
    ...integers,
    ...new Int32Array(Float32Array.from(floats).buffer),
  ]);
  return Int32Array.from(words);
}

export function range(count, first = 0) {
  return Array.from({ length: count }, (_, index) => first + index);
}
