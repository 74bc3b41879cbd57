import test from "ava";
import { completeVariants, listVariants } from "../../dist/lib/addon/variants.js";
import { AttentionPlanner, computeAttentionLimits } from "../../dist/lib/engine/attention-plan.js";
import { checkDevice } from "../../dist/lib/engine/device-check.js";
import { Engine } from "../../dist/lib/engine/engine.js";
import { scoreSequences } from "../../dist/lib/engine/passes.js";
import { createSelfTest } from "../../dist/lib/engine/self-test.js";
import {
  createContext,
  createRandomIds,
  createRequest,
  createTinyModel,
  loadTestDevice,
  openEngine,
} from "../support/engine.js";
import { assertClose } from "../support/numbers.js";
import { range, TOLERANCES, withModel } from "./native-model.js";
import { runForcedRollout } from "./rollouts.js";

const cuda = loadTestDevice();

function planItems(variants) {
  const info = { ...cuda.info, attentionTile: 8, attentionWorkers: 16 };
  const heads = { numAttentionHeads: 1, numKeyValueHeads: 1 };
  const limits = computeAttentionLimits(info, heads, completeVariants(info, variants));
  return [32, 1024].map((pageCount) => {
    const planner = new AttentionPlanner(limits);
    planner.addRead([{ pages: [0], start: 0, tokens: 1 }], 0, 1);
    planner.addRead([{ pages: range(pageCount), start: 0, tokens: 16 * pageCount }], 0, 8);
    return planner.buildPlan(8).items;
  });
}

const compareWithFullPass = test.macro(async (t, kernel_variants) => {
  const model = await createTinyModel({ dtype: "bfloat16" });
  const context = createContext(createRandomIds(200, 1));
  const options = { device: "cpu", dtype: "float32", threads: 1, memory_gb: 0.06 };
  await using cpu = await Engine.open(model, options);
  for (const [dtype, { logprob }] of Object.entries(TOLERANCES)) {
    const engine = await openEngine(t, model, { dtype, kernel_variants });
    const samples = await Promise.all(
      range(10).map((seed) => engine.sample(createRequest(context, { seed, maxTokens: 3 }))),
    );
    const texts = samples.map(({ ids }) => ({ context, ids }));
    const sampled = samples.flatMap(({ logprobs }) => logprobs);
    assertClose(t, sampled, (await scoreSequences(cpu, texts)).flat(), logprob, dtype);
  }
});

for (const variant of listVariants(cuda.info)) {
  const { name, values, defaultValue } = variant;
  for (const value of values.filter((candidate) => candidate !== defaultValue)) {
    const assignment = `${name}=${value}`;
    test.serial(
      `${assignment}: samples match a full forward pass`,
      compareWithFullPass,
      assignment,
    );
    if (cuda.info.variants.includes(variant)) continue;
    test(`${assignment} changes the attention plan`, (t) => {
      t.notDeepEqual(planItems({ [name]: value }), planItems({}));
    });
  }
}

test.serial("each value of forward_keys selects a different kernel", async (t) => {
  const runRollout = (variants) =>
    withModel(cuda, { dtype: "bfloat16", layers: 1, variants }, (model) =>
      runForcedRollout(model, { promptTokens: 90, branchCount: 1 }),
    );
  const { values, defaultValue } = cuda.info.variants.find(({ name }) => name === "forward_keys");
  const withDefaults = await runRollout({});
  for (const value of values) {
    const assertion = value === defaultValue ? "deepEqual" : "notDeepEqual";
    t[assertion](await runRollout({ forward_keys: value }), withDefaults, `${value}`);
  }
});

test.serial("the addon rejects a value that it did not declare", async (t) => {
  await withModel(cuda, {}, async ({ native }) => {
    const values = Int32Array.from(cuda.info.variants, () => 48);
    await t.throwsAsync(native.selectVariants({ values }), { message: /must be one of variants/ });
    await t.throwsAsync(native.selectVariants({ values: values.subarray(1) }), {
      message: /one entry per variant/,
    });
  });
});

test.serial("checkDevice passes at every headDim", async (t) => {
  const { results, passed } = await checkDevice(cuda);
  t.deepEqual(results.map(({ failure }) => failure).filter(Boolean), []);
  t.true(passed);
  for (const size of [16, 32, 64, 128])
    t.true(results.some(({ shape }) => shape.endsWith(` ${size}`)));
});

test.serial("the self-test passes with every value of the kernels' variants", async (t) => {
  const heads = { numAttentionHeads: 3, numKeyValueHeads: 1, headDim: 64, headNorms: false };
  const shape = { ...heads, hiddenSize: 328, intermediateSize: 1024 };
  const selfTest = await createSelfTest(cuda, "bfloat16", shape);
  for (const { name, values, defaultValue } of cuda.info.variants) {
    for (const value of values.filter((candidate) => candidate !== defaultValue)) {
      t.is(await selfTest(completeVariants(cuda.info, { [name]: value })), undefined, name);
    }
  }
});
