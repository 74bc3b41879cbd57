import test from "ava";
import { extendContext } from "../../dist/lib/engine/context.js";
import { scoreSequences } from "../../dist/lib/engine/passes.js";
import {
  createContext,
  createRandomIds,
  createRequest,
  createTinyModel,
  openEngine,
  readBuffer,
} from "../support/engine.js";
import { assertClose, computeMaxDifference } from "../support/numbers.js";
import {
  computeGradient,
  createSample,
  createSequence,
  createTrainer,
} from "../support/training.js";

const PROMPT = createContext(createRandomIds(21, 1));

function sumGradients(gradients) {
  return gradients.reduce((sum, gradient) => sum.map((value, index) => value + gradient[index]));
}

/** The model with each tensor's values set by `getValue(name, index)`, unless that is undefined. */
function overrideWeights(model, getValue) {
  const overrideTensor = (name, tensor) => ({
    ...tensor,
    async read(offset, count) {
      const values = new Float32Array((await tensor.read(offset, count)).slice().buffer);
      return new Uint8Array(
        values.map((value, index) => getValue(name, offset + index) ?? value).buffer,
      );
    },
  });
  const tensors = new Map(
    [...model.tensors].map(([name, tensor]) => [name, overrideTensor(name, tensor)]),
  );
  return { ...model, tensors };
}

/** A policy sequence whose sampling log-probabilities are the current ones minus `shift`. */
async function createPolicySequence(engine, context, ids, { shift = 0, ...overrides }) {
  const [currentLogprobs] = await scoreSequences(engine, [{ context, ids }]);
  const logprobs = currentLogprobs.map((logprob) => logprob - shift);
  return createSequence(context, ids, { logprobs, supervised: false, weight: 0.02, ...overrides });
}

test.serial("a packed tree's gradient equals the sum of its sequences' gradients", async (t) => {
  const engine = await openEngine(t);
  const sequences = [];
  for (const i of [0, 1, 2]) {
    const thought = createRandomIds(9 + 14 * i, 10 + i);
    sequences.push(await createPolicySequence(engine, PROMPT, thought, { advantage: i - 0.7 }));
    // The first two states are equal, but have different advantages.
    for (const [j, seed] of [20, 20, 21].entries()) {
      const context = extendContext(PROMPT, thought);
      sequences.push(
        await createPolicySequence(engine, context, createRandomIds(6, seed), {
          advantage: 1.5 - j,
        }),
      );
    }
  }
  const tree = await computeGradient(engine, sequences);
  t.is(tree.batches.length, 1);
  t.true(tree.batches[0].batch.tokens.length <= 21 + 9 + 23 + 37 + 3 * 2 * 5);
  const separateGradients = [];
  for (const sequence of sequences)
    separateGradients.push((await computeGradient(engine, [sequence])).gradient);
  assertClose(t, tree.gradient, sumGradients(separateGradients), 1e-5);
  t.true(computeMaxDifference(tree.gradient, sumGradients(separateGradients.slice(1))) > 1e-3);
});

test.serial("micro-batches, logit chunks and checkpointing preserve the gradient", async (t) => {
  const sequences = [1, 3, 5, 11].map((length) =>
    createSequence(createContext([length]), createRandomIds(length, length), { weight: 0.05 }),
  );
  const engine = await openEngine(t);
  const baseline = await computeGradient(engine, sequences);
  for (const [maxRowCount, count] of [
    [11, 2],
    [1, 4],
  ]) {
    const split = await computeGradient(engine, sequences, { maxRowCount });
    t.is(split.batches.length, count);
    assertClose(t, split.gradient, baseline.gradient, 1e-5);
  }
  for (const plan of [{ logitRows: 3 }, { keptPassRows: 0 }]) {
    const actual = await computeGradient(await openEngine(t, undefined, { plan }), sequences);
    assertClose(t, [actual.loss, ...actual.gradient], [baseline.loss, ...baseline.gradient], 1e-5);
  }
});

