import { existsSync, statSync } from "node:fs";
import { constants } from "node:os";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import test from "ava";
import { isRunning } from "../support/cli.js";
import {
  assertBitExact,
  listCheckpoints,
  readLog,
  runTraining,
  setUpTraining,
  startCli,
} from "./runs.js";

/** Starts a run of 1e6 steps, and returns once it has logged the first. */
async function startLongRun(t, overrides) {
  const longRun = { method: "sft", lr_scheduler_type: "constant", max_steps: 1e6, save_steps: 1e6 };
  const { options } = await setUpTraining(t, { ...longRun, ...overrides });
  const cli = startCli(options);
  t.teardown(() => cli.child.kill("SIGKILL"));
  const metrics = join(options.output_dir, "metrics.jsonl");
  while (isRunning(cli.child) && !(existsSync(metrics) && statSync(metrics).size > 0)) {
    await setTimeout(10);
  }
  return { ...cli, options };
}

async function assertResumes(t, options, steps) {
  const longer = { ...options, max_steps: steps + 2 };
  const { trainedSteps } = await runTraining(longer, { rewardFunction: undefined });
  await assertBitExact(t, longer);
  return trainedSteps;
}

for (const signal of ["SIGINT", "SIGTERM"]) {
  test.serial(`${signal} saves the last completed step and exits`, async (t) => {
    const { child, ended, options } = await startLongRun(t);
    child.kill(signal);
    const { code, stderr } = await ended;
    const { length: steps } = await readLog(options, "metrics.jsonl");
    t.is(code, 128 + constants.signals[signal]);
    t.regex(
      stderr,
      new RegExp(`checkpoint is .*checkpoint-${steps}\\..*Stopped by ${signal}`, "s"),
    );
    t.deepEqual(await listCheckpoints(options), [`checkpoint-${steps}`]);
    t.deepEqual(await assertResumes(t, options, steps), [steps + 1, steps + 2]);
  });
}

test.serial("a running process holds the lock, and a killed process does not", async (t) => {
  const { child, ended, options } = await startLongRun(t, { save_steps: 1, save_total_limit: 1 });
  await t.throwsAsync(runTraining(options), {
    message: new RegExp(`in use by process ${child.pid} `),
  });
  child.kill("SIGKILL");
  await ended;
  t.true(existsSync(join(options.output_dir, ".lock")));
  const { length: steps } = await readLog(options, "metrics.jsonl");
  await assertResumes(t, { ...options, save_steps: 1e6 }, steps);
});
