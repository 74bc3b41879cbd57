import { setImmediate } from "node:timers/promises";
import type { Dtype } from "../addon/types.js";
import { CerlError } from "../common/errors.js";
import { formatConfig } from "../common/json.js";
import { deriveSeed, Random, type Seed } from "../common/random.js";
import { CONFIG } from "../hub/files.js";
import { createSizedTokenizer, createWordTokenizer } from "../tokenizer/random-tokenizer.js";
import { getTensorShapes, parseArchitecture } from "./architecture.js";
import { FAMILIES } from "./families/registry.js";
import { createSource } from "./source.js";
import { createLazyTensor, toBytes } from "./tensor.js";
import type { ModelSource, Tensor } from "./types.js";

const MODEL_NAME = "random model";
const DEFAULT_STDDEV = 0.02;
/** The length of the lookup table of normal samples, indexed by 16 bits of a hash. */
const TABLE_SIZE = 2 ** 16;

export interface RandomModelOptions {
  /** As in a config.json. With `words`, `vocab_size` defaults to the tokenizer's size. */
  config: Record<string, unknown>;
  seed: number;
  /** Creates a word-level tokenizer: these words from id 0, then `<unk>`, the tags and `<eos>`. */
  words?: readonly string[];
  /** The standard deviation of each matrix. The default is the config's `initializer_range`. */
  deviation?: (name: string, shape: readonly number[]) => number;
  /** The standard deviation of norm weights around 1 and of biases around 0. The default is 0. */
  vectorDeviation?: number;
  /** Defaults to the config's dtype, or float32. Both dtypes use the same samples. */
  dtype?: Dtype;
  /** Whether the tokenizer has `<think>` and `</think>`. Defaults to true. */
  tags?: boolean;
}

let standardSamples: Float32Array | undefined;

/** Returns standard normal samples in antithetic pairs, so that their mean is exactly 0. */
function createNormalTable(): Float32Array {
  const random = new Random(0, "levels");
  const samples = new Float32Array(TABLE_SIZE);
  for (let index = 0; index < TABLE_SIZE; index += 2) {
    samples[index] = random.nextGaussian();
    samples[index + 1] = -samples[index];
  }
  return samples;
}

function createScaledTable(mean: number, deviation: number, dtype: Dtype): Uint8Array {
  standardSamples ??= createNormalTable();
  const samples = standardSamples.map((sample) => mean + deviation * sample);
  return toBytes(samples, dtype);
}

/** One hash yields two elements. It dominates the run time, so it has half of `Random`'s rounds. */
function hashPair(pairIndex: number, seedLow: number, seedHigh: number): number {
  let bits = (pairIndex + seedLow) | 0;
  bits = Math.imul(bits ^ (bits >>> 16), 0x21f0aaad) ^ seedHigh;
  bits = Math.imul(bits ^ (bits >>> 15), 0x735a2d97);
  return bits ^ (bits >>> 15);
}

function samplePairs(
  samples: Uint8Array,
  dtype: Dtype,
  seed: Seed,
  firstPairIndex: number,
  pairCount: number,
): Uint8Array {
  const seedLow = (seed.low + firstPairIndex) | 0;
  const seedHigh = seed.high | 0;
  if (dtype === "bfloat16") {
    const table = new Uint16Array(samples.buffer);
    const words = new Int32Array(pairCount);
    for (let pairIndex = 0; pairIndex < pairCount; pairIndex++) {
      const bits = hashPair(pairIndex, seedLow, seedHigh);
      words[pairIndex] = table[bits & (TABLE_SIZE - 1)] | (table[bits >>> 16] << 16);
    }
    return new Uint8Array(words.buffer);
  }
  const table = new Int32Array(samples.buffer);
  const words = new Int32Array(2 * pairCount);
  for (let pairIndex = 0; pairIndex < pairCount; pairIndex++) {
    const bits = hashPair(pairIndex, seedLow, seedHigh);
    words[2 * pairIndex] = table[bits & (TABLE_SIZE - 1)];
    words[2 * pairIndex + 1] = table[bits >>> 16];
  }
  return new Uint8Array(words.buffer);
}

function createRandomTensor(
  shape: readonly number[],
  dtype: Dtype,
  seed: Seed,
  samples: Uint8Array,
): Tensor {
  const elementBytes = samples.length / TABLE_SIZE;
  return createLazyTensor(shape, dtype, async (offset, count) => {
    await setImmediate();
    const skipCount = offset % 2;
    const pairCount = Math.ceil((skipCount + count) / 2);
    const bytes = samplePairs(samples, dtype, seed, (offset - skipCount) / 2, pairCount);
    if (2 * pairCount === count) return bytes;
    return bytes.slice(skipCount * elementBytes, (skipCount + count) * elementBytes);
  });
}

/** Creates a model with random weights, which are generated on read and are not stored. */
export async function createRandomModel(options: RandomModelOptions): Promise<ModelSource> {
  const { seed, words, vectorDeviation = 0, tags = true } = options;
  const inputConfig = { model_type: "llama", ...options.config };
  const { family, vocabSize } = parseArchitecture(inputConfig, `The config of a ${MODEL_NAME}`);
  const { files, size } = words
    ? createWordTokenizer(words, tags)
    : createSizedTokenizer(vocabSize, tags);
  const config = {
    architectures: [FAMILIES[family].className],
    vocab_size: size,
    ...inputConfig,
    bos_token_id: null,
    pad_token_id: null,
    eos_token_id: size - 1,
  };
  files.set(CONFIG, formatConfig(config));

  const { dtype: configDtype, torch_dtype: legacyDtype, initializer_range: range } = options.config;
  const dtype =
    options.dtype ?? ((configDtype ?? legacyDtype) === "bfloat16" ? "bfloat16" : "float32");
  const getMatrixDeviation = options.deviation ?? (() => Number(range ?? DEFAULT_STDDEV));
  const tables = new Map<string, Uint8Array>();
  const tensors = new Map<string, Tensor>();
  const model = await createSource({ name: MODEL_NAME, files }, tensors);
  for (const [name, shape] of getTensorShapes(model.architecture)) {
    const mean = name.endsWith("norm.weight") ? 1 : 0;
    const deviation = shape.length > 1 ? getMatrixDeviation(name, shape) : vectorDeviation;
    if (!Number.isFinite(deviation) || deviation < 0) {
      throw new CerlError(`The deviation of ${name} must be >= 0, got ${deviation}.`);
    }
    const createTable = () => createScaledTable(mean, deviation, dtype);
    const samples = tables.getOrInsertComputed(`${mean} ${deviation}`, createTable);
    tensors.set(name, createRandomTensor(shape, dtype, deriveSeed(seed, name), samples));
  }
  return model;
}