test.serial("the gradient is 0 if clipped, and otherwise scales with the ratio", async (t) => {
  const engine = await openEngine(t);
  const ids = createRandomIds(4, 2);
  const supervised = await computeGradient(engine, [createSequence(PROMPT, ids, { weight: 0.02 })]);
  // [ratio, advantage, loss per token, gradient as a multiple of the supervised gradient]
  const cases = [
    [1.5, 2, -2.4, 0],
    [1.5, -2, 3, -3],
    [0.5, 2, -1, 1],
    [0.5, -2, 1.6, 0],
  ];
  for (const [ratio, advantage, loss, factor] of cases) {
    const sequence = await createPolicySequence(engine, PROMPT, ids, {
      shift: Math.log(ratio),
      advantage,
    });
    const result = await computeGradient(engine, [sequence]);
    assertClose(t, [result.loss], [loss * 0.02 * ids.length], 1e-5);
    const expected = supervised.gradient.map((value) => factor * value);
    assertClose(t, result.gradient, expected, 1e-5);
    t.is(result.clipShare, factor === 0 ? 1 : 0);
  }
});

test.serial("KL is 0 at the start, and then the k3 estimate to the starting weights", async (t) => {
  const engine = await openEngine(t, undefined, { reference: true });
  const ids = [3];
  const run = async () => {
    const sequence = await createPolicySequence(engine, PROMPT, ids, { advantage: 0, weight: 1 });
    return computeGradient(engine, [sequence], { beta: 0.5 });
  };
  const start = await run();
  t.is(start.kl, 0);
  await createTrainer(engine).trainStep([createSample(PROMPT, ids)], 0.002);
  const updated = await run();
  const gap = start.logprobs[0][0] - updated.logprobs[0][0];
  t.true(gap < -0.1);
  const kl = Math.exp(gap) - gap - 1;
  assertClose(t, [updated.kl, updated.loss], [kl, 0.5 * kl], 1e-5);
  const equivalent = await computeGradient(engine, [
    createSequence(PROMPT, ids, { weight: 0.5 * Math.expm1(gap) }),
  ]);
  assertClose(t, updated.gradient, equivalent.gradient, 1e-5);
});

test.serial("logits [1, 0] at temperature 0.5 give -0.1269 in every pass", async (t) => {
  const model = await createTinyModel({ config: { rms_norm_eps: 1e-12 } });
  const hiddenSize = model.architecture.hiddenSize;
  const constantModel = overrideWeights(model, (name, index) => {
    if (name.includes("embed") || name.endsWith("norm.weight")) return 1;
    return name.includes("lm_head")
      ? ([1, 0][Math.floor(index / hiddenSize)] ?? -50) / hiddenSize
      : 0;
  });
  const engine = await openEngine(t, constantModel, { reference: true });
  const sample = await engine.sample(
    createRequest(PROMPT, { temperature: 0.5, topK: 1, maxTokens: 1 }),
  );
  const policy = { logprobs: sample.logprobs, supervised: false, temperature: 0.5 };
  const result = await computeGradient(engine, [createSequence(PROMPT, sample.ids, policy)], {
    beta: 1,
  });
  assertClose(t, [sample.logprobs[0], result.logprobs[0][0]], [-0.1269, -0.1269], 1e-4);
  assertClose(t, [result.kl, result.entropy], [0, 0.3653], 1e-4);
});

test.serial("on unchanged weights the ratio is 1, regardless of top-p", async (t) => {
  const engine = await openEngine(t);
  const { ids, logprobs } = await engine.sample(
    createRequest(PROMPT, { temperature: 0.7, topP: 0.5 }),
  );
  const sampled = createSample(PROMPT, ids, { logprobs, supervised: false });
  const { metrics } = await createTrainer(engine, { temperature: 0.7 }).trainStep([sampled], 0);
  assertClose(t, [metrics.logprob_gap_max, metrics.loss], [0, -1], 1e-4);
});

test.serial("an extreme log-ratio is ignored if masked, and otherwise finite", async (t) => {
  const engine = await openEngine(t);
  const normal = await createPolicySequence(engine, PROMPT, [1, 2], { advantage: -1 });
  const extreme = { ...normal, logprobs: [-200, -200] };
  const { gradient } = await computeGradient(engine, [normal]);
  t.deepEqual(
    (await computeGradient(engine, [normal, { ...extreme, weight: 0 }])).gradient,
    gradient,
  );
  t.true((await computeGradient(engine, [extreme])).gradient.every(Number.isFinite));
});

