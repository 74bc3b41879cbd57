// Runs every kernel of the addon at CERL_TEST_ADDON in one small process, and prints a digest of
// each workload's results. Command-line arguments select a subset of the workloads.
import { createHash } from "node:crypto";
import { createRequire } from "node:module";
import { resolve } from "node:path";
import { serialize } from "node:v8";
import { range, withModel } from "./native-model.js";
import {
  decodeSmallBatches,
  runForcedRollout,
  SMALL_BATCH_VARIANTS,
  sampleTokens,
} from "./rollouts.js";
import { runUpdate } from "./updates.js";

const addon = createRequire(import.meta.url)(resolve(process.env.CERL_TEST_ADDON));
const device = { addon, info: addon.describeDevice() };

/** Wide enough that norms, the loss and the sampler each span several warps. */
const WIDE_SHAPE = { layers: 1, hiddenSize: 264, vocabSize: 600, tokenizerSize: 600 };
const SAMPLING_PARAMS = range(8).map((index) => ({ temperature: 1, topK: 3 * index, topP: 0.6 }));
const SMALL_FOREST = { forest: [[9, [5], [3]]] };

async function runRolloutAndUpdate(model) {
  return [await runForcedRollout(model), await runUpdate(model)];
}

const WORKLOADS = {
  paged: [{ dtype: "bfloat16" }, runForcedRollout],
  "small-batch": [
    { dtype: "bfloat16", layers: 1, feedForwardBias: false, variants: SMALL_BATCH_VARIANTS },
    decodeSmallBatches,
  ],
  tree: [{ dtype: "bfloat16", layers: 1 }, runUpdate],
  rows: [{ dtype: "bfloat16", ...WIDE_SHAPE }, (model) => runUpdate(model, SMALL_FOREST)],
  sampler: [WIDE_SHAPE, (model) => sampleTokens(model, SAMPLING_PARAMS)],
  float32: [{ layers: 1 }, runRolloutAndUpdate],
  "large-heads": [{ dtype: "bfloat16", layers: 1, headDim: 128 }, runRolloutAndUpdate],
};

const selectedNames = process.argv.slice(2);
for (const name of selectedNames.length > 0 ? selectedNames : Object.keys(WORKLOADS)) {
  const result = await withModel(device, ...WORKLOADS[name]);
  console.log(name, createHash("sha256").update(serialize(result)).digest("hex"));
}
