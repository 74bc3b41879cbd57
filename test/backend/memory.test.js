import test from "ava";
import { attachTrainedAdapter } from "../support/adapter.js";
import {
  createContext,
  createRandomIds,
  createRequest,
  createTinyModel,
  openEngine,
  readBuffer,
  readTensorValues,
} from "../support/engine.js";
import { assertClose } from "../support/numbers.js";
import {
  computeGradient,
  createSample,
  createSequence,
  createTrainer,
} from "../support/training.js";

const MODELS = {
  "all weights": () => createTinyModel(),
  "with an adapter": async () => attachTrainedAdapter(await createTinyModel()),
};

const context = createContext(createRandomIds(20, 1));
const createPolicyFields = (ids, index) => ({
  supervised: false,
  logprobs: ids.map(() => -3),
  advantage: index - 1.2,
});
const branches = [5, 17, 30].map((length) => createRandomIds(length, length));
const samples = branches.map((ids, index) =>
  createSample(context, ids, createPolicyFields(ids, index)),
);
const sequences = branches.map((ids, index) =>
  createSequence(context, ids, { ...createPolicyFields(ids, index), weight: 0.02 }),
);

/** After an update, so that the reference differs from the weights. */
async function openUpdatedEngine(t, model, settings) {
  const engine = await openEngine(t, model, { reference: true, offload: "none", ...settings });
  await createTrainer(engine).trainStep([createSample(context, branches[1])], 0.01);
  return engine;
}

for (const [kind, createModel] of Object.entries(MODELS)) {
  for (const [option, settings, packing] of [
    ["gradient checkpointing", { plan: { keptPassRows: 0 } }],
    ["small chunks of logits", { plan: { logitRows: 7 } }],
    ["a small micro-batch budget", {}, { maxRowCount: 40 }],
    ["a reference on the host", { offload: "reference" }, { maxRowCount: 40 }],
    ["optimizer state on the host", { offload: "all" }],
  ]) {
    test.serial(`${kind}: the loss and the gradient are unchanged by ${option}`, async (t) => {
      const model = await createModel();
      const baselineEngine = await openUpdatedEngine(t, model);
      const configuredEngine = await openEngine(t, model, { reference: true, ...settings });
      await configuredEngine.writeTensors("weights", baselineEngine.getTensors("weights"));
      const expected = await computeGradient(baselineEngine, sequences, { beta: 0.5 });
      const actual = await computeGradient(configuredEngine, sequences, { beta: 0.5, ...packing });
      t.true(expected.kl > 0.01);
      t.is(actual.batches.length > 1, packing !== undefined);
      assertClose(t, [actual.loss, actual.kl], [expected.loss, expected.kl], 1e-5);
      assertClose(t, actual.gradient, expected.gradient, 1e-5);
    });
  }

  for (const dtype of ["float32", "bfloat16"]) {
    test.serial(`${kind}, ${dtype}: offloading gives bitwise equal results`, async (t) => {
      const trainAndSample = async (offload) => {
        const engine = await openUpdatedEngine(t, await createModel(), { dtype, offload });
        const trainer = createTrainer(engine, { beta: 0.5, weight_decay: 0.1 });
        const results = [];
        for (let step = 0; step < 2; step++) {
          results.push((await trainer.trainStep(samples, 0.01)).metrics);
          results.push(await engine.sample(createRequest(context, { seed: step })));
        }
        const bufferKinds = ["weights", "expAvg", "expAvgSq", "reference"];
        for (const bufferKind of bufferKinds) results.push(await readBuffer(engine, bufferKind));
        return { results, hostBytes: engine.plan.hostBytes };
      };
      const [resident, offloaded] = [await trainAndSample("none"), await trainAndSample("all")];
      t.deepEqual(offloaded.results, resident.results);
      t.is(resident.hostBytes, 0);
      t.true(offloaded.hostBytes > 0);
    });
  }
}

test.serial("offloading optimizer state of several chunks gives equal weights", async (t) => {
  const model = await createTinyModel({
    config: { vocab_size: 2 ** 16 + 40, num_hidden_layers: 1 },
  });
  const readUpdatedWeights = async (offload) => {
    const settings = { dtype: "bfloat16", memory_gb: 1.5, plan: { poolBytes: 2 ** 24 }, offload };
    const engine = await openEngine(t, model, settings);
    await createTrainer(engine, { weight_decay: 0.1 }).trainStep(
      [createSample(createContext([1]), [2, 3])],
      0.01,
    );
    const parts = [...engine.getTensors("weights").values()].map(readTensorValues);
    return Buffer.concat((await Promise.all(parts)).map((part) => Buffer.from(part.buffer)));
  };
  const resident = await readUpdatedWeights("none");
  t.true(resident.length > 4 * 2 ** 22);
  t.true(resident.equals(await readUpdatedWeights("all")));
});

test.serial("rollouts that exceed the pool are preempted and are unchanged", async (t) => {
  const model = await MODELS["with an adapter"]();
  const sampleAll = async (plan) => {
    const engine = await openEngine(t, model, { plan });
    const requests = [0, 1, 2, 3, 4, 5].map((seed) =>
      createRequest(context, { seed, maxTokens: 40 }),
    );
    const samples = await Promise.all(
      requests.map((sampleRequest) => engine.sample(sampleRequest)),
    );
    return { samples, preemptions: engine.stats.preemptions };
  };
  const [large, small] = [await sampleAll({}), await sampleAll({ pages: 9 })];
  t.is(large.preemptions, 0);
  t.true(small.preemptions > 0);
  for (const [index, sample] of small.samples.entries()) {
    t.deepEqual(sample.ids, large.samples[index].ids);
    assertClose(t, sample.logprobs, large.samples[index].logprobs, 1e-4);
  }
});
