import { mkdir, readdir, readFile, stat } from "node:fs/promises";
import { join } from "node:path";
import test from "ava";
import { compare } from "../../dist/lib/compare/compare.js";
import { createTempDirectory, readLines, runCerl, saveModel, writeLines } from "../support/cli.js";
import { createTinyModel } from "../support/engine.js";

const FIVE_ARMS = ["warm_start", "long_sft", "grpo", "grpo_erased", "cerl"];

async function setUpComparison(t) {
  const directory = await createTempDirectory(t);
  const rows = Array.from({ length: 120 }, (_, index) => ({
    prompt: `w${index % 12} w${Math.floor(index / 12)}`,
    answer: `w${index % 2}`,
    rounds: [
      { thought: "w20", state: "w21" },
      { thought: "w22", state: `w${index % 2}` },
    ],
  }));
  const options = {
    model: await saveModel(join(directory, "model"), await createTinyModel({ tags: false })),
    data: await writeLines(join(directory, "rows.jsonl"), rows),
    output_dir: join(directory, "out"),
    threads: 1,
    batch_size: 2,
    max_steps: 4,
    sft_steps: 30,
    sft_learning_rate: 0.01,
    max_thought_tokens: 4,
    max_state_tokens: 4,
    max_rounds: 3,
  };
  return { directory, rows, options };
}

test.serial(
  "compare holds problems out, gives RL arms equal budgets and repeats no finished stage",
  async (t) => {
    const { rows, options } = await setUpComparison(t);
    const result = await compare(options);
    t.deepEqual(Object.keys(result.arms), FIVE_ARMS);

    const trained = await readLines(options.output_dir, "cold-start.jsonl");
    t.is(trained.length + result.arms.cerl.counts.problems, rows.length);
    for (const [arm, run] of [
      ["grpo", "grpo"],
      ["grpo_erased", "grpo-erased"],
    ]) {
      const last = (await readLines(options.output_dir, run, "metrics.jsonl")).at(-1);
      const excess = result.sampled_tokens[arm] - result.sampled_tokens.cerl;
      t.true(excess >= 0 && excess < last.sampled_tokens);
    }

    const readModifiedTime = async () =>
      (await stat(join(options.output_dir, "cerl/checkpoint-4/config.json"))).mtimeMs;
    const before = await readModifiedTime();
    t.deepEqual(await compare(options), result);
    t.is(await readModifiedTime(), before);
    await t.throwsAsync(compare({ ...options, beta: 0.5 }), {
      message: /beta was 0.03 and is now 0.5/,
    });
    await writeLines(options.data, rows.slice(20));
    await t.throwsAsync(compare({ ...options, arms: "warm_start" }), {
      message: /the content of data has changed/,
    });
  },
);

test.serial("a comparison can be extended, but its warm start cannot change", async (t) => {
  const { options } = await setUpComparison(t);
  const short = { ...options, arms: "cerl", sft_steps: 2, max_steps: 1, eval_limit: 2 };
  const first = await compare(short);
  await t.throwsAsync(compare({ ...short, sft_steps: 3 }), { message: /sft_steps was 2 and is/ });

  const second = await compare({ ...short, max_steps: 2, reward_concurrency: 2 });
  t.true(second.sampled_tokens.cerl > first.sampled_tokens.cerl);
  t.deepEqual(await readdir(join(options.output_dir, "eval")), ["cerl", "cerl-checkpoint-1"]);
});

test.serial("a budget of tokens replaces max_steps, and eval_data has no subset", async (t) => {
  const { directory, rows, options } = await setUpComparison(t);
  for (const name of ["sets", "tests"]) await mkdir(join(directory, name));
  await writeLines(join(directory, "sets/easy.jsonl"), rows.slice(2));
  await writeLines(join(directory, "tests/test.jsonl"), rows.slice(0, 2));
  const data = {
    data: join(directory, "sets"),
    subset: "easy",
    eval_data: join(directory, "tests"),
  };
  const budget = { sft_steps: 2, max_steps: 1, max_sampled_tokens: 400 };
  const result = await compare({ ...options, ...data, ...budget, arms: "grpo" });
  t.true(result.sampled_tokens.grpo >= 400);
  t.is(result.arms.grpo.counts.problems, 2);
});

test.serial(
  "eval_split keeps the test problems unseen, and a note reaches the report",
  async (t) => {
    const { directory, rows, options } = await setUpComparison(t);
    const data = join(directory, "sets");
    await mkdir(data);
    await writeLines(join(data, "train.jsonl"), rows.slice(5));
    await writeLines(join(data, "validation.jsonl"), rows.slice(0, 3));
    await writeLines(join(data, "test.jsonl"), rows.slice(3, 5));
    const tuning = { data, eval_split: "validation", note: "Rates not yet chosen" };
    const result = await compare({ ...options, ...tuning, arms: "warm_start", sft_steps: 2 });
    t.is(result.arms.warm_start.counts.problems, 3);
    t.regex(await readFile(result.report, "utf8"), /Rates not yet chosen/);
  },
);

test.serial("an RL arm that will not fit throws before the warm start", async (t) => {
  const { directory, options } = await setUpComparison(t);
  const long = await createTinyModel({ tags: false, config: { max_position_embeddings: 2 ** 20 } });
  const model = await saveModel(join(directory, "long"), long);
  const overrides = { ...options, model, max_thought_tokens: 300_000, memory_gb: 0.25 };
  await t.throwsAsync(compare(overrides), { message: /The longest path to be trained/ });
  t.false((await readdir(options.output_dir)).includes("warm-start-run"));
});

test.serial(
  "options that are invalid for a later stage throw before the first stage",
  async (t) => {
    const { directory, options } = await setUpComparison(t);
    for (const [overrides, message] of [
      [{ split: "test" }, /training and test sets overlap/],
      [{ eval_split: "train" }, /training and test sets overlap/],
      [{ eval_split: "validation" }, /training and test sets overlap/],
      [{ split: "validation" }, /split cannot be "validation"/],
      [{ branch_round: 4 }, /branch_round is 4/],
      [{ reward: join(directory, "absent.mjs") }, /Cannot load the reward/],
    ]) {
      await t.throwsAsync(compare({ ...options, ...overrides }), { message });
    }
    t.deepEqual(await readdir(directory), ["model", "rows.jsonl"]);
  },
);

test.serial(
  "a short demo writes its output files, and cerl.yaml repeats its CERL arm bit for bit",
  async (t) => {
    const directory = await createTempDirectory(t);
    const demo = await runCerl(
      directory,
      "demo --output-dir out --sft-steps 30 --max-steps 2 --eval-limit 10 --json",
    );
    t.deepEqual(Object.keys(JSON.parse(demo.stdout).arms), FIVE_ARMS, demo.stderr);
    const names = await readdir(join(directory, "out"));
    const expected = [
      "warm-start",
      "cerl",
      "cerl.yaml",
      "report.html",
      "train.jsonl",
      "test.jsonl",
    ];
    t.deepEqual(
      expected.filter((name) => !names.includes(name)),
      [],
    );

    await runCerl(directory, "train --config out/cerl.yaml --output-dir repeat");
    const readWeights = (run) => readFile(join(directory, run, "checkpoint-2/model.safetensors"));
    t.deepEqual(await readWeights("repeat"), await readWeights("out/cerl"));
  },
);
