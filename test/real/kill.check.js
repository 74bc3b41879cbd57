import { existsSync, statSync } from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import test from "ava";
import { Random } from "../../dist/lib/common/random.js";
import {
  hashOutput,
  hashUninterruptedRun,
  listCheckpoints,
  readLog,
  setUpTraining,
  startCli,
  writeReward,
} from "../resume/runs.js";
import { isRunning } from "../support/cli.js";

const KILLS = 20;
/** Slightly more than the file operations of one save. */
const SAVE_OPERATIONS = 90;

/** Kills after the log is truncated and has grown again, regardless of the machine's speed. */
async function killWhileTraining(options, random) {
  const { child, ended } = startCli(options);
  const path = join(options.output_dir, "timings.jsonl");
  const getLogSize = () => (existsSync(path) ? statSync(path).size : 0);
  let growths = 1 + random.nextInt(7);
  for (let last = getLogSize(); growths > 0 && isRunning(child); await setTimeout(1)) {
    const now = getLogSize();
    if (now > last) growths--;
    last = now;
  }
  await setTimeout(random.nextInt(10));
  child.kill("SIGKILL");
  return ended;
}

function killInSave(options, random) {
  const nodeFlags = ["--import", "./test/resume/kill-in-save.js"];
  return startCli(options, {
    nodeFlags,
    env: { KILL_OPERATION_INDEX: random.nextInt(SAVE_OPERATIONS) },
  }).ended;
}

test("a run killed 20 times equals an uninterrupted run", async (t) => {
  const { root, options } = await setUpTraining(t, {
    dtype: "bfloat16",
    lr_scheduler_type: "cosine",
    max_steps: 100,
    save_steps: 3,
    save_total_limit: 1,
    eval_steps: 4,
    eval_limit: 2,
  });
  options.reward = await writeReward(root);
  options.replay_data = options.data;
  const random = new Random(1, "kills");
  const savedSteps = [];
  let partialCount = 0;
  for (let kill = 0; kill < KILLS; kill++) {
    const { signal, stderr } = await (kill % 2 ? killInSave : killWhileTraining)(options, random);
    t.is(signal, "SIGKILL", stderr);
    t.notRegex(stderr, /corrupt/);
    const checkpoints = await listCheckpoints(options);
    partialCount += Number(checkpoints.includes(".checkpoint.partial"));
    savedSteps.push(Math.max(0, ...checkpoints.map((name) => Number(/\d+$/.exec(name)))));
  }
  t.true(savedSteps.every((step, index) => step >= (savedSteps[index - 1] ?? 0)));
  t.true(partialCount >= 5 && new Set(savedSteps).size >= 4);
  t.log(`${partialCount} kills left a half-written checkpoint; saved steps: ${savedSteps}`);

  t.like(await startCli(options).ended, { code: 0 });
  t.deepEqual(await hashOutput(options), await hashUninterruptedRun(options));
  t.is((await readLog(options, "timings.jsonl")).length, options.max_steps);
  t.deepEqual(await listCheckpoints(options), ["checkpoint-100"]);
});
