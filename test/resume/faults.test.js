import fs, { existsSync } from "node:fs";
import { readdir, readFile, rm, stat, writeFile } from "node:fs/promises";
import { syncBuiltinESMExports } from "node:module";
import { join } from "node:path";
import { inspect } from "node:util";
import test from "ava";
import { EngineError } from "../../dist/lib/common/errors.js";
import { Engine } from "../../dist/lib/engine/engine.js";
import { writeLines } from "../support/cli.js";
import { createDiskFullError } from "./file-faults.js";
import {
  assertBitExact,
  listCheckpoints,
  ROWS,
  readLog,
  rewardFunction,
  runTraining,
  setUpTraining,
  stopAfterStep,
  writeReward,
  writeTinyModel,
} from "./runs.js";

/** Replaces a method until the test ends, or until the returned function is called. */
function stubMethod(t, owner, name, replacement) {
  const original = owner[name];
  const setMethod = (method) => {
    owner[name] = method;
    syncBuiltinESMExports();
  };
  setMethod(replacement);
  t.teardown(() => setMethod(original));
  return () => setMethod(original);
}

async function setUpLongContext(t, overrides) {
  const { options } = await setUpTraining(t, { memory_gb: 0.004, ...overrides });
  await rm(options.model, { recursive: true });
  await writeTinyModel(options.model, { config: { max_position_embeddings: 2 ** 17 } });
  return options;
}

