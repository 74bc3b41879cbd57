import { readFile } from "node:fs/promises";
import { join } from "node:path";
import test from "ava";
import { benchErasure } from "../../dist/lib/bench/erasure.js";
import { runCase } from "../../dist/lib/bench/erasure-case.js";
import { formatErasure } from "../../dist/lib/bench/tables.js";
import { ERASURE_POLICIES } from "../../dist/lib/options/bench.js";
import { createTempDirectory } from "../support/cli.js";
import { openEngine } from "../support/engine.js";
import { createTinyModelOptions } from "./model-options.js";

const TOLERANCE = 1e-4;

async function runPolicies(t, sizes) {
  const engine = await openEngine(t);
  const results = await runCase(engine, sizes, ERASURE_POLICIES);
  const byPolicy = Object.fromEntries(results.map((result) => [result.policy, result]));
  return { ...byPolicy, pageBytes: engine.plan.pageBytes };
}

for (const [prompt_tokens, thought_tokens, state_tokens] of [
  [21, 19, 7],
  [32, 16, 16],
  [1, 1, 1],
]) {
  const lengths = `${prompt_tokens}, ${thought_tokens} and ${state_tokens} tokens`;
  test.serial(
    `stale KV depends on the thought and exact erasure does not: ${lengths}`,
    async (t) => {
      const sizes = { prompt_tokens, thought_tokens, state_tokens, rounds: 3, batch: 3 };
      const { keep, exact, reprefill, stale } = await runPolicies(t, sizes);
      for (const result of [keep, exact, reprefill]) {
        t.true(result.max_logprob_error < TOLERANCE, result.policy);
      }
      t.true(stale.logprob_error > 100 * TOLERANCE);
    },
  );
}

test.serial("an erasure recomputes only the state, at any thought length", async (t) => {
  for (const thought_tokens of [5, 90]) {
    const sizes = { prompt_tokens: 40, thought_tokens, state_tokens: 9, rounds: 3, batch: 2 };
    const { keep, exact, reprefill, stale } = await runPolicies(t, sizes);
    t.is(exact.recomputed_tokens, 2 * (9 + 9));
    t.is(reprefill.recomputed_tokens, 2 * (40 + 9 + (40 + 18)));
    t.is(keep.recomputed_tokens, 0);
    t.is(stale.recomputed_tokens, 0);
  }
});

test.serial("only the keep policy caches more than one thought", async (t) => {
  const sizes = { prompt_tokens: 32, thought_tokens: 48, state_tokens: 16, rounds: 4, batch: 2 };
  const { keep, exact, reprefill, stale, pageBytes } = await runPolicies(t, sizes);
  t.is(keep.peak_kv_bytes / pageBytes, 2 * (2 + 4 * 3 + 4));
  for (const result of [exact, reprefill, stale]) {
    t.is(result.peak_kv_bytes / pageBytes, 2 * (2 + 3 + 4), result.policy);
  }
});

test.serial("a context longer than a micro-batch is checked in one pass", async (t) => {
  const engine = await openEngine(t, undefined, { plan: { microBatchRows: 16 } });
  const forwardBackward = engine.forwardBackward.bind(engine);
  let passCount = 0;
  engine.forwardBackward = (...args) => {
    passCount++;
    return forwardBackward(...args);
  };
  const sizes = { prompt_tokens: 40, thought_tokens: 8, state_tokens: 4, rounds: 2, batch: 1 };
  await runCase(engine, sizes, ["keep"]);
  t.is(passCount, 1);
});

test.serial("a sweep varies one size at a time, and is saved with its plots", async (t) => {
  const output_dir = join(await createTempDirectory(t), "new");
  const benchmark = await benchErasure({
    ...(await createTinyModelOptions(t)),
    thought_tokens: "4, 9,4",
    state_tokens: 3,
    batch: [1, 2],
    policies: "exact,stale",
    output_dir,
  });
  t.deepEqual(
    benchmark.cases.map(({ varies, thought_tokens, batch }) => [varies, thought_tokens, batch]),
    [
      [null, 4, 1],
      ["thought_tokens", 9, 1],
      ["batch", 4, 2],
    ],
  );
  t.deepEqual(JSON.parse(await readFile(join(output_dir, "erasure.json"), "utf8")), benchmark);
  const page = await readFile(join(output_dir, "erasure.html"), "utf8");
  t.is(page.match(/<div data-sweep=/g).length, 2 * 5);
  t.regex(formatErasure(benchmark), /thought 9 \+ state 3, batch 1\npolicy.*\nexact.*\nstale/);
});

test.serial("invalid sizes throw an error that names the option", async (t) => {
  const modelOptions = await createTinyModelOptions(t);
  const expectError = (options, message) =>
    t.throwsAsync(benchErasure({ ...modelOptions, ...options }), { name: "CerlError", message });
  await expectError({ rounds: "3,1" }, /--rounds/);
  await expectError({ thought_tokens: "12,many" }, /--thought-tokens/);
  await expectError({ policies: "keep,forget" }, /--policies/);
  await expectError({ thought_tokens: "8,4000" }, /context length of .*, 4096/);
  await expectError({ prompt_tokens: 3000, batch: 30 }, /of KV cache.*increase memory_gb/);
});
