import { resolve } from "node:path";
import { loadDevice } from "../../dist/lib/addon/load.js";
import { deriveSeed, Random } from "../../dist/lib/common/random.js";
import { EMPTY_CONTEXT, extendContext } from "../../dist/lib/engine/context.js";
import { Engine } from "../../dist/lib/engine/engine.js";
import { createRandomModel } from "../../dist/lib/models/random.js";
import { countElements } from "../../dist/lib/models/tensor.js";

export function loadCudaDevice(path) {
  return loadDevice("cuda", resolve(path));
}

/** Loads the addon at CERL_TEST_ADDON, or the CPU addon if that is unset. */
export function loadTestDevice() {
  return process.env.CERL_TEST_ADDON
    ? loadCudaDevice(process.env.CERL_TEST_ADDON)
    : loadDevice("cpu");
}

export const WORDS = Array.from({ length: 28 }, (_, index) => `w${index}`);

/** A random two-layer model, with weights large enough that every context token affects the logits. */
export function createTinyModel({ config, ...options } = {}) {
  return createRandomModel({
    seed: 1,
    words: WORDS,
    deviation: (name, [, fanIn]) => (name.includes("embed") ? 0.5 : 1.2 / Math.sqrt(fanIn)),
    vectorDeviation: 0.2,
    ...options,
    config: {
      model_type: "qwen3",
      num_hidden_layers: 2,
      hidden_size: 32,
      intermediate_size: 48,
      num_attention_heads: 4,
      num_key_value_heads: 2,
      head_dim: 16,
      max_position_embeddings: 4096,
      tie_word_embeddings: false,
      ...config,
    },
  });
}

const SMALL_PLAN = { maxNumBatchedTokens: 128, maxNumSeqs: 32 };

/** Defaults to float32 with an optimizer. Closed at test teardown. */
export async function openEngine(
  t,
  model,
  { dtype = "float32", threads = 1, kernel_variants = "default", ...settings } = {},
) {
  const engine = await Engine.open(
    model ?? (await createTinyModel()),
    { device: "cpu", dtype, threads, memory_gb: settings.memory_gb ?? 0.06, kernel_variants },
    {
      device: loadTestDevice(),
      optimizer: true,
      ...settings,
      plan: { ...SMALL_PLAN, ...settings.plan },
    },
  );
  t.teardown(() => engine.close());
  return engine;
}

export function createContext(...segments) {
  return segments.reduce(extendContext, EMPTY_CONTEXT);
}

/** Token ids in [0, `bound`). The default excludes tags and the stop token. */
export function createRandomIds(count, seed, bound = WORDS.length) {
  const random = new Random(seed, "ids");
  return Array.from({ length: count }, () => random.nextInt(bound));
}

export function createRequest(
  context,
  { seed = 0, temperature = 1, topK = 0, topP = 1, ...overrides } = {},
) {
  return {
    context,
    forced: [],
    maxTokens: 8,
    stopTokenIds: [],
    priority: 0,
    sampling: { temperature, topK, topP },
    seed: deriveSeed(seed),
    ...overrides,
  };
}

export async function readTensorValues(tensor) {
  const bytes = await tensor.read(0, countElements(tensor.shape));
  return new Float32Array(bytes.slice().buffer);
}

/** All tensors of a parameter buffer, concatenated. */
export async function readBuffer(engine, bufferKind) {
  const parts = await Promise.all(
    [...engine.getTensors(bufferKind).values()].map(readTensorValues),
  );
  return Float32Array.from(parts.flatMap((part) => [...part]));
}