test.serial("a path over the training limit throws with its sizes before step 1", async (t) => {
  const options = await setUpLongContext(t, { max_thought_tokens: 9000 });
  const { message } = await t.throwsAsync(runTraining(options), { name: "CerlError" });
  t.regex(message, /trained has 9018 tokens \(4 for the prompt of .*rows.jsonl:4, 1 x 9002 for/);
  t.regex(message, /is \d+ with a pool of [\d.]+ GiB.*memory_gb.*beta to 0.*max_thought_tokens/);
  t.false(existsSync(options.output_dir));
});

test.serial("a full path can exceed the KV cache when the erased path fits", async (t) => {
  const tokenLimits = { max_thought_tokens: 500, max_rounds: 100, max_steps: 1 };
  const options = await setUpLongContext(t, tokenLimits);
  const message = /to be sampled has \d+ tokens.*100 x 502 for/;
  await t.throwsAsync(runTraining(options), { message });
  t.is((await runTraining({ ...options, postponement_reference: "shortest" })).steps, 1);
});

test.serial("a demonstration over the training limit throws with its line number", async (t) => {
  const options = await setUpLongContext(t, { method: "sft" });
  const rounds = [{ thought: "a ".repeat(9000), state: "b" }];
  await writeLines(options.data, [...ROWS, { prompt: "a", rounds }]);
  const message = /the example .*rows.jsonl:6.*shorten the examples/;
  await t.throwsAsync(runTraining(options), { message });
});

test.serial("insufficient disk space throws, and save_total_limit avoids it", async (t) => {
  const { options } = await setUpTraining(t, { method: "sft", save_steps: 1 });
  stubMethod(t, fs.promises, "statfs", async () => ({ blocks: 1000, bavail: 25, bsize: 4096 }));
  await t.throwsAsync(runTraining(options), { message: /^6 x [\d.]+ GiB of.*save_total_limit/ });
  t.false(existsSync(options.output_dir));
  t.is((await runTraining({ ...options, save_total_limit: 1 })).steps, 6);
});

test.serial("a run resumes exactly after ENOSPC in the middle of a log line", async (t) => {
  const { options } = await setUpTraining(t, { save_steps: 1, max_steps: 3 });
  const { appendFileSync } = fs;
  let restore;
  const onStep = () => {
    restore = stubMethod(t, fs, "appendFileSync", (file, bytes) => {
      appendFileSync(file, bytes.subarray(0, 9));
      throw createDiskFullError("write");
    });
  };
  await t.throwsAsync(runTraining(options, { onStep }), {
    message: /metrics.jsonl.*The disk is full.*last checkpoint is .*checkpoint-1/s,
  });
  restore();
  await runTraining(options);
  await assertBitExact(t, options);
});

test.serial("a reward error saves the last completed step, and the run resumes", async (t) => {
  const { options } = await setUpTraining(t, { max_steps: 4 });
  let stepCount = 0;
  const executionContext = {
    onStep: () => stepCount++,
    rewardFunction: (sample) => (stepCount < 2 ? rewardFunction(sample) : sample.absent.length),
  };
  await t.throwsAsync(runTraining(options, executionContext), {
    name: "CerlError",
    message: /reward function failed on .*rows.jsonl:\d.*last checkpoint is .*checkpoint-2/s,
  });
  await t.throwsAsync(runTraining(options), { message: /reward has changed.*--allow-changes/s });
  const { trainedSteps, warnings } = await runTraining({ ...options, allow_changes: true });
  t.deepEqual(trainedSteps, [3, 4]);
  t.regex(warnings, /the content of reward has changed/);
  await assertBitExact(t, options);
});

test.serial("an environment error saves the last completed step", async (t) => {
  const { options } = await setUpTraining(t);
  const crash = new Error("tool unavailable");
  let stepCount = 0;
  const respond = () => (stepCount < 2 ? [] : Promise.reject(crash));
  const environment = () => ({ respond, fork: environment });
  const onStep = () => stepCount++;
  await t.throwsAsync(runTraining(options, { environment, onStep }), { is: crash });
  t.deepEqual(await listCheckpoints(options), ["checkpoint-2"]);
});

test.serial("an engine error saves no checkpoint", async (t) => {
  const { options } = await setUpTraining(t);
  const rejectSample = () => Promise.reject(new EngineError("The device failed."));
  const onStep = () => void stubMethod(t, Engine.prototype, "sample", rejectSample);
  await t.throwsAsync(runTraining(options, { onStep }), { message: "The device failed." });
  t.deepEqual(await listCheckpoints(options), []);
});

test.serial("an abort does not wait for a reward that hangs", async (t) => {
  const { root, options } = await setUpTraining(t, { max_steps: 2, reward_timeout: 3600 });
  const controller = new AbortController();
  const abortRun = () => controller.abort(new Error("stopped"));
  let shouldHang = false;
  const executionContext = {
    signal: controller.signal,
    onStep: () => {
      shouldHang = true;
    },
    rewardFunction: (sample) => (shouldHang ? new Promise(abortRun) : rewardFunction(sample)),
  };
  await t.throwsAsync(runTraining(options, executionContext), { message: "stopped" });
  const fixedOptions = { ...options, reward: await writeReward(root), allow_changes: true };
  t.deepEqual((await runTraining(fixedOptions)).trainedSteps, [2]);
  await assertBitExact(t, options);
});

test.serial("three NaN gradients stop the run and preserve its checkpoint", async (t) => {
  const { options } = await setUpTraining(t, { save_total_limit: 1 });
  await stopAfterStep(t, options, 2);
  const restore = stubMethod(t, Engine.prototype, "computeGradientNorm", async () => Number.NaN);
  await t.throwsAsync(runTraining(options), {
    name: "CerlError",
    message: /not finite in 3 consecutive updates.*last checkpoint is .*checkpoint-2/s,
  });
  t.like((await readLog(options, "metrics.jsonl")).at(-1), { step: 4, skipped_updates: 2 });
  t.deepEqual(await listCheckpoints(options), ["checkpoint-2"]);
  restore();
  await runTraining(options);
  await assertBitExact(t, options);
});

test.serial("access tokens do not appear in output files or error messages", async (t) => {
  const secrets = ["inline-1234", "in-url-5678", "in-query-9012", "in-environment-3456"];
  process.env.JUDGE_API_KEY = secrets[3];
  t.teardown(() => delete process.env.JUDGE_API_KEY);
  const { root, options } = await setUpTraining(t, {
    max_steps: 2,
    batch_size: 1,
    num_generations: 2,
  });
  const script = join(root, "judge.sh");
  await writeFile(script, "echo 0.5");
  const url = `https://me:${secrets[1]}@judge.invalid/?token=${secrets[2]}`;
  options.reward_command = `MY_TOKEN=${secrets[0]} sh ${script} '${url}'`;
  await stopAfterStep(t, options, 1);

  await writeFile(script, 'echo "rejected $MY_TOKEN $1 $JUDGE_API_KEY" >&2; exit 1');
  const extended = { ...options, max_steps: 50 };
  const crash = await t.throwsAsync(runTraining(extended), { message: /rejected/ });
  const changed = runTraining({ ...options, reward_command: `${options.reward_command} again` });
  const texts = [inspect(crash), inspect(await t.throwsAsync(changed, { message: /again/ }))];
  for (const name of await readdir(options.output_dir, { recursive: true })) {
    const path = join(options.output_dir, name);
    if ((await stat(path)).isFile()) texts.push(await readFile(path, "latin1"));
  }
  for (const secret of secrets) t.false(texts.join().includes(secret), secret);
});
