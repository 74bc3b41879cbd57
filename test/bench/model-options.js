import { join } from "node:path";
import { createTempDirectory, saveModel } from "../support/cli.js";
import { createTinyModel } from "../support/engine.js";

/** Options for a tiny model on disk. One token in ten is a tag or ends an answer. */
export async function createTinyModelOptions(t, options) {
  const source = await createTinyModel(options);
  const model = join(await createTempDirectory(t), "model");
  await saveModel(model, source);
  return { model, device: "cpu", dtype: "float32", threads: 1, memory_gb: 0.1 };
}

/** Fixed machine limits, so that the tests do not measure them. */
export const LIMITS = { limit_gbps: 10, limit_gflops: 100 };
