import test from "ava";
import { loadDevice } from "../../dist/lib/addon/load.js";
import { Random } from "../../dist/lib/common/random.js";
import { packSequences } from "../../dist/lib/engine/pack.js";
import { runPass } from "../../dist/lib/engine/passes.js";
import {
  createContext,
  createRandomIds,
  createRequest,
  createTinyModel,
  openEngine,
  readTensorValues,
} from "../support/engine.js";
import { assertClose, computeCosine } from "../support/numbers.js";
import { computeGradient, createSequence } from "../support/training.js";
import { computeReferenceLogprobs, dot } from "./reference-model.js";

const ALL_ISAS = ["baseline", "avx2", "avx512", "avx512-bf16"];
const SUPPORTED_ISAS = ALL_ISAS.slice(0, ALL_ISAS.indexOf(loadDevice("cpu").info.details) + 1);
const LOSS_SPEC = { epsilonLow: 0.2, epsilonHigh: 0.2, beta: 0 };

const ODD_SIZES = { hidden_size: 19, num_attention_heads: 6, num_key_value_heads: 2 };
const SHAPES = {
  // Several K slices, and a weight gradient of several row blocks.
  "large K": { ...ODD_SIZES, intermediate_size: 1061, head_dim: 6 },
  "large headDim": { ...ODD_SIZES, intermediate_size: 7, head_dim: 86 },
};

const createModel = (shape) => createTinyModel({ config: { num_hidden_layers: 1, ...shape } });

async function openWithIsa(t, isa, model, settings) {
  process.env.CERL_CPU_INSTRUCTIONS = isa;
  try {
    return await openEngine(t, model, { ...settings, device: loadDevice("cpu") });
  } finally {
    delete process.env.CERL_CPU_INSTRUCTIONS;
  }
}

async function readAllValues(tensors) {
  const entries = [...tensors].map(async ([name, tensor]) => [
    name,
    await readTensorValues(tensor),
  ]);
  return new Map(await Promise.all(entries));
}

function computeScores(model, weights, prompt, ids) {
  const inputIds = [...prompt, ...ids.slice(0, -1)];
  const rows = computeReferenceLogprobs(model.architecture, weights, inputIds);
  return ids.map((id, index) => rows[prompt.length - 1 + index][id]);
}

/** Returns a random direction per tensor, and the loss's finite-difference derivative along it. */
function computeSlopes(model, weights, prompt, ids) {
  const step = 1e-6;
  return [...weights].map(([name, values]) => {
    const random = new Random(0, name);
    const direction = Float64Array.from(values, () => random.nextGaussian());
    const computeLoss = (distance) => {
      const perturbed = direction.map((value, index) => values[index] + distance * value);
      const scores = computeScores(model, new Map(weights).set(name, perturbed), prompt, ids);
      return -scores.reduce((sum, score) => sum + score);
    };
    return { name, direction, slope: (computeLoss(step) - computeLoss(-step)) / (2 * step) };
  });
}

for (const [label, shape] of Object.entries(SHAPES)) {
  test.serial(`${label}: every instruction set matches the float64 reference`, async (t) => {
    const model = await createModel(shape);
    const weights = await readAllValues(model.tensors);
    const prompt = createRandomIds(21, 1);
    const ids = createRandomIds(16, 2);
    const expected = computeScores(model, weights, prompt, ids);
    const slopes = computeSlopes(model, weights, prompt, ids);

    for (const isa of SUPPORTED_ISAS) {
      for (const [dtype, tolerance] of Object.entries({ float32: 1e-4, bfloat16: 0.1 })) {
        const engine = await openWithIsa(t, isa, model, { dtype });
        t.is(engine.device.info.details, isa);
        const sample = await engine.sample(createRequest(createContext(prompt)));
        const recomputed = computeScores(model, weights, prompt, sample.ids);
        assertClose(t, sample.logprobs, recomputed, tolerance, `${isa} ${dtype} samples`);

        const sequences = [createSequence(createContext(prompt), ids)];
        const batches = packSequences(sequences, engine.plan);
        const result = await runPass(engine, sequences, batches, "gradient", LOSS_SPEC);
        assertClose(t, result.logprobs[0], expected, tolerance, `${isa} ${dtype} scores`);
        const gradients = await readAllValues(engine.getTensors("gradient"));
        for (const { name, direction, slope } of slopes) {
          const gradient = gradients.get(name);
          const norm = Math.sqrt(dot(gradient, gradient));
          const projection = dot(gradient, direction);
          assertClose(t, [projection / norm], [slope / norm], tolerance, `${isa} ${dtype} ${name}`);
        }
      }
    }
  });
}

