import test from "ava";
import { loadDevice } from "../../dist/lib/addon/load.js";
import { loadCudaDevice } from "../support/engine.js";
import { assertClose } from "../support/numbers.js";
import { range, withModel } from "./native-model.js";
import { sampleTokens } from "./rollouts.js";

const cuda = loadCudaDevice(process.env.CERL_TEST_ADDON);
const cpu = loadDevice("cpu");

const HIDDEN_SIZE = 16;
/** More tokens than a block reads per iteration, and not a multiple of the pack size. */
const SHAPE = { layers: 1, hiddenSize: HIDDEN_SIZE, vocabSize: 9010, tokenizerSize: 9001 };

const SETTINGS = [0, 0.05, 0.7, 3].flatMap((temperature) =>
  [0, 1, 7, 2000, 9000, 20000].flatMap((topK) =>
    [1, 0.9, 0.3, 1e-6].map((topP) => ({ temperature, topK, topP })),
  ),
);

function createShape(edit) {
  return { ...SHAPE, edit: (name, values) => name === "lm_head.weight" && edit(values) };
}

async function assertSameSamples(t, shape, settings) {
  const workload = (model) => sampleTokens(model, settings);
  const [actual, expected] = await Promise.all([
    withModel(cuda, shape, workload),
    withModel(cpu, shape, workload),
  ]);
  t.deepEqual(actual.tokens, expected.tokens);
  assertClose(t, actual.logprobs, expected.logprobs, 1e-3);
  return actual;
}

test.serial("every temperature, top-k and top-p combination matches the CPU", async (t) => {
  const { tokens } = await assertSameSamples(t, SHAPE, SETTINGS);
  t.true(new Set(tokens).size > 20);
});

test.serial("filters include tied tokens, and greedy selects the lowest id", async (t) => {
  const uniformLogits = createShape((values) => values.fill(0));
  const { tokens } = await assertSameSamples(t, uniformLogits, [
    { temperature: 0 },
    ...range(4).map(() => ({ temperature: 1, topK: 1 })),
    ...range(4).map(() => ({ temperature: 1, topP: 1e-6 })),
  ]);
  t.is(tokens[0], 0);
  t.is(new Set(tokens).size, tokens.length);
});

for (const [name, corrupt] of [
  ["one NaN logit", (values) => values.fill(Number.NaN, 5 * HIDDEN_SIZE, 6 * HIDDEN_SIZE)],
  ["one infinite logit", (values) => values.fill(Infinity, 0, 1).fill(-Infinity, 16, 17)],
  ["all logits NaN", (values) => values.fill(Number.NaN)],
]) {
  test.serial(`${name}: returns a valid token and a NaN log-probability`, async (t) => {
    const settings = [{}, { temperature: 1 }, { temperature: 1, topK: 5, topP: 0.5 }];
    const { tokens, logprobs } = await withModel(cuda, createShape(corrupt), (model) =>
      sampleTokens(model, settings),
    );
    t.true(tokens.every((token) => token >= 0 && token < SHAPE.tokenizerSize));
    t.deepEqual([...logprobs], [Number.NaN, Number.NaN, Number.NaN]);
  });
}
