// Interleaves runs with and without a LoRA adapter: node dist/bench/lora.js [MODEL RANK GIB]
import { openBenchmarkModel } from "../lib/bench/benchmark-model.js";
import {
  computeMedian,
  createDecodeWorkload,
  createPrefillWorkload,
  createTrainingWorkload,
  type Workload,
} from "../lib/bench/workloads.js";
import { Engine } from "../lib/engine/engine.js";
import { deviceOptions } from "../lib/options/engine.js";
import { loraOptions } from "../lib/options/lora.js";
import { parseOptions } from "../lib/options/parse.js";
import { configureAdapter } from "../lib/train/lora.js";
import { measureInterleaved } from "./interleave.js";
import type { Candidate } from "./workload-spec.js";

const RUN_COUNT = 5;
const WORKLOAD_FACTORIES: Record<string, (engine: Engine) => Workload> = {
  "decode 32 samples": (engine) =>
    createDecodeWorkload(engine, { samples: 32, promptTokens: 256, newTokens: 16 }),
  "decode one sequence": (engine) =>
    createDecodeWorkload(engine, { samples: 1, promptTokens: 16, newTokens: 16 }),
  "prefill 256 tokens": (engine) => createPrefillWorkload(engine, { promptTokens: 256 }),
  "forward and backward": (engine) => createTrainingWorkload(engine, { sequences: 1, tokens: 512 }),
};

const [name = "SmolLM2-135M", rank = "16", memoryGib = "6"] = process.argv.slice(2);
const model = await openBenchmarkModel(name);
const adapterOptions = parseOptions(loraOptions, { lora_r: Number(rank) });
// Two engines share the device, so each needs an explicit memory_gb.
const options = parseOptions(deviceOptions, { memory_gb: Number(memoryGib) });
await using fullEngine = await Engine.open(model, options, { optimizer: true });
const loraModel = await configureAdapter(model, model, adapterOptions);
await using loraEngine = await Engine.open(loraModel, options, { optimizer: true });

const { dtype, device } = fullEngine;
console.log(`${name}, rank ${rank}, ${dtype} on ${device.info.name}. Tokens per second:`);
for (const [label, createWorkload] of Object.entries(WORKLOAD_FACTORIES)) {
  const createCandidate = (name: string, engine: Engine): Candidate => {
    const warmUp = createWorkload(engine);
    return { name, setting: "", warmUp, run: async () => (await warmUp()).tokensPerSecond };
  };
  const candidates = [createCandidate("without", fullEngine), createCandidate("with", loraEngine)];
  const [baseRanking, adapted] = await measureInterleaved(candidates, RUN_COUNT);
  const ratio = computeMedian(
    adapted.runs.map((rate, runIndex) => rate / baseRanking.runs[runIndex]),
  );
  const rates = [baseRanking, adapted].map(({ median, name }) => `${median.toFixed(0)} ${name}`);
  console.log(`${label}: ${rates.join(", ")}, ratio ${ratio.toFixed(2)}`);
}
