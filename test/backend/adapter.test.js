import test from "ava";
import { scoreSequences } from "../../dist/lib/engine/passes.js";
import { attachAdapter, mergeAdapter } from "../../dist/lib/models/adapter.js";
import { openModel } from "../../dist/lib/models/open.js";
import { countBytes, createTensor } from "../../dist/lib/models/tensor.js";
import { attachNewAdapter, getAdapterFixturePath } from "../support/adapter.js";
import {
  createContext,
  createRandomIds,
  createRequest,
  createTinyModel,
  openEngine,
  readBuffer,
} from "../support/engine.js";
import { computeGradients, openFixture } from "../support/fixtures.js";
import { assertClose, computeCosine, computeMaxDifference } from "../support/numbers.js";
import {
  computeGradient,
  createSample,
  createSequence,
  createTrainer,
} from "../support/training.js";

function openFamilyFixture(family) {
  return openFixture(getAdapterFixturePath(family));
}

for (const family of ["llama", "qwen2", "qwen3"]) {
  test.serial(`${family}: logits match PEFT's, with the adapter merged or not`, async (t) => {
    const { model, ids, logprobs } = await openFamilyFixture(family);
    const inputs = logprobs.flatMap((row, index) =>
      row.map((_, token) => ({ context: createContext(ids.slice(0, index + 1)), ids: [token] })),
    );
    const scoreModel = async (source) =>
      (await scoreSequences(await openEngine(t, source), inputs)).flat();
    assertClose(t, await scoreModel(model), logprobs.flat(), 1e-4);
    assertClose(t, await scoreModel(mergeAdapter(model)), logprobs.flat(), 1e-4);
    const base = await openModel(model.adapter.base.name);
    t.true(computeMaxDifference(await scoreModel(base), logprobs.flat()) > 0.1);
  });

  test.serial(`${family}: only PEFT's tensors have gradients, and they match`, async (t) => {
    const reference = await openFamilyFixture(family);
    const { pairs } = await computeGradients(await openEngine(t, reference.model), reference);
    const names = [...reference.expected.keys()].filter((name) => name.startsWith("gradient."));
    t.is(pairs.length, names.length);
    for (const { name, actual, expected } of pairs) assertClose(t, actual, expected, 1e-4, name);
  });

  test.serial(`${family}: an adapter's bfloat16 gradients align with PEFT's`, async (t) => {
    const reference = await openFamilyFixture(family);
    const engine = await openEngine(t, reference.model, { dtype: "bfloat16" });
    for (const { name, actual, expected } of (await computeGradients(engine, reference)).pairs) {
      t.true(
        computeCosine(actual, expected) > 0.99,
        `${name}: cosine ${computeCosine(actual, expected)}`,
      );
    }
  });
}

const context = createContext(createRandomIds(20, 1));
const ids = createRandomIds(30, 2);
const scoreIds = async (engine) => (await scoreSequences(engine, [{ context, ids }]))[0];

test.serial("a new adapter leaves the model's output bitwise equal", async (t) => {
  const model = await createTinyModel();
  const settings = { dtype: "bfloat16" };
  t.deepEqual(
    await scoreIds(await openEngine(t, await attachNewAdapter(model), settings)),
    await scoreIds(await openEngine(t, model, settings)),
  );
});

test.serial("sampling reflects each update, and the base is unchanged", async (t) => {
  const engine = await openEngine(t, await attachNewAdapter(await createTinyModel()));
  const base = await readBuffer(engine, "base");
  const trainer = createTrainer(engine, { weight_decay: 0.1 });
  const losses = [];
  for (let step = 0; step < 4; step++) {
    losses.push((await trainer.trainStep([createSample(context, ids)], 0.02)).metrics.loss);
    const sample = await engine.sample(createRequest(context, { seed: step }));
    const [scored] = await scoreSequences(engine, [{ context, ids: sample.ids }]);
    assertClose(t, sample.logprobs, scored, 1e-4);
  }
  t.true(losses.at(-1) < losses[0] - 0.5, `losses ${losses}`);
  t.deepEqual(await readBuffer(engine, "base"), base);
});

