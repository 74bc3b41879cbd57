// One step that fills the pool and the workspace, in a separate process. Prints its peak memory.
import { Engine } from "../../dist/lib/engine/engine.js";
import { openModel } from "../../dist/lib/models/open.js";
import { configureAdapter } from "../../dist/lib/train/lora.js";
import { createContext, createRandomIds, createRequest } from "../support/engine.js";
import { createSample, createTrainer } from "../support/training.js";

const KIBIBYTE = 1024;

const { model: name, memory_gb, ...lora } = JSON.parse(process.argv[2]);
const opened = await openModel(name);
const model = await configureAdapter(opened, opened, lora);
const before = process.memoryUsage.rss();

const options = { device: "cpu", dtype: "bfloat16", threads: 1, memory_gb };
const engine = await Engine.open(model, options, { optimizer: true, reference: true });
const { maxNumBatchedTokens, maxNumSeqs, keptPassRows, fixedBytes, poolBytes } = engine.plan;
const prompt = createContext(createRandomIds(maxNumBatchedTokens, 1));
await Promise.all(
  Array.from({ length: maxNumSeqs }, (_, seed) =>
    engine.sample(createRequest(prompt, { seed, maxTokens: 1 })),
  ),
);
const ids = createRandomIds(keptPassRows, 2);
const policy = { supervised: false, logprobs: ids.map(() => -5) };
await createTrainer(engine, { beta: 0.1 }).trainStep(
  [createSample(createContext([1]), ids, policy)],
  1e-6,
);
await engine.close();

const peak = process.resourceUsage().maxRSS * KIBIBYTE;
console.log(JSON.stringify({ planned: fixedBytes + poolBytes, before, peak, rows: keptPassRows }));
