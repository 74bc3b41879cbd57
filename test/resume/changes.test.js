import { existsSync } from "node:fs";
import { mkdir, readdir, readFile, rename, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import test from "ava";
import { writeLines } from "../support/cli.js";
import {
  assertBitExact,
  crashAfterStep,
  hashOutput,
  hashUninterruptedRun,
  ROWS,
  readLog,
  runTraining,
  setUpTraining,
  stopAfterStep,
  writeTinyModel,
} from "./runs.js";

test.serial("changed options throw by name and leave the run unmodified", async (t) => {
  const { options } = await setUpTraining(t, { max_steps: 2 });
  await stopAfterStep(t, options, 1);
  await t.throwsAsync(runTraining({ ...options, learning_rate: 0.02, epsilon_high: 0.3 }), {
    name: "CerlError",
    message: /learning_rate was 0.01 and is now 0.02.*--allow-changes/s,
  });
  await t.throwsAsync(runTraining({ ...options, epsilon_high: 0.3 }), {
    message: /epsilon_high was not set and is now 0.3/,
  });
  await runTraining(options);
  await assertBitExact(t, options);
});

test.serial("allow_changes resumes with the new options and records them", async (t) => {
  const { options } = await setUpTraining(t, { max_steps: 3, beta: 0 });
  await stopAfterStep(t, options, 1);
  const changed = { ...options, learning_rate: 0.02, beta: 0.1 };
  await stopAfterStep(t, { ...changed, allow_changes: true }, 2);
  await runTraining(changed);
  const metrics = await readLog(options, "metrics.jsonl");
  t.like(metrics, [{ learning_rate: 0.01, kl: null }, { learning_rate: 0.02 }]);
  t.true(metrics[2].kl > 0);
});

test.serial("resuming with changed data throws", async (t) => {
  const { options } = await setUpTraining(t);
  await stopAfterStep(t, options, 1);
  await writeLines(options.data, ROWS.with(4, { ...ROWS[4], answer: "a" }));
  await t.throwsAsync(runTraining(options), { message: /the content of data has changed/ });
});

test.serial("a changed initial model throws, even with allow_changes", async (t) => {
  const { options } = await setUpTraining(t, { allow_changes: true });
  await stopAfterStep(t, options, 1);
  await rm(options.model, { recursive: true });
  await writeTinyModel(options.model, { seed: 2 });
  await t.throwsAsync(runTraining(options), { message: /the content of model has changed/ });
});

test.serial("a run resumes with moved files and changed result-neutral options", async (t) => {
  const { options } = await setUpTraining(t, { max_steps: 3 });
  const expected = await hashUninterruptedRun(options);
  await stopAfterStep(t, options, 1);
  const moved = { ...options, threads: 2, save_steps: 1, reward_timeout: 5, reward_concurrency: 2 };
  for (const key of ["model", "data", "output_dir"]) {
    moved[key] = options[key].replace(/[^/]+$/, "moved-$&");
    await rename(options[key], moved[key]);
  }
  t.deepEqual((await runTraining(moved)).trainedSteps, [2, 3]);
  t.deepEqual(await hashOutput(moved), expected);
});

test.serial("a failed start does not create output_dir", async (t) => {
  const { root, options } = await setUpTraining(t);
  const faults = [
    { data: join(root, "absent.jsonl") },
    { model: root },
    { memory_gb: 1e-5 },
    { reward: join(root, "absent.js") },
  ];
  for (const fault of faults) {
    await t.throwsAsync(runTraining({ ...options, ...fault }), { name: "CerlError" });
    t.false(existsSync(options.output_dir));
  }
});

test.serial("a run without a checkpoint restarts and renames its old logs", async (t) => {
  const { options } = await setUpTraining(t, { max_steps: 2 });
  await crashAfterStep(t, { ...options, learning_rate: 0.5 }, 1);
  t.deepEqual((await runTraining(options)).trainedSteps, [1, 2]);
  await assertBitExact(t, options);
  t.like(await readLog(options, "metrics.jsonl.old"), [{ learning_rate: 0.5 }]);
});

test.serial("an output_dir with unrelated files throws and is not modified", async (t) => {
  const { options } = await setUpTraining(t);
  await mkdir(options.output_dir);
  await writeFile(join(options.output_dir, "thesis.tex"), "");
  await t.throwsAsync(runTraining(options), {
    message: /is not empty, and `cerl train` did not write it/,
  });
  t.deepEqual(await readdir(options.output_dir), ["thesis.tex"]);
});

test.serial("a second run in a locked output_dir throws", async (t) => {
  const { options } = await setUpTraining(t, { max_steps: 1 });
  const message = new RegExp(`is in use by process ${process.pid} on `);
  await runTraining(options, { onStep: () => t.throwsAsync(runTraining(options), { message }) });
  t.is((await runTraining(options)).steps, 1);
});

test.serial("a run with a newer format version throws", async (t) => {
  const { options } = await setUpTraining(t);
  await stopAfterStep(t, options, 1);
  const path = join(options.output_dir, "run.json");
  await writeFile(path, (await readFile(path, "utf8")).replace('"version": 1', '"version": 2'));
  await t.throwsAsync(runTraining(options), { message: /has format 2.*Upgrade cerl/ });
});
