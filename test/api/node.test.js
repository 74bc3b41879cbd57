import { execFile } from "node:child_process";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { setImmediate } from "node:timers/promises";
import { promisify } from "node:util";
import { Worker } from "node:worker_threads";
import test from "ava";
import { diagnose, loadModel, loadTrainer } from "../../dist/lib/index.js";
import { expectedError } from "../models/directories.js";
import { ENGINE, loadTiny, saveTinyModel } from "./models.js";

const CHILD = join(import.meta.dirname, "child.js");
const LONG_REPLY = { max_thought_tokens: 3000, temperature: 0 };

/** Counts the sequential timer and file-read pairs that complete while `work` is pending. */
async function countLoopIterations(work) {
  let isRunning = true;
  const result = work.finally(() => {
    isRunning = false;
  });
  let iterationCount = 0;
  for (; isRunning; iterationCount++) {
    await new Promise((resolve) => setTimeout(resolve, 0));
    await readFile(CHILD);
  }
  return { turns: iterationCount, result: await result };
}

test.serial("timers and file reads run during load, prefill, decode and training", async (t) => {
  const model = await saveTinyModel(t, { hidden_size: 256, intermediate_size: 2048 });
  const loadResult = await countLoopIterations(
    loadTrainer({ model, ...ENGINE, memory_gb: 0.5, beta: 0 }),
  );
  const trainer = loadResult.result;
  t.teardown(() => trainer.close());
  const prompt = "w1 ".repeat(1000);
  const stages = {
    load: loadResult,
    prefill: await countLoopIterations(trainer.generate(prompt, { max_tokens: 1 })),
    decode: await countLoopIterations(trainer.generate(prompt, { ...LONG_REPLY, max_tokens: 100 })),
    training: await countLoopIterations(
      trainer.step([{ prompt, rounds: [{ thought: "", state: "" }] }]),
    ),
  };
  for (const [stage, { turns: iterationCount }] of Object.entries(stages))
    t.true(iterationCount > 2, `${stage}: ${iterationCount}`);
});

test("a break or an abort frees the pages within two steps", async (t) => {
  const model = await loadTiny(t, LONG_REPLY);
  let sampled;
  for await (const _ of model.stream("w1")) {
    t.true(model.stats.active_pages > 0);
    sampled = model.stats.sampled_tokens;
    break;
  }
  t.is(model.stats.active_pages, 0);
  t.true(model.stats.sampled_tokens - sampled <= 2);

  const controller = new AbortController();
  const events = model.stream("w1", { signal: controller.signal });
  await events.next();
  controller.abort(new Error("aborted"));
  sampled = model.stats.sampled_tokens;
  await t.throwsAsync(Array.fromAsync(events), { message: "aborted" });
  t.like(model.stats, { active_pages: 0, cached_pages: 1 });
  t.true(model.stats.sampled_tokens - sampled <= 2);
  await t.throwsAsync(model.generate("w1", { signal: controller.signal }), { message: "aborted" });
});

/** Returns the steps per native call when `action` runs at the start of a 16-step call. */
async function measureSteps(model, action) {
  const controller = new AbortController();
  const reply = model.generate("w1", { signal: controller.signal }).catch((error) => error);
  const waitForCall = async () => {
    const initialTokenCount = model.stats.sampled_tokens;
    while (model.stats.sampled_tokens === initialTokenCount) await setImmediate();
    return model.stats.sampled_tokens - initialTokenCount;
  };
  const calls = [await waitForCall(), await waitForCall()];
  await setImmediate();
  const pendingAction = action(controller);
  calls.push(await waitForCall());
  controller.abort(new Error("aborted"));
  await pendingAction;
  return { calls, error: await reply };
}

for (const [scenario, action] of Object.entries({
  "an abort": (_, controller) => controller.abort(new Error("aborted")),
  "a new stream": (model) => Array.fromAsync(model.stream({ raw: [5] }, { max_tokens: 1 })),
})) {
  test.serial(`${scenario} interrupts a 16-step native call within two steps`, async (t) => {
    const directory = await saveTinyModel(t, { hidden_size: 256, intermediate_size: 8192 });
    const model = await loadModel({ model: directory, ...ENGINE, memory_gb: 0.5, ...LONG_REPLY });
    t.teardown(() => model.close());
    // The engine thread may run ahead of this one, so one early stop in 20 attempts passes.
    const steps = [];
    do {
      const { calls, error } = await measureSteps(model, (controller) => action(model, controller));
      t.deepEqual([calls[1], error.message, model.stats.active_pages], [16, "aborted", 0]);
      steps.push(calls[2]);
    } while (steps.at(-1) > 2 && steps.length < 20);
    t.true(steps.at(-1) <= 2, `${steps}`);
  });
}

test("close rejects pending requests, and subsequent calls throw", async (t) => {
  const model = await loadTiny(t, LONG_REPLY);
  const events = model.stream("w1");
  await events.next();
  await model[Symbol.asyncDispose]();
  await t.throwsAsync(Array.fromAsync(events), expectedError(/closed/));
  await t.throwsAsync(model.generate("w1"), expectedError(/closed/));
  await t.throwsAsync(model.score("w1", "w2"), expectedError(/closed/));
  await t.throwsAsync(model.conversation().send("w1"), expectedError(/closed/));
});

for (const scenario of ["never closes", "closes twice", "exits in mid-stream"]) {
  test(`a program that ${scenario} exits with code 0`, async (t) => {
    const pendingExit = promisify(execFile)(process.execPath, [
      CHILD,
      await saveTinyModel(t),
      scenario,
    ]);
    t.is((await pendingExit).stderr, "");
  });
}

test("workers run sequentially and concurrently, and terminating one affects no other", async (t) => {
  const directory = await saveTinyModel(t);
  const startWorker = (scenario) => new Worker(CHILD, { workerData: [directory, scenario] });
  const joinWorker = async (worker) =>
    (await Promise.all([once(worker, "message"), once(worker, "exit")])).flat();
  for (let i = 0; i < 3; i++) t.deepEqual(await joinWorker(startWorker("never closes")), [5, 0]);

  const loopingWorker = startWorker("runs forever");
  const pendingResult = joinWorker(startWorker("closes twice"));
  const model = await loadTiny(t);
  await once(loopingWorker, "message");
  const [reply] = await Promise.all([
    model.generate("w1", { max_tokens: 5 }),
    loopingWorker.terminate(),
  ]);
  t.is(reply.usage.completion_tokens, 5);
  t.deepEqual(await pendingResult, [5, 0]);
});

const hasGpu = diagnose().devices.some(({ kind, available }) => kind === "cuda" && available);

(hasGpu ? test.skip : test)("device cuda without a GPU throws with the cause", async (t) => {
  const pendingModel = loadModel({ model: await saveTinyModel(t), device: "cuda" });
  await t.throwsAsync(
    pendingModel,
    expectedError(/cuda back end.*(not built|driver|libcu|device)/s),
  );
});
