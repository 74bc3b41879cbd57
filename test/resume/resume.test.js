import { appendFile, readdir, readFile, rm } from "node:fs/promises";
import { join } from "node:path";
import test from "ava";
import { openModel } from "../../dist/lib/models/open.js";
import { readFloats } from "../../dist/lib/models/tensor.js";
import {
  assertBitExact,
  crashAfterStep,
  hashOutput,
  hashUninterruptedRun,
  listCheckpoints,
  readLog,
  runTraining,
  setUpTraining,
  stopAfterStep,
} from "./runs.js";

const CONFIGURATIONS = {
  cerl: {},
  "cerl in bfloat16, with cosine decay": { dtype: "bfloat16", lr_scheduler_type: "cosine" },
  "cerl with zero-gradient steps": { beta: 0, num_generations: 1, num_states: 2 },
  "grpo with two updates per step": { method: "grpo", num_iterations: 2 },
  sft: { method: "sft" },
};

for (const [kind, overrides] of Object.entries(CONFIGURATIONS)) {
  test.serial(`${kind}: resuming at step 3 equals an uninterrupted run bit for bit`, async (t) => {
    const { options } = await setUpTraining(t, overrides);
    await stopAfterStep(t, options, 3);
    t.deepEqual(await listCheckpoints(options), ["checkpoint-3"]);
    t.deepEqual((await runTraining(options)).trainedSteps, [4, 5, 6]);
    await assertBitExact(t, options);
    t.true((await readLog(options, "metrics.jsonl")).some(({ grad_norm }) => grad_norm > 0));
  });
}

test.serial("a different seed changes every output file", async (t) => {
  const { options } = await setUpTraining(t, { max_steps: 2 });
  await runTraining(options);
  const otherHashes = await hashUninterruptedRun({ ...options, seed: 1 });
  for (const [name, hash] of Object.entries(await hashOutput(options)))
    t.not(hash, otherHashes[name]);
});

test.serial("resuming after a crash removes duplicate steps and partial log lines", async (t) => {
  const { options } = await setUpTraining(t, { save_steps: 2, eval_steps: 1, eval_limit: 2 });
  options.replay_data = options.data;
  await crashAfterStep(t, options, 3);
  const logs = ["metrics.jsonl", "timings.jsonl", "evals.jsonl", "rollouts.jsonl"];
  for (const name of logs) await appendFile(join(options.output_dir, name), '{"step":4,"lo\0\0');
  t.deepEqual((await runTraining(options)).trainedSteps, [3, 4, 5, 6]);
  await assertBitExact(t, options);
  for (const name of logs.slice(0, 3)) {
    const steps = (await readLog(options, name)).map(({ step }) => step);
    t.deepEqual(steps, [1, 2, 3, 4, 5, 6], name);
  }
});

test.serial("the KL reference remains the initial model after a resume", async (t) => {
  const { options } = await setUpTraining(t, { max_steps: 4 });
  await stopAfterStep(t, options, 3);
  await runTraining(options);
  const kl = (await readLog(options, "metrics.jsonl")).map((metrics) => metrics.kl ?? Number.NaN);
  t.true(kl[0] < 1e-9 && kl[3] > 1e-4, `${kl}`);
});

test.serial("updates below bfloat16 precision accumulate across a resume", async (t) => {
  const overrides = { method: "sft", dtype: "bfloat16", lr_scheduler_type: "constant" };
  const { options } = await setUpTraining(t, { ...overrides, learning_rate: 1e-6, batch_size: 5 });
  await stopAfterStep(t, options, 3);
  const readNormWeights = async (model) =>
    readFloats((await openModel(model)).tensors.get("model.norm.weight"));
  const before = await readNormWeights(options.model);
  const after = await readNormWeights((await runTraining(options)).checkpoint);
  const deltas = after.map((value, index) => Math.abs(value - before[index])).sort();
  t.true(Math.abs(deltas[deltas.length / 2] - 6e-6) < 5e-7, `${deltas}`);
});

