import test from "ava";
import { closeNativeEngine, createNativeEngine } from "../../dist/lib/addon/lifetime.js";
import { loadDevice } from "../../dist/lib/addon/load.js";
import { planGpuMemory } from "../../dist/lib/engine/gpu-plan.js";
import { scoreSequences } from "../../dist/lib/engine/passes.js";
import { parseArchitecture } from "../../dist/lib/models/architecture.js";
import { createDecoderSpec } from "../../dist/lib/models/families/decoder.js";
import { SHAPES } from "../../dist/lib/models/shapes.js";
import { withModel } from "../cuda/native-model.js";
import { runForcedRollout } from "../cuda/rollouts.js";
import { attachNewAdapter } from "../support/adapter.js";
import { createContext, createTinyModel, openEngine } from "../support/engine.js";
import { assertClose } from "../support/numbers.js";
import { createSample, createTrainer } from "../support/training.js";

const QWEN = parseArchitecture(SHAPES["Qwen3-1.7B"], "config.json");
const TRAINING = { card: "h100", dtype: "bfloat16", optimizer: true, reference: true };

test("as GPU memory decreases, the reference is offloaded first and then the optimizer", async (t) => {
  const plans = await Promise.all(
    [76, 44, 30].map((memory_gb) => planGpuMemory(QWEN, { ...TRAINING, memory_gb })),
  );
  t.like(plans, [
    { hostReference: false, hostOptimizer: false, hostBytes: 0 },
    { hostReference: true, hostOptimizer: false },
    { hostReference: true, hostOptimizer: true },
  ]);
  for (const plan of plans) t.true(plan.maxPassRows >= 32_768);
  const forbidden = planGpuMemory(QWEN, { ...TRAINING, memory_gb: 30, offload: "none" });
  await t.throwsAsync(forbidden, { name: "CerlError", message: /leaving too little/ });
});

test("a longestPath over 32k increases offloading until it fits", async (t) => {
  const long = { ...QWEN, contextLength: 2 ** 18 };
  const defaultPlan = await planGpuMemory(long, { ...TRAINING, memory_gb: 50 });
  const longestPath = defaultPlan.maxPassRows + 1;
  const offloadedPlan = await planGpuMemory(long, { ...TRAINING, memory_gb: 50, longestPath });
  t.is(defaultPlan.hostBytes, 0);
  t.true(offloadedPlan.hostBytes > 0 && offloadedPlan.maxPassRows >= longestPath);
});

test("with 151,936 tokens, logits take the same memory for 1,024 rows and 8,192", async (t) => {
  const { logitRows } = (
    await openEngine(t, await createTinyModel({ config: { vocab_size: 151_936 } }), {
      memory_gb: 2,
      plan: { poolBytes: 0 },
    })
  ).plan;
  const measurePassBytes = async (vocabSize, passRows) => {
    const native = createNativeEngine(loadDevice("cpu").addon);
    t.teardown(() => closeNativeEngine(native));
    const spec = createDecoderSpec({ ...QWEN, vocabSize });
    await native.open({ ...spec, tokenizerSize: 16, dtype: "bfloat16", threads: 1 });
    const settings = {
      ...TRAINING,
      maxNumBatchedTokens: 1,
      maxNumSeqs: 1,
      poolBytes: 0,
      gradientCheckpointing: false,
    };
    return (await native.measure({ ...settings, logitRows, passRows })).passBytes;
  };
  const measureLogitBytes = async (rows) =>
    (await measurePassBytes(151_936, rows)) - (await measurePassBytes(16, rows));
  t.is(await measureLogitBytes(8192), await measureLogitBytes(1024));
  t.true((await measureLogitBytes(8192)) < 2 ** 30);
});

test.serial("a 32k-token path trains in a pool that requires checkpointing", async (t) => {
  const length = 32_768;
  const heads = { num_attention_heads: 1, num_key_value_heads: 1 };
  const model = await createTinyModel({ config: { ...heads, max_position_embeddings: length } });
  const engine = await openEngine(t, await attachNewAdapter(model), { memory_gb: 0.1 });
  t.true(engine.plan.keptPassRows < length - 1);

  const context = createContext([0]);
  const ids = Array.from({ length: length - 1 }, (_, index) => index % 5);
  const start = { context, ids: ids.slice(0, 200) };
  const [before] = await scoreSequences(engine, [start]);
  const { samples, metrics } = await createTrainer(engine).trainStep(
    [createSample(context, ids)],
    0.003,
  );
  t.is(metrics.packed_tokens, length - 1);
  assertClose(t, samples[0].logprobs.slice(0, 200), before, 1e-4);
  const sumValues = (values) => values.reduce((total, value) => total + value);
  t.true(sumValues((await scoreSequences(engine, [start]))[0]) > sumValues(before) + 1);
});

// Untouched memory is never committed, so this pool uses a few megabytes.
test.serial("pages beyond 2^31 elements give bitwise equal results", async (t) => {
  const runWithPool = (poolBytes) =>
    withModel(loadDevice("cpu"), { dtype: "bfloat16", poolBytes }, (model) =>
      runForcedRollout(model, { promptTokens: 70, branchCount: 3 }),
    );
  const largePoolResult = await runWithPool(2 ** 32 + 2 ** 26);
  t.true(largePoolResult.logprobs.every(Number.isFinite));
  t.deepEqual(largePoolResult, await runWithPool(2 ** 26));
});
