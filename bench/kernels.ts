// Prints the GPU time per kernel of decode, prefill and training, as Markdown.
// The trace is complete only at process exit, so the workloads run in a child process.
import { execFileSync } from "node:child_process";
import { existsSync } from "node:fs";
import { mkdtempDisposable, open } from "node:fs/promises";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { parseArgs } from "node:util";
import { getBuiltAddonPath } from "../lib/addon/locate.js";
import { openBenchmarkModel } from "../lib/bench/benchmark-model.js";
import {
  createDecodeWorkload,
  createPrefillWorkload,
  createTrainingWorkload,
  type Workload,
} from "../lib/bench/workloads.js";
import { Engine } from "../lib/engine/engine.js";
import { formatKernelTable, parseTraceRecord, type TraceWindow } from "./kernel-table.js";

const TRACE_LIBRARY = join(dirname(getBuiltAddonPath("cuda")), "kernel_trace.so");
const DECODE_STEP_COUNT = 48;
/** Prompt count, samples per prompt and prompt length. */
const DECODE_SIZES = [
  [1, 1, 1024],
  [8, 4, 1024],
  [64, 1, 640],
  [64, 8, 1024],
  [256, 1, 768],
];

const { values } = parseArgs({ options: { model: { type: "string", default: "Qwen3-1.7B" } } });

async function runWorkloads(): Promise<TraceWindow[]> {
  const options = { device: "cuda", dtype: "bfloat16" } as const;
  const model = await openBenchmarkModel(values.model);
  await using engine = await Engine.open(model, options, { optimizer: true });
  const prefillWorkload = createPrefillWorkload(engine, { prompts: 16, promptTokens: 1024 });
  const trainingWorkload = createTrainingWorkload(engine, { sequences: 16, tokens: 1024 });
  const newTokens = DECODE_STEP_COUNT;
  const workloads: [name: string, stepCount: number, Workload][] = [
    ...DECODE_SIZES.map(([prompts, samples, promptTokens]): [string, number, Workload] => [
      `Decode, ${prompts} prompts of ${promptTokens} tokens x ${samples} samples`,
      newTokens,
      createDecodeWorkload(engine, { prompts, samples, promptTokens, newTokens }),
    ]),
    ["Prefill, 16 x 1024 tokens", 1, prefillWorkload],
    ["Training, 16 x 1024 tokens", 1, trainingWorkload],
  ];
  const windows: TraceWindow[] = [];
  for (const [name, stepCount, workload] of workloads) {
    await workload();
    const { seconds } = await workload();
    const endMicroseconds = 1000 * (performance.timeOrigin + performance.now());
    const startMicroseconds = endMicroseconds - 1e6 * seconds;
    windows.push({ name, stepCount, startMicroseconds, endMicroseconds });
  }
  return windows;
}

async function printTables(): Promise<void> {
  if (!existsSync(TRACE_LIBRARY)) {
    throw new Error(`${TRACE_LIBRARY} is missing. \`npm run build:cuda\` builds it, with CUPTI.`);
  }
  await using directory = await mkdtempDisposable(join(tmpdir(), "cerl-trace-"));
  const tracePath = join(directory.path, "trace");
  const output = execFileSync(process.execPath, process.argv.slice(1), {
    env: { ...process.env, CUDA_INJECTION64_PATH: TRACE_LIBRARY, CERL_KERNEL_TRACE: tracePath },
    encoding: "utf8",
  });
  const windows: TraceWindow[] = JSON.parse(output);
  await using traceFile = await open(tracePath);
  const records = await Array.fromAsync(traceFile.readLines(), parseTraceRecord);
  for (const window of windows) console.log(formatKernelTable(window, records));
}

if (process.env.CERL_KERNEL_TRACE) console.log(JSON.stringify(await runWorkloads()));
else await printTables();