test.serial("a finished run returns the same result, even without its moments", async (t) => {
  const { options } = await setUpTraining(t, { max_steps: 2 });
  const { warnings: _, ...first } = await runTraining(options);
  await rm(join(first.checkpoint, "first-moment.bin"));
  const second = await runTraining(options);
  t.like(second, { ...first, trainedSteps: [] });
  t.deepEqual(second.trainedSteps, []);
  t.regex(second.warnings, /already complete/);
});

test.serial("max_sampled_tokens ends resumed and uninterrupted runs at one step", async (t) => {
  const { options } = await setUpTraining(t, { max_steps: undefined, max_sampled_tokens: 400 });
  await stopAfterStep(t, options, 1);
  const { steps, sampled_tokens } = await runTraining(options);
  t.true(steps > 2 && sampled_tokens >= 400);
  const uninterrupted = { ...options, output_dir: `${options.output_dir}-uninterrupted` };
  t.like(await runTraining(uninterrupted), { steps, sampled_tokens });
});

test.serial("extending a run with fixed schedules equals the longer run", async (t) => {
  const { options } = await setUpTraining(t, { curriculum_steps: 4 });
  await runTraining({ ...options, max_steps: 3 });
  const { warnings } = await runTraining(options);
  t.regex(warnings, /max_steps was 3 and is now 6/);
  t.notRegex(warnings, /differs/);
  await assertBitExact(t, options);
});

test.serial("extending a run with length-dependent schedules warns", async (t) => {
  const { options } = await setUpTraining(t, { lr_scheduler_type: "linear", max_steps: 1 });
  await runTraining(options);
  const { warnings, trainedSteps } = await runTraining({ ...options, max_steps: 2 });
  t.deepEqual(trainedSteps, [2]);
  t.regex(warnings, /new length changes the learning rate and the curriculum/);
});

test.serial("the checkpoint's memory plan is reused if it fits", async (t) => {
  const { options } = await setUpTraining(t);
  const readPlan = async (step) => {
    const path = join(options.output_dir, `checkpoint-${step}`, "run-state.json");
    return JSON.parse(await readFile(path, "utf8")).plan;
  };
  await stopAfterStep(t, options, 1);
  await stopAfterStep(t, { ...options, memory_gb: 0.1 }, 2);
  t.deepEqual(await readPlan(2), await readPlan(1));
  const { warnings } = await runTraining({ ...options, memory_gb: 0.02, max_steps: 3 });
  t.regex(warnings, /recomputed.*needs 0.0500 GiB, but 0.0200 GiB are available/);
  t.true((await readPlan(3)).pages < (await readPlan(1)).pages);
});

test.serial("evaluations change neither the results nor sampled_tokens", async (t) => {
  const { options } = await setUpTraining(t, { max_steps: 3 });
  const evaluated = { ...options, eval_steps: 2, eval_data: options.data, eval_limit: 3 };
  const { sampled_tokens } = await runTraining(evaluated);
  const { "evals.jsonl": _, ...hashes } = await hashOutput(evaluated);
  t.deepEqual(hashes, await hashUninterruptedRun(options));
  const metrics = await readLog(options, "metrics.jsonl");
  const loggedTokens = metrics.reduce((total, line) => total + line.sampled_tokens, 0);
  t.is(sampled_tokens, loggedTokens);
  t.like(await readLog(options, "evals.jsonl"), [
    { step: 2, counts: { problems: 3 } },
    { step: 3, counts: { problems: 3 } },
  ]);

  const [events] = await readdir(join(options.output_dir, "tensorboard"));
  const bytes = await readFile(join(options.output_dir, "tensorboard", events));
  t.true(bytes.includes("train/loss") && bytes.includes("eval/acc_erased"));
});

test.serial("an interrupted final evaluation runs on resume", async (t) => {
  const { options } = await setUpTraining(t, { method: "sft", max_steps: 2, eval_steps: 5 });
  const controller = new AbortController();
  const onProgress = ({ stage }) => stage === "eval" && controller.abort(new Error("stopped"));
  await t.throwsAsync(runTraining(options, { signal: controller.signal, onProgress }), {
    message: "stopped",
  });
  t.deepEqual(await readLog(options, "evals.jsonl"), []);
  t.deepEqual((await runTraining(options)).trainedSteps, []);
  await assertBitExact(t, options);
});