test.serial("a trained adapter's initial weights are the KL reference", async (t) => {
  const { model } = await openFamilyFixture("llama");
  const engine = await openEngine(t, model, { reference: true });
  const initialLogprobs = await scoreIds(engine);
  const sequences = [
    createSequence(context, ids, { supervised: false, logprobs: initialLogprobs }),
  ];
  t.is((await computeGradient(engine, sequences, { beta: 0.1 })).kl, 0);

  await createTrainer(engine).trainStep([createSample(context, ids)], 0.02);
  const updatedLogprobs = await scoreIds(engine);
  const gaps = initialLogprobs.map((logprob, index) => logprob - updatedLogprobs[index]);
  const expected = gaps.reduce((sum, gap) => sum + Math.expm1(gap) - gap, 0) / gaps.length;
  t.true(expected > 0.01);
  assertClose(t, [(await computeGradient(engine, sequences, { beta: 0.1 })).kl], [expected], 1e-5);
  t.deepEqual(await scoreIds(engine), updatedLogprobs);
});

test.serial("an adapter's reference and optimizer do not copy the base weights", async (t) => {
  const model = await createTinyModel({ config: { hidden_size: 512, intermediate_size: 1024 } });
  const measureFixedBytes = async (source, settings) =>
    (await openEngine(t, source, { memory_gb: 0.2, ...settings })).plan.fixedBytes;
  const weightBytes = [...model.tensors.values()].reduce(
    (sum, tensor) => sum + countBytes(tensor),
    0,
  );
  const addedBytes =
    (await measureFixedBytes(await attachNewAdapter(model), { reference: true })) -
    (await measureFixedBytes(model, { optimizer: false }));
  t.true(addedBytes < weightBytes / 4, `added ${addedBytes} bytes to ${weightBytes} of weights`);
});

// The update is W / 1024. In bfloat16, W + W / 1024 rounds to W, and W x + W x / 1024 to W x.
test.serial("an update below bfloat16's resolution is not rounded away", async (t) => {
  const base = await createTinyModel({ config: { num_hidden_layers: 1, dtype: "bfloat16" } });
  const hiddenSize = base.architecture.hiddenSize;
  const options = {
    lora_r: hiddenSize,
    lora_alpha: hiddenSize / 1024,
    lora_target_modules: "up_proj",
  };
  const { adapter } = await attachNewAdapter(base, options);
  const [down, up] = adapter.tensors.keys();
  const identity = new Float32Array(hiddenSize * hiddenSize).map(
    (_, index) => index % (hiddenSize + 1) === 0,
  );
  const tensors = new Map([
    [down, createTensor(identity, [hiddenSize, hiddenSize])],
    [up, base.tensors.get("model.layers.0.mlp.up_proj.weight")],
  ]);
  const model = attachAdapter(base, { ...adapter, tensors });

  const inputs = Array.from({ length: 64 }, (_, seed) => ({
    context: createContext(createRandomIds(1, seed)),
    ids: createRandomIds(64, seed + 100),
  }));
  const computeChange = async (source, dtype) => {
    const scoreModel = async (candidate) =>
      (await scoreSequences(await openEngine(t, candidate, { dtype }), inputs)).flat();
    const before = await scoreModel(base);
    return (await scoreModel(source)).map((logprob, index) => logprob - before[index]);
  };
  const exact = await computeChange(model, "float32");
  const projectOnExact = (change) =>
    change.reduce((sum, value, index) => sum + value * exact[index], 0);
  const computeRetainedFraction = async (source) =>
    projectOnExact(await computeChange(source, "bfloat16")) / projectOnExact(exact);
  t.is(await computeRetainedFraction(mergeAdapter(model)), 0);
  const retainedFraction = await computeRetainedFraction(model);
  t.true(Math.abs(retainedFraction - 1) < 0.3, `${retainedFraction} of the change is retained`);
});
