import { closeSync, openSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { formatKernelTable, parseTraceRecord } from "../../dist/bench/kernel-table.js";
import { formatSummary } from "../../dist/scripts/offline-summary.js";
import { runWithTimeout } from "../../dist/scripts/timed-process.js";
import { createTempDirectory } from "../support/cli.js";

async function runScript(t, seconds, code) {
  const path = join(await createTempDirectory(t), "log");
  const log = openSync(path, "w");
  const outcome = await runWithTimeout(seconds, [process.execPath, "-e", code], {
    output: log,
    log,
  });
  closeSync(log);
  return { outcome, output: readFileSync(path, "utf8") };
}

/** A killed process remains in /proc as a zombie until its parent reaps it. */
function isRunning(pid) {
  try {
    return !/\) [ZX] /.test(readFileSync(`/proc/${pid}/stat`, "utf8"));
  } catch {
    return false;
  }
}

test("a step that ignores SIGTERM is killed at its timeout", async (t) => {
  const code = 'process.on("SIGTERM", () => {}); setInterval(() => {}, 1000)';
  t.is((await runScript(t, 0.2, code)).outcome, "out of time");
});

test("a failed step's output is logged, and its child processes are killed", async (t) => {
  const code = 'console.log(String(child_process.spawn("sleep", ["3600"]).pid)); process.exit(1)';
  const { outcome, output } = await runScript(t, 600, code);
  t.is(outcome, "failed");
  t.regex(output, /^\d+\n$/);
  t.timeout(60_000);
  while (isRunning(Number(output))) await new Promise(setImmediate);
});

test("the kernel table attributes overlapping time to the earlier kernel", (t) => {
  const records = [
    "1000 5000 1 outside_the_window",
    "1000000 1400000 8 _ZN4cerl4cuda39_GLOBAL__N__1f_7_norm_cu_a110normKernelIfEEvNS_4NormE",
    "1300000 1500000 132 nvjet_gemm",
    "1600000 1800000 8 _ZN4cerl4cuda39_GLOBAL__N__1f_7_norm_cu_a110normKernelIfEEvNS_4NormE",
  ].map(parseTraceRecord);
  const window = { name: "Decode", stepCount: 2, startMicroseconds: 1000, endMicroseconds: 2000 };
  const lines = formatKernelTable(window, records).split("\n");
  t.is(lines[0], "### Decode: 0.500 ms per step, GPU busy 70.0%");
  t.deepEqual(lines.slice(4, -1), [
    "| normKernel | 8 | 1.0 | 300.0 | 60.0% |",
    "| nvjet_gemm | 132 | 0.5 | 100.0 | 10.0% |",
  ]);
});

test("the summary reports completed steps, and marks a truncated one as not measured", async (t) => {
  const directory = await createTempDirectory(t);
  const time = { decode: 7, prefill: 0.8, erasure: 0.2, typescript: 0.5 };
  const results = [{ seconds: 10, time }];
  writeFileSync(join(directory, "reference-step.json"), JSON.stringify({ results }));
  writeFileSync(join(directory, "flat-step.json"), '{"results":');
  writeFileSync(join(directory, "peer.json"), '{"seconds": 25}');
  const summary = formatSummary(directory);
  t.regex(summary, /Reference step, s \| 10 /);
  t.regex(summary, /TypeScript, % of a step \| 5 /);
  t.regex(summary, /Erasure, % of rollout \| 2\.5 /);
  t.regex(summary, /without sharing, times as long \| not measured/);
  t.regex(summary, /peer, times as long \| 2\.5 /);
});
