import { execFile } from "node:child_process";
import { join } from "node:path";
import { promisify } from "node:util";
import test from "ava";
import { hashUninterruptedRun, setUpTraining, stopAfterStep } from "../resume/runs.js";

const TRIALS = 150;
const execute = promisify(execFile);

test("a failure of any allocation in a step loses no data and leaks no memory", async (t) => {
  const { root, options } = await setUpTraining(t, { max_steps: 2, save_total_limit: 1 });
  const shim = join(root, "faults.node");
  const flags = [
    "-std=c++23",
    "-O1",
    "-shared",
    "-fPIC",
    "-Inode_modules/node-api-headers/include",
  ];
  await execute(process.env.CXX ?? "c++", [
    ...flags,
    "test/resume/allocation-faults.cc",
    "-o",
    shim,
  ]);
  await stopAfterStep(t, { ...options, output_dir: `${options.output_dir}-step-1` }, 1);
  const expected = await hashUninterruptedRun(options);

  const script = ["test/resume/allocation-trials.js", JSON.stringify(options), TRIALS];
  const env = { ...process.env, LD_PRELOAD: shim };
  const { stdout } = await execute(process.execPath, ["--expose-gc", ...script], { env });
  const [uninterrupted, ...trials] = stdout.trimEnd().split("\n").map(JSON.parse);
  t.is(trials.length, TRIALS);
  t.is(uninterrupted.liveMemory.mappedBytes, 0);
  for (const { failureIndex, error, trainedSteps, hashes, liveMemory } of trials) {
    const label = `allocation ${failureIndex} of ${uninterrupted.allocations}: ${error}`;
    t.regex(
      error ?? "",
      /^CerlError: .*out of memory.*memory_gb.*last checkpoint is .*checkpoint-1/s,
      label,
    );
    t.deepEqual(
      { trainedSteps, hashes, liveMemory },
      { trainedSteps: [2], hashes: expected, liveMemory: uninterrupted.liveMemory },
      label,
    );
  }
  t.log(`${TRIALS} of ${uninterrupted.allocations} allocations`);
});
