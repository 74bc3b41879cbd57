import { execFileSync } from "node:child_process";
import { readdirSync, writeFileSync } from "node:fs";
import { cp, readdir, readFile, rm, truncate, writeFile } from "node:fs/promises";
import { basename, join } from "node:path";
import test from "ava";
import { verifyCheckpoint } from "../../dist/lib/train/checkpoint.js";
import { CorruptCheckpointError } from "../../dist/lib/train/checksums.js";
import { createDiskFullError, interceptFiles } from "./file-faults.js";
import {
  assertBitExact,
  crashAfterStep,
  hashOutput,
  hashUninterruptedRun,
  listCheckpoints,
  runTraining,
  setUpTraining,
  stopAfterStep,
} from "./runs.js";

const SFT = { method: "sft", save_steps: 1, max_steps: 3 };

async function flipByte(path) {
  const bytes = await readFile(path);
  bytes[bytes.length >> 1] ^= 1;
  await writeFile(path, bytes);
}

function countOpenFiles() {
  return readdirSync("/dev/fd").length;
}

/** Runs the last step, calling `before` prior to each file operation of its save and pruning. */
async function runInterceptedSave(options, before) {
  let isSaving = false;
  const restore = interceptFiles((name, args) => {
    // A save starts by flushing the logs, and the step's progress is reported after it.
    isSaving ||= name === "datasync";
    if (isSaving) before(name, args);
  });
  const onProgress = () => {
    isSaving = false;
  };
  return runTraining(options, { onProgress }).finally(() => restore());
}

test.serial("a modified, truncated or missing checkpoint file fails verification", async (t) => {
  const { options } = await setUpTraining(t, { ...SFT, max_steps: 1 });
  const { checkpoint } = await runTraining(options);
  const verifyStep1 = () => verifyCheckpoint(options.output_dir, 1, () => false);
  for (const name of await readdir(checkpoint)) {
    const path = join(checkpoint, name);
    const original = await readFile(path);
    for (const corruptFile of [flipByte, (file) => truncate(file, original.length >> 1), rm]) {
      await corruptFile(path);
      await t.throwsAsync(verifyStep1, { instanceOf: CorruptCheckpointError }, name);
      await writeFile(path, original);
    }
  }
  t.like(await verifyStep1(), { step: 1 });
  const output = execFileSync("sha256sum", ["--check", "checksums.sha256"], { cwd: checkpoint });
  t.regex(String(output), /model.safetensors: OK/);
});

test.serial("a corrupt checkpoint is skipped with a warning and renamed", async (t) => {
  const { options } = await setUpTraining(t, SFT);
  await crashAfterStep(t, options, 2);
  await flipByte(join(options.output_dir, "checkpoint-2", "second-moment.bin"));
  const { trainedSteps, warnings } = await runTraining(options);
  t.deepEqual(trainedSteps, [2, 3]);
  t.regex(
    warnings,
    /corrupt checkpoint .*checkpoint-2: second-moment.bin does not match its checksum/,
  );
  t.true((await listCheckpoints(options)).includes("checkpoint-2.damaged-1"));
  await assertBitExact(t, options);
});

test.serial("without a valid checkpoint the run restarts with a warning", async (t) => {
  const { options } = await setUpTraining(t, { ...SFT, save_total_limit: 1 });
  const { checkpoint } = await runTraining(options);
  const expected = await hashOutput(options);
  await flipByte(join(checkpoint, "model.safetensors"));
  t.regex((await runTraining(options)).warnings, /no valid checkpoint, so the run restarts/);
  t.deepEqual(await hashOutput(options), expected);
});

test.serial("save_total_limit 1 retains one checkpoint across three restarts", async (t) => {
  const { options } = await setUpTraining(t, { ...SFT, max_steps: 4, save_total_limit: 1 });
  for (const step of [1, 2, 3]) {
    await stopAfterStep(t, options, step);
    t.deepEqual(await listCheckpoints(options), [`checkpoint-${step}`]);
  }
  await runTraining(options);
  t.deepEqual(await listCheckpoints(options), ["checkpoint-4"]);
});