test.serial("a NaN gradient skips the update, and three consecutive skips throw", async (t) => {
  const engine = await openEngine(t);
  const trainer = createTrainer(engine);
  await trainer.trainStep([createSample(PROMPT, [1, 2])], 0.01);
  const readSnapshot = () =>
    Promise.all(
      ["weights", "expAvg", "expAvgSq", "gradient"].map((kind) => readBuffer(engine, kind)),
    );
  const before = await readSnapshot();
  const nanSamples = [createSample(PROMPT, [1], { supervised: false, advantage: Number.NaN })];
  t.is((await trainer.trainStep(nanSamples, 0.01)).metrics.skipped_updates, 1);
  await trainer.trainStep(nanSamples, 0.01);
  await t.throwsAsync(trainer.trainStep(nanSamples, 0.01), {
    message: /not finite in 3 consecutive/,
  });
  t.deepEqual(await readSnapshot(), before);
});

test.serial("clipping and AdamW match their definitions; only matrices decay", async (t) => {
  const engine = await openEngine(t);
  const options = {
    adam_beta1: 0.8,
    adam_beta2: 0.9,
    weight_decay: 0.5,
    max_grad_norm: 0.25,
    adam_epsilon: 1e-4,
  };
  const trainer = createTrainer(engine, options);
  const decays = [...engine.getTensors("weights").values()].flatMap(({ shape }) =>
    Array(shape[0] * (shape[1] ?? 1)).fill(shape.length === 2 ? 0.5 : 0),
  );
  const expected = await readBuffer(engine, "weights");
  const expAvg = expected.map(() => 0);
  const expAvgSq = expected.map(() => 0);
  for (const step of [1, 2]) {
    const ids = createRandomIds(4, step);
    const { gradient } = await computeGradient(engine, [
      createSequence(PROMPT, ids, { weight: 1 / 4 }),
    ]);
    const norm = Math.hypot(...gradient);
    const { metrics } = await trainer.trainStep([createSample(PROMPT, ids)], 0.01);
    assertClose(t, [metrics.grad_norm], [norm], 1e-4);
    t.true(norm > 0.25);
    for (const [index, raw] of gradient.entries()) {
      const value = (raw * 0.25) / norm;
      expAvg[index] = 0.8 * expAvg[index] + 0.2 * value;
      expAvgSq[index] = 0.9 * expAvgSq[index] + 0.1 * value ** 2;
      const direction =
        expAvg[index] / (1 - 0.8 ** step) / (Math.sqrt(expAvgSq[index] / (1 - 0.9 ** step)) + 1e-4);
      expected[index] -= 0.01 * (direction + decays[index] * expected[index]);
    }
    assertClose(t, await readBuffer(engine, "weights"), expected, 1e-6);
  }
});

test.serial("bfloat16: 1,000 updates of 1e-6 reduce a weight from 1 to 0.999", async (t) => {
  const config = {
    num_hidden_layers: 1,
    hidden_size: 16,
    intermediate_size: 16,
    num_attention_heads: 1,
    num_key_value_heads: 1,
  };
  const ones = overrideWeights(await createTinyModel({ config }), () => 1);
  const engine = await openEngine(t, ones, { dtype: "bfloat16" });
  // With these betas the moments stay at 1, as under a constant gradient of 1.
  await engine.writeTensors("expAvg", ones.tensors);
  await engine.writeTensors("expAvgSq", ones.tensors);
  const step = {
    gradientScale: 1,
    beta1: 1,
    beta2: 1,
    stepSize: 1e-6,
    rootCorrection2: 1,
    epsilon: 1e-8,
    decay: 0,
  };
  for (let count = 0; count < 1000; count++) await engine.stepOptimizer(step);
  const weights = await readBuffer(engine, "weights");
  assertClose(t, weights, Array(weights.length).fill(0.999), 2e-5);
});