test.serial("a long tree's gradient is the same in one batch and in several", async (t) => {
  const model = await createModel(SHAPES["large headDim"]);
  const prefix = createContext(createRandomIds(300, 1));
  const sequences = Array.from({ length: 8 }, (_, seed) =>
    createSequence(prefix, createRandomIds(101, seed + 2)),
  );
  for (const isa of SUPPORTED_ISAS.slice(-3)) {
    for (const dtype of ["float32", "bfloat16"]) {
      const engine = await openWithIsa(t, isa, model, { dtype });
      const oneBatch = await computeGradient(engine, sequences);
      const manyBatches = await computeGradient(engine, sequences, { maxRowCount: 500 });
      t.is(oneBatch.batches.length, 1);
      t.true(computeCosine(oneBatch.gradient, manyBatches.gradient) > 0.9999, `${isa} ${dtype}`);
    }
  }
});

test.serial("samples and gradients are bitwise equal for 1 and 5 threads", async (t) => {
  const model = await createModel({ hidden_size: 160, intermediate_size: 600, head_dim: 64 });
  const prompt = createContext(createRandomIds(300, 1));
  const runWithThreads = async (threads, dtype) => {
    const engine = await openWithIsa(t, SUPPORTED_ISAS.at(-1), model, { threads, dtype });
    const samples = await Promise.all(
      Array.from({ length: 24 }, (_, seed) => engine.sample(createRequest(prompt, { seed }))),
    );
    const sequences = samples.map(({ ids }) => createSequence(prompt, ids));
    return {
      samples,
      gradient: (await computeGradient(engine, sequences)).gradient,
    };
  };
  for (const dtype of ["float32", "bfloat16"]) {
    const serial = await runWithThreads(1, dtype);
    const parallel = await runWithThreads(5, dtype);
    t.deepEqual(parallel.samples, serial.samples);
    assertClose(t, parallel.gradient, serial.gradient, 0);
  }
});

function mixBits(bits) {
  const round1 = Math.imul(bits ^ (bits >>> 16), 0x7feb352d);
  const round2 = Math.imul(round1 ^ (round1 >>> 15), 0x846ca68b);
  return (round2 ^ (round2 >>> 16)) >>> 0;
}

/** Samples the first token of a segment, as specified in native/model/sampling.h. */
function sampleReferenceToken(logprobs, { seed, sampling: { temperature, topK, topP } }) {
  const inner = mixBits(seed.low ^ mixBits(1));
  const outer = mixBits(seed.high + inner);
  const tokens = logprobs.map((logprob, id) => {
    const uniform = (mixBits(mixBits(id ^ inner) + outer) + 0.5) / 2 ** 32;
    const scaled = logprob / temperature;
    return { id, weight: Math.exp(scaled), score: scaled - Math.log(-Math.log1p(-uniform)) };
  });
  const topKTokens = tokens.sort((a, b) => b.weight - a.weight).slice(0, topK || undefined);
  let remainingMass = topP * topKTokens.reduce((sum, { weight }) => sum + weight, 0);
  const candidates = topKTokens.filter(({ weight }) => {
    remainingMass -= weight;
    return remainingMass + weight > 0;
  });
  return candidates.reduce((best, token) => (token.score > best.score ? token : best)).id;
}

test.serial("the pruned Gumbel-max sampler returns the reference token", async (t) => {
  const words = Array.from({ length: 1001 }, (_, index) => `w${index}`);
  const model = await createTinyModel({ words, config: { num_hidden_layers: 1 } });
  const prompt = createRandomIds(5, 1);
  const weights = await readAllValues(model.tensors);
  const logprobs = computeReferenceLogprobs(model.architecture, weights, prompt).at(-1);
  const settings = [{}, { temperature: 0.3 }, { topK: 40 }, { topP: 0.2 }, { topK: 9, topP: 0.6 }];
  const requests = Array.from({ length: 200 }, (_, seed) =>
    createRequest(createContext(prompt), {
      ...settings[seed % settings.length],
      seed,
      maxTokens: 1,
    }),
  );
  const expected = requests.map((input) => [sampleReferenceToken(logprobs, input)]);
  for (const isa of SUPPORTED_ISAS) {
    const engine = await openWithIsa(t, isa, model);
    const samples = await Promise.all(requests.map((input) => engine.sample(input)));
    const actual = samples.map(({ ids }) => ids);
    t.deepEqual(actual, expected, isa);
  }
});

test.serial("an unknown instruction set throws an error that names it", async (t) => {
  await t.throwsAsync(openWithIsa(t, "mmx"), { message: /one of baseline.*, got "mmx"/ });
});
