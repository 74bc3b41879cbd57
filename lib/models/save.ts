import { mkdir, readdir } from "node:fs/promises";
import { join } from "node:path";
import type { Dtype } from "../addon/types.js";
import { CerlError, getErrorMessage } from "../common/errors.js";
import { formatConfig } from "../common/json.js";
import { writeFileAtomic } from "../common/write-file.js";
import {
  ADAPTED_CONFIG,
  ADAPTER_CONFIG,
  ADAPTER_WEIGHTS,
  CONFIG,
  GENERATION_CONFIG,
  parseConfigFile,
  WEIGHT_INDEX,
  WEIGHTS,
} from "../hub/files.js";
import { createPeftConfig } from "./peft.js";
import { addBothRopeFormats } from "./rope.js";
import { writeSafetensors } from "./safetensors.js";
import { countBytes } from "./tensor.js";
import type { ModelSource, Tensor, Tensors } from "./types.js";

const DEFAULT_SHARD_BYTES = 5e9;
const SHARD_DIGIT_COUNT = 5;

interface WriteModelOptions {
  tensors: Tensors;
  /** The compute dtype, which the config records. Each tensor is stored in `Tensor.dtype`. */
  dtype: Dtype;
  /** The maximum shard size. A larger tensor gets a separate shard. */
  shardBytes?: number;
}

function splitIntoShards(tensors: Tensors, maxBytes: number): Tensors[] {
  const shards = [new Map<string, Tensor>()];
  let shardSize = 0;
  for (const [name, tensor] of tensors) {
    if (shardSize > 0 && shardSize + countBytes(tensor) > maxBytes) {
      shards.push(new Map());
      shardSize = 0;
    }
    shards[shards.length - 1].set(name, tensor);
    shardSize += countBytes(tensor);
  }
  return shards;
}

async function writeWeights(directory: string, tensors: Tensors, shardBytes: number) {
  const shards = splitIntoShards(tensors, shardBytes);
  if (shards.length === 1) return writeSafetensors(join(directory, WEIGHTS), tensors);
  const padNumber = (number: number): string => String(number).padStart(SHARD_DIGIT_COUNT, "0");
  const weightMap: Record<string, string> = {};
  for (const [index, shard] of shards.entries()) {
    const fileName = `model-${padNumber(index + 1)}-of-${padNumber(shards.length)}.safetensors`;
    await writeSafetensors(join(directory, fileName), shard);
    for (const name of shard.keys()) weightMap[name] = fileName;
  }
  const totalBytes = tensors.values().reduce((sum, tensor) => sum + countBytes(tensor), 0);
  const index = { metadata: { total_size: totalBytes }, weight_map: weightMap };
  await writeFileAtomic(join(directory, WEIGHT_INDEX), formatConfig(index));
}

async function checkHasNoModel(directory: string): Promise<void> {
  const entries = await mkdir(directory, { recursive: true })
    .then(() => readdir(directory))
    .catch((cause: unknown) => {
      throw new CerlError(`Cannot write to ${directory}: ${getErrorMessage(cause)}`, { cause });
    });
  if ([CONFIG, WEIGHTS, WEIGHT_INDEX, ADAPTER_CONFIG].some((name) => entries.includes(name))) {
    throw new CerlError(
      `${directory} already contains a model. Choose another directory, or remove it.`,
    );
  }
}

/** The last entry is config.json, or adapter_config.json for a model with an adapter. */
function createMetadataFiles(model: ModelSource, dtype: Dtype): Map<string, string> {
  const { adapter, stopTokenIds } = model;
  const config = addBothRopeFormats(parseConfigFile(model, CONFIG));
  const generation = { ...parseConfigFile(model, GENERATION_CONFIG), eos_token_id: stopTokenIds };
  const files = new Map(model.files);
  files.delete(CONFIG);
  // With `_from_model_config` set, Transformers may use config.json's stop token ids instead.
  files.set(GENERATION_CONFIG, formatConfig({ ...generation, _from_model_config: undefined }));
  const configText = formatConfig({ ...config, dtype, torch_dtype: dtype });
  if (!adapter) return files.set(CONFIG, configText);
  files.set(ADAPTED_CONFIG, configText);
  return files.set(ADAPTER_CONFIG, formatConfig(createPeftConfig(adapter)));
}

/**
 * Writes and fsyncs a Transformers model, or only its PEFT adapter if it has one. `directory` must
 * not contain a model. The config is written last, so its presence marks a complete model.
 */
export async function writeModel(
  directory: string,
  model: ModelSource,
  { tensors, dtype, shardBytes = DEFAULT_SHARD_BYTES }: WriteModelOptions,
): Promise<void> {
  await checkHasNoModel(directory);
  const files = createMetadataFiles(model, dtype);
  if (model.adapter) await writeSafetensors(join(directory, ADAPTER_WEIGHTS), tensors);
  else await writeWeights(directory, tensors, shardBytes);
  for (const [name, text] of files) await writeFileAtomic(join(directory, name), text);
}
