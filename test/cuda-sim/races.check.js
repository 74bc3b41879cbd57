import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { readdirSync, readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import test from "ava";

const PROBE = fileURLToPath(new URL("../cuda/probe.js", import.meta.url));
const KERNEL_DIRECTORY = new URL("../../cuda/", import.meta.url);
const ORDERS = ["forward", "backward", "random:2", "random:3"];
/** A race can cause an infinite loop. */
const TIMEOUT_MS = 120_000;
const SIMULATOR_DIAGNOSTIC = /CUDA failed in .+ \(block \d+\)/;

/** The probe workload that executes each file's barriers. */
const WORKLOADS = {
  "loss.cu": "rows",
  "paged_attention.cu": "paged",
  "reduce.cuh": "rows",
  "rows.cu": "rows",
  "sampler.cu": "sampler",
  "small_linear.cu": "small-batch",
  "tree_attention_backward.cu": "tree",
  "tree_spans.cuh": "tree",
};

/** Returns the digest of each of `workloads`, by name. An empty list runs all of them. */
async function runProbe(workloads, order, skippedLocation = "") {
  const env = {
    ...process.env,
    CERL_SIM_ORDER: order,
    ...(skippedLocation && { CERL_SIM_SKIP: skippedLocation }),
  };
  const options = { env, timeout: TIMEOUT_MS };
  const { stdout } = await promisify(execFile)(process.execPath, [PROBE, ...workloads], options);
  assert.match(stdout, /^(\S+ [0-9a-f]{64}\n)+$/);
  return Object.fromEntries(
    stdout
      .trim()
      .split("\n")
      .map((line) => line.split(" ")),
  );
}

const expected = await runProbe([], ORDERS[0]);

for (const order of ORDERS.slice(1)) {
  test.serial(`thread order ${order} is bitwise equal to ${ORDERS[0]}`, async (t) => {
    t.deepEqual(await runProbe([], order), expected);
  });
}

/** True on a different digest or a simulator diagnostic. Any other probe failure is thrown. */
async function isRaceDetected(workload, location) {
  for (const order of ORDERS) {
    try {
      if ((await runProbe([workload], order, location))[workload] !== expected[workload])
        return true;
    } catch (error) {
      if (SIMULATOR_DIAGNOSTIC.test(error.stderr)) return true;
      throw error;
    }
  }
  return false;
}

test.serial("skipping a line without a barrier leaves every digest unchanged", async (t) => {
  for (const workload of new Set(Object.values(WORKLOADS))) {
    const digests = await runProbe([workload], ORDERS[1], "reduce.cuh:1");
    t.deepEqual(digests, { [workload]: expected[workload] });
  }
});

for (const file of readdirSync(KERNEL_DIRECTORY).filter((name) => /\.cuh?$/.test(name))) {
  const lines = readFileSync(new URL(file, KERNEL_DIRECTORY), "utf8").split("\n");
  for (const [index, line] of lines.entries()) {
    if (!/^\s*(__syncthreads|waitForCopies)\(\);/.test(line)) continue;
    const location = `${file}:${index + 1}`;
    test.serial(`skipping ${line.trim()} at ${location} is detected as a race`, async (t) => {
      t.true(file in WORKLOADS, `Add ${file} to WORKLOADS.`);
      t.true(await isRaceDetected(WORKLOADS[file], location));
    });
  }
}