test.serial("a save_minutes checkpoint is resumable and is replaced by the next", async (t) => {
  const { options } = await setUpTraining(t, {
    ...SFT,
    max_steps: 6,
    save_steps: 3,
    save_minutes: 1e-9,
  });
  await crashAfterStep(t, options, 5);
  t.deepEqual(await listCheckpoints(options), ["checkpoint-3", "checkpoint-5"]);
  t.deepEqual((await runTraining(options)).trainedSteps, [6]);
  await assertBitExact(t, { ...options, save_minutes: 0 });

  const untimed = { ...options, output_dir: `${options.output_dir}-untimed`, save_minutes: 0 };
  await crashAfterStep(t, untimed, 5);
  t.deepEqual(await listCheckpoints(untimed), ["checkpoint-3"]);
});

test.serial("resuming with different kernel variants warns about rounding", async (t) => {
  const { options } = await setUpTraining(t, SFT);
  await stopAfterStep(t, options, 1);
  process.env.CERL_SPLIT_PAGES = "4";
  t.teardown(() => delete process.env.CERL_SPLIT_PAGES);
  t.regex(
    (await runTraining(options)).warnings,
    /may round differently.*different kernel variants/,
  );
});

test.serial("the old checkpoint is removed only after the new one is flushed", async (t) => {
  const { options } = await setUpTraining(t, { ...SFT, max_steps: 2, save_total_limit: 1 });
  await stopAfterStep(t, options, 1);
  const operations = [];
  let openedName;
  await runInterceptedSave(options, (name, [path, target]) => {
    if (name === "open") openedName = basename(path);
    if (name === "sync") operations.push(`flush ${openedName}`);
    if (name === "rename") operations.push(`${basename(path)} > ${basename(target)}`);
  });
  for (const name of await readdir(join(options.output_dir, "checkpoint-2"))) {
    const renameIndex = operations.indexOf(`${name}.partial > ${name}`);
    t.is(operations[renameIndex - 1], `flush ${name}.partial`);
  }
  t.deepEqual(operations.slice(-4), [
    "flush .checkpoint.partial",
    ".checkpoint.partial > checkpoint-2",
    "flush run",
    "checkpoint-1 > .checkpoint.partial",
  ]);
});

test.serial("a failure in any file operation of a save loses and leaks nothing", async (t) => {
  const { root, options } = await setUpTraining(t, { ...SFT, max_steps: 2, save_total_limit: 1 });
  const expected = await hashUninterruptedRun(options);
  const afterStep1 = { ...options, output_dir: join(root, "step-1") };
  await stopAfterStep(t, afterStep1, 1);
  const resetOutput = async () => {
    await rm(options.output_dir, { recursive: true, force: true });
    await cp(afterStep1.output_dir, options.output_dir, { recursive: true });
  };
  let operationCount = 0;
  await resetOutput();
  await runInterceptedSave(options, () => operationCount++);
  const expectedFiles = (await readdir(options.output_dir)).sort();
  const openFileCount = countOpenFiles();
  t.true(operationCount > 50);

  for (let failureIndex = 0; failureIndex < operationCount; failureIndex++) {
    await resetOutput();
    let index = 0;
    const failure = runInterceptedSave(options, (name, [path]) => {
      if (index++ !== failureIndex) return;
      if (name === "writeFile") writeFileSync(path, "partial");
      throw createDiskFullError(name);
    });
    const message = /no space left.*The last checkpoint is .*checkpoint-\d/s;
    await t.throwsAsync(failure, { name: "CerlError", message }, `operation ${failureIndex}`);
    const { trainedSteps, warnings } = await runTraining(options);
    t.false(trainedSteps.includes(1));
    t.notRegex(warnings, /corrupt/);
    t.deepEqual(await hashOutput(options), expected);
    t.deepEqual((await readdir(options.output_dir)).sort(), expectedFiles);
  }
  t.true(countOpenFiles() <= openFileCount);
  t.log(`${operationCount} operations`);
});
