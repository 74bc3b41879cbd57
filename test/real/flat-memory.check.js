import { readdirSync } from "node:fs";
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import test from "ava";
import { runTraining, setUpTraining } from "../resume/runs.js";

const STEPS = 2000;
/** By this step, JIT compilation has finished and every buffer has its final size. */
const WARM_STEP = 500;
const MEBIBYTE = 2 ** 20;
const MAX_GROWTH = { heapUsed: MEBIBYTE, external: MEBIBYTE, rss: 16 * MEBIBYTE, files: 0 };
/** Only a last-resort collection makes V8 unmap its pool of free pages, which `rss` includes. */
const GC_OPTIONS = { type: "major", execution: "sync", flavor: "last-resort" };

setFlagsFromString("--expose-gc");
const collectGarbage = runInNewContext("gc");

function measureUsage() {
  collectGarbage(GC_OPTIONS);
  collectGarbage(GC_OPTIONS);
  return { ...process.memoryUsage(), files: readdirSync("/dev/fd").length };
}

test("memory stays flat over 2,000 steps, with saves and evaluations", async (t) => {
  const { options } = await setUpTraining(t, {
    max_steps: STEPS,
    learning_rate: 1e-5,
    save_steps: 100,
    save_total_limit: 1,
    eval_steps: 100,
  });
  const usages = [];
  await runTraining(options, {
    signal: new AbortController().signal,
    onStep: ({ step }) => step % WARM_STEP === 0 && usages.push(measureUsage()),
  });
  for (const [name, maxGrowth] of Object.entries(MAX_GROWTH)) {
    const values = usages.map((usage) => usage[name]);
    t.log(`${name} every ${WARM_STEP} steps: ${values.join(", ")}`);
    t.true(values.at(-1) - values[0] <= maxGrowth, name);
  }
});
