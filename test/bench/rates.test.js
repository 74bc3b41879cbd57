import { execFile } from "node:child_process";
import { promisify } from "node:util";
import test from "ava";
import { openBenchmarkModel } from "../../dist/lib/bench/benchmark-model.js";
import { benchLoss } from "../../dist/lib/bench/loss.js";
import { benchRollout } from "../../dist/lib/bench/rollout.js";
import { Roofline } from "../../dist/lib/bench/roofline.js";
import { benchTrain } from "../../dist/lib/bench/train.js";
import {
  createDecodeWorkload,
  createPrefillWorkload,
  measureMedianRun,
} from "../../dist/lib/bench/workloads.js";
import { countElements } from "../../dist/lib/models/tensor.js";
import { formatFlags } from "../support/cli.js";
import { openEngine } from "../support/engine.js";
import { createTinyModelOptions, LIMITS } from "./model-options.js";

test.serial("every run of a workload computes the tokens that it reports", async (t) => {
  const engine = await openEngine(t);
  const decode = createDecodeWorkload(engine, {
    prompts: 2,
    samples: 3,
    promptTokens: 20,
    newTokens: 30,
  });
  for (const run of [1, 2]) {
    t.is((await decode()).tokens, 6 * 30);
    t.like(engine.stats, { prefillTokens: run * 40, sampledTokens: run * (2 + 6 * 31) });
  }
  const prefill = createPrefillWorkload(engine, { prompts: 2, promptTokens: 20 });
  t.is((await prefill()).tokens, 40);
  t.is(engine.stats.prefillTokens, 3 * 40);
});

test("the median excludes the warm-up run", async (t) => {
  const times = [100, 9, 1, 4];
  t.deepEqual(await measureMedianRun(async () => ({ seconds: times.shift() }), 3), { seconds: 4 });
});

test("the limit counts every matrix, and a shared prompt's keys once", async (t) => {
  const { architecture, tensors } = await openBenchmarkModel("smollm2-135m");
  const matrices = [...tensors.values()].filter(({ shape }) => shape.length === 2);
  const parameters = matrices.reduce((sum, { shape }) => sum + countElements(shape), 0);
  const createRoofline = (bytes_per_second, flops_per_second) =>
    new Roofline(architecture, "bfloat16", { bytes_per_second, flops_per_second });
  const group = { count: 8, tokens: 1, context: 100 };
  const keyBytes = 30 * 2 * 3 * 64 * 2;
  const keyFlops = 30 * 4 * 9 * 64;
  t.is(
    createRoofline(1, Infinity).computeDecodeSeconds(group, 100),
    2 * parameters + (100 + 8) * keyBytes,
  );
  t.is(
    createRoofline(Infinity, 1).computeDecodeSeconds(group, 100),
    8 * (2 * parameters + 101 * keyFlops),
  );
  t.is(
    createRoofline(Infinity, 1).computeGradientSeconds([{ count: 1, tokens: 4, context: 0 }], 4),
    3 * (4 * 2 * parameters + (1 + 2 + 3 + 4) * keyFlops),
  );
});

test.serial("the rollout benchmark reports each rate and its page usage", async (t) => {
  const sizes = { prompts: 2, samples: 3, prompt_tokens: 32, new_tokens: 16 };
  const { results, limits } = await benchRollout({
    ...(await createTinyModelOptions(t)),
    ...LIMITS,
    ...sizes,
  });
  const [group, single, prefill] = results;
  t.deepEqual(limits, { bytes_per_second: 1e10, flops_per_second: 1e11 });
  t.deepEqual([group.tokens, single.tokens, prefill.tokens], [96, 16, 64]);
  const pageBytes = prefill.pool_bytes / 4;
  t.deepEqual([group.pool_bytes / pageBytes, single.pool_bytes / pageBytes], [4 + 6, 2 + 1]);
});

test.serial("train's memory grows with the pass, and the loss's stops at one chunk", async (t) => {
  const modelOptions = { ...(await createTinyModelOptions(t)), ...LIMITS, repeats: 1 };
  const measureTrain = async (sequences) =>
    (await benchTrain({ ...modelOptions, sequences, sequence_tokens: 50 })).results[0];
  const [single, batch] = [await measureTrain(1), await measureTrain(4)];
  t.deepEqual([single.tokens, batch.tokens], [50, 200]);
  t.true(batch.pool_bytes > 3 * single.pool_bytes);

  const head = { hidden_size: 16, vocab_size: 4096 };
  const measureLoss = async (rows) =>
    (await benchLoss({ ...modelOptions, ...head, rows })).results[0];
  const [small, large] = [await measureLoss(1024), await measureLoss(4096)];
  t.is(large.limit_seconds, 4 * small.limit_seconds);
  t.true(large.pool_bytes < 1.5 * small.pool_bytes);
});

test.serial("the command prints a table, or JSON alone", async (t) => {
  const options = {
    ...(await createTinyModelOptions(t)),
    ...LIMITS,
    sequences: 1,
    sequence_tokens: 8,
  };
  const flags = formatFlags(options);
  const runBench = (...extraArgs) =>
    promisify(execFile)(process.execPath, [
      "dist/lib/cli/main.js",
      "bench",
      "train",
      ...flags,
      ...extraArgs,
    ]);
  t.regex((await runBench()).stdout, /tokens\/s.*\nforward and backward +8 /);
  t.is(JSON.parse((await runBench("--json")).stdout).results[0].tokens, 8);
  const { stderr } = await t.throwsAsync(runBench("--sequence-tokens=5000"));
  t.regex(stderr, /^cerl: Path length 5000 exceeds/);
});
