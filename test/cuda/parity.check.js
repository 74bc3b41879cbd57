// Compares the CUDA back end, on a GPU or in the simulator, with the CPU back end in float32.
import test from "ava";
import { loadDevice } from "../../dist/lib/addon/load.js";
import { WORDS } from "../../dist/lib/addon/types.js";
import { loadCudaDevice } from "../support/engine.js";
import { assertClose } from "../support/numbers.js";
import { TOLERANCES, withModel } from "./native-model.js";
import { decodeSmallBatches, runForcedRollout, SMALL_BATCH_VARIANTS } from "./rollouts.js";
import { runUpdate } from "./updates.js";

const cuda = loadCudaDevice(process.env.CERL_TEST_ADDON);
const cpu = loadDevice("cpu");

async function runOnCudaAndCpu(shape, workload) {
  return Promise.all([
    withModel(cuda, shape, workload),
    withModel(cpu, { ...shape, dtype: "float32" }, workload),
  ]);
}

const computeNorm = (values) => Math.sqrt(values.reduce((sum, value) => sum + value * value, 0));
const getLogprobs = (results) => results.filter((_, word) => word % WORDS.targetResult === 0);

const compareRollouts = test.macro(async (t, shape, workload = runForcedRollout) => {
  const [actual, expected] = await runOnCudaAndCpu(shape, workload);
  assertClose(t, actual.logprobs, expected.logprobs, TOLERANCES[shape.dtype].logprob);
});

const compareUpdates = test.macro(async (t, shape, settings) => {
  const [actual, expected] = await runOnCudaAndCpu(shape, (model) => runUpdate(model, settings));
  const tolerance = TOLERANCES[shape.dtype];
  assertClose(t, getLogprobs(actual.results), getLogprobs(expected.results), tolerance.logprob);
  const assertRelativeError = (values, reference, label) => {
    const difference = values.map((value, index) => value - reference[index]);
    const error = computeNorm(difference) / computeNorm(reference);
    t.true(error <= tolerance.gradient, `${label}: relative L2 error ${error}`);
  };
  assertRelativeError(actual.results, expected.results, "target results");
  assertRelativeError([actual.norm], [expected.norm], "gradient norm");
  for (const [name, gradient] of Object.entries(expected.gradients)) {
    assertRelativeError(actual.gradients[name], gradient, `${name} gradient`);
    assertRelativeError(actual.weights[name], expected.weights[name], name);
  }
});

const HEADS = [
  ...[16, 64, 128].flatMap((size) => [1, 2, 3, 4, 7].map((group) => ["bfloat16", size, group])),
  ["bfloat16", 32, 16],
  ["float32", 16, 7],
  ["float32", 32, 3],
  ["float32", 64, 1],
  ["float32", 128, 2],
];

for (const [dtype, headDim, group] of HEADS) {
  const numKeyValueHeads = group * headDim > 256 ? 1 : 2;
  const numAttentionHeads = numKeyValueHeads * group;
  const shape = { dtype, headDim, numKeyValueHeads, numAttentionHeads, headNorms: group !== 3 };
  const title = `${dtype}, headDim ${headDim}, group size ${group}`;
  test.serial(`${title}: prefill and decode match`, compareRollouts, shape);
  test.serial(`${title}: the update matches`, compareUpdates, shape);
}

const ONE_GROUP = { numKeyValueHeads: 1, numAttentionHeads: 3 };

/** No kernel reads both variants, so their values are tested in pairs. */
for (const step of [16, 64]) {
  const variants = { forward_keys: step, backward_rows: step };
  const compareBoth = test.macro(async (t, shape) => {
    await compareRollouts.exec(t, shape);
    await compareUpdates.exec(t, shape);
  });
  for (const headDim of [16, 32, 64, 128]) {
    const shape = { dtype: "bfloat16", headDim, ...ONE_GROUP, variants };
    test.serial(`step size ${step} matches, with headDim ${headDim}`, compareBoth, shape);
  }
}

const SMALL_BATCH = { forest: [[5, [4], [3]]] };
const NO_BIASES = { attentionBias: false, outputBias: false, feedForwardBias: false };

for (const [title, shape] of [
  ["biases", {}],
  ["fused projections", NO_BIASES],
  ["over 4,096 rows and 2,048 columns", { ...NO_BIASES, layers: 1, intermediateSize: 2064 }],
]) {
  const settings = { ...shape, dtype: "bfloat16", variants: SMALL_BATCH_VARIANTS };
  test.serial(`small batches match, with ${title}`, compareRollouts, settings, decodeSmallBatches);
  test.serial(`a small update matches, with ${title}`, compareUpdates, settings, SMALL_BATCH);
}

test.serial(
  "clipped targets, tied embeddings and gradient checkpointing match",
  compareUpdates,
  { dtype: "float32", tiedEmbeddings: true },
  { epsilon: 0.2, gradientCheckpointing: true },
);

test.serial(
  "the update matches with more than 32 consecutive masked spans",
  compareUpdates,
  { dtype: "bfloat16", layers: 1, numAttentionHeads: 1, numKeyValueHeads: 1 },
  { forest: [[9, ...Array(36).fill([61]), [80, [70], [5]]]] },
);

test.serial(
  "subtrees that end one row into a span, or one row short of a tile, match",
  compareUpdates,
  { dtype: "bfloat16" },
  { forest: [[65], [142], [3]], trainedRows: [63, 64, 65, 206, 207] },
);

for (const dtype of ["float32", "bfloat16"]) {
  for (const wideShape of [
    { hiddenSize: 2056 },
    { intermediateSize: 2056 },
    { numAttentionHeads: 28, numKeyValueHeads: 4, headDim: 128 },
    { vocabSize: 9010, tokenizerSize: 9001 },
  ]) {
    const title = `${dtype}: rows wider than a block match, with ${JSON.stringify(wideShape)}`;
    test.serial(title, compareUpdates, { dtype, layers: 1, ...wideShape }, SMALL_BATCH);
  }
}
