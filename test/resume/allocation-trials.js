// Usage: node --expose-gc allocation-trials.js OPTIONS TRIALS, with allocation-faults.cc preloaded.
// Prints the result of each trial, in which one allocation of step 2 or its checkpoint fails.
import { cp, rm } from "node:fs/promises";
import { createRequire } from "node:module";
import { setImmediate } from "node:timers/promises";
import { Random } from "../../dist/lib/common/random.js";
import { Engine } from "../../dist/lib/engine/engine.js";
import { hashOutput, runTraining } from "./runs.js";

const NO_FAILURE = -1;
const { clearCache } = Engine.prototype;
const faults = createRequire(import.meta.url)(process.env.LD_PRELOAD);
const options = JSON.parse(process.argv[2]);

async function measureLiveMemory() {
  for (let attempt = 0; attempt < 3; attempt++) {
    globalThis.gc();
    await setImmediate();
  }
  return faults.getLiveMemory();
}

async function runTrial(failureIndex) {
  await rm(options.output_dir, { recursive: true, force: true });
  await cp(`${options.output_dir}-step-1`, options.output_dir, { recursive: true });
  // `clearCache` is the first engine call of a step.
  Engine.prototype.clearCache = function () {
    Engine.prototype.clearCache = clearCache;
    faults.setFailureIndex(failureIndex);
    return this.clearCache();
  };
  let allocations;
  const onStep = () => {
    allocations = faults.setFailureIndex(NO_FAILURE);
  };
  const error = await runTraining(options, { onStep }).then(
    () => undefined,
    ({ name, message }) => `${name}: ${message}`,
  );
  faults.setFailureIndex(NO_FAILURE);
  const { trainedSteps } = await runTraining(options);
  const hashes = await hashOutput(options);
  return {
    failureIndex,
    allocations,
    error,
    trainedSteps,
    hashes,
    liveMemory: await measureLiveMemory(),
  };
}

const baseline = await runTrial(NO_FAILURE);
console.log(JSON.stringify(baseline));
const indices = Array.from({ length: baseline.allocations }, (_, index) => index);
for (const failureIndex of new Random(1, "allocations")
  .toShuffled(indices)
  .slice(0, process.argv[3])) {
  console.log(JSON.stringify(await runTrial(failureIndex)));
}
