import { z } from "zod";
import { CerlError } from "../common/errors.js";
import { parseJson } from "../common/json.js";
import { MEBIBYTE, readText, resolveFile, WEIGHT_INDEX, WEIGHTS } from "../hub/files.js";
import { EMBEDDING, LM_HEAD } from "./families/decoder.js";
import { readSafetensors } from "./safetensors.js";
import { readChunks } from "./tensor.js";
import type { Tensor, Tensors } from "./types.js";

const MAX_INDEX_BYTES = 16 * MEBIBYTE;
const MAX_SHARDS = 1024;
/** Older checkpoints store RoPE's frequencies, which are derived from the config instead. */
const DERIVED_TENSOR_PATTERN = /\.rotary_emb\.inv_freq$/;

const shardSchema = z
  .string()
  .regex(/^[^/\\\0]+\.safetensors$/, "A shard is a .safetensors file in the same directory");
const indexSchema = z.object({ weight_map: z.record(z.string(), shardSchema) });

/** Returns the tensor names in each shard, keyed by the shard's file name. */
export async function readShardIndex(directory: string, name: string) {
  const text = await readText(directory, WEIGHT_INDEX, MAX_INDEX_BYTES);
  if (text === undefined) {
    throw new CerlError(
      `${name} has neither ${WEIGHTS} nor ${WEIGHT_INDEX}. ` +
        "Weights in other formats must first be saved as safetensors, with transformers.",
    );
  }
  const sourceLocation = `${name}/${WEIGHT_INDEX}`;
  const { weight_map: weightMap } = parseJson(indexSchema, text, sourceLocation);
  const shards = Map.groupBy(Object.keys(weightMap), (tensorName) => weightMap[tensorName]);
  if (shards.size > MAX_SHARDS) {
    throw new CerlError(
      `${sourceLocation} names ${shards.size} shards, over the limit of ${MAX_SHARDS}.`,
    );
  }
  return shards;
}

async function readStoredTensors(directory: string, name: string): Promise<Tensors> {
  const singleFile = await resolveFile(directory, WEIGHTS);
  if (singleFile) return readSafetensors(singleFile.path);
  const tensors = new Map<string, Tensor>();
  for (const [shardName, names] of await readShardIndex(directory, name)) {
    const file = await resolveFile(directory, shardName);
    if (!file)
      throw new CerlError(`${name} lacks the shard ${shardName}. Copy or download it again.`);
    const shardTensors = await readSafetensors(file.path);
    for (const tensorName of names) {
      const tensor = shardTensors.get(tensorName);
      if (!tensor)
        throw new CerlError(`${file.path} lacks ${tensorName}, which the index assigns to it.`);
      tensors.set(tensorName, tensor);
    }
  }
  return tensors;
}

async function areTensorsEqual(left: Tensor, right: Tensor): Promise<boolean> {
  if (left.dtype !== right.dtype || left.shape.join() !== right.shape.join()) return false;
  const rightChunks = readChunks(right);
  for await (const chunk of readChunks(left)) {
    if (Buffer.compare(chunk, (await rightChunks.next()).value) !== 0) return false;
  }
  return true;
}

/**
 * Reads the parameters, omitting a tied LM head. As in Transformers, a stored LM head that differs
 * from the embedding is retained even if `isTied` is true.
 */
export async function readWeights(
  directory: string,
  name: string,
  isTied: boolean,
): Promise<Tensors> {
  const storedTensors = await readStoredTensors(directory, name);
  const tensors = new Map(
    [...storedTensors].filter(([tensorName]) => !DERIVED_TENSOR_PATTERN.test(tensorName)),
  );
  const lmHead = tensors.get(LM_HEAD);
  const embedding = tensors.get(EMBEDDING);
  if (!isTied && !lmHead) {
    throw new CerlError(
      `${name} has no ${LM_HEAD}. If it shares the embedding, set tie_word_embeddings in config.json.`,
    );
  }
  if (isTied && lmHead && (!embedding || (await areTensorsEqual(embedding, lmHead)))) {
    tensors.set(EMBEDDING, embedding ?? lmHead);
    tensors.delete(LM_HEAD);
  }
  return tensors;
}
