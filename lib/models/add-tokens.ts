import { CerlError } from "../common/errors.js";
import { formatConfig, isObject } from "../common/json.js";
import { Random } from "../common/random.js";
import { CONFIG, parseConfigFile, TOKENIZER, TOKENIZER_CONFIG } from "../hub/files.js";
import { createAddedToken, listDeclaredTokens } from "../tokenizer/tokenizer-spec.js";
import { listTokenTables } from "./architecture.js";
import { padRows } from "./merge.js";
import { createSource } from "./source.js";
import { createLazyTensor, ELEMENT_BYTES, readFloats, toBytes } from "./tensor.js";
import type { ModelSource, Tensor } from "./types.js";

// Column statistics are sampled from evenly spaced blocks, which cover all of a small vocabulary.
const SAMPLE_BLOCK_COUNT = 64;
const ROWS_PER_BLOCK = 64;

/** Each column's mean and standard deviation over the first `rowCount` rows. */
async function computeColumnStatistics(matrix: Tensor, rowCount: number) {
  const [, width] = matrix.shape;
  const sums = new Float64Array(width);
  const squareSums = new Float64Array(width);
  const stride = Math.max(ROWS_PER_BLOCK, Math.floor(rowCount / SAMPLE_BLOCK_COUNT));
  let sampledRowCount = 0;
  for (let rowIndex = 0; rowIndex < rowCount; rowIndex += stride) {
    const count = Math.min(ROWS_PER_BLOCK, rowCount - rowIndex);
    const values = await readFloats(matrix, rowIndex, count);
    for (let index = 0; index < values.length; index++) {
      sums[index % width] += values[index];
      squareSums[index % width] += values[index] ** 2;
    }
    sampledRowCount += count;
  }
  const means = sums.map((sum) => sum / sampledRowCount);
  const variances = squareSums.map(
    (sum, columnIndex) => sum / sampledRowCount - means[columnIndex] ** 2,
  );
  return { means, deviations: variances.map((variance) => Math.sqrt(Math.max(variance, 0))) };
}

/**
 * Initializes rows for `tokens` at `startRowIndex`, extending `matrix` if necessary. They have
 * the existing rows' mean and variance: a model learns slowly to distinguish or predict rows near
 * the mean.
 */
async function initializeRows(
  matrix: Tensor,
  name: string,
  startRowIndex: number,
  tokens: readonly string[],
): Promise<Tensor> {
  const { dtype } = matrix;
  const [rowCount, width] = matrix.shape;
  const { means, deviations } = await computeColumnStatistics(matrix, startRowIndex);
  const values = new Float32Array(tokens.length * width);
  for (const [rowIndex, token] of tokens.entries()) {
    const random = new Random(0, name, token);
    for (const [columnIndex, mean] of means.entries()) {
      values[rowIndex * width + columnIndex] =
        mean + deviations[columnIndex] * random.nextGaussian();
    }
  }
  const newRowBytes = toBytes(values, dtype);

  const paddedMatrix = padRows(matrix, Math.max(rowCount, startRowIndex + tokens.length));
  return createLazyTensor(paddedMatrix.shape, dtype, async (offset, count) => {
    const bytes = await paddedMatrix.read(offset, count);
    // The offset of the new rows in `bytes`. Negative if they start before `offset`.
    const byteOffset = (startRowIndex * width - offset) * ELEMENT_BYTES[dtype];
    if (byteOffset >= bytes.length) return bytes;
    const copy = new Uint8Array(bytes);
    copy.set(
      newRowBytes.subarray(Math.max(-byteOffset, 0), bytes.length - byteOffset),
      Math.max(byteOffset, 0),
    );
    return copy;
  });
}

function updateFiles(model: ModelSource, ids: Map<string, number>, vocabSize: number) {
  const files = new Map(model.files);
  const entries = [...ids].map(([token, id]) => createAddedToken(id, token, false));
  const tokenizer = parseConfigFile(model, TOKENIZER);
  const settings = parseConfigFile(model, TOKENIZER_CONFIG);
  const addedTokensDecoder = settings.added_tokens_decoder;
  // The tokenizers library numbers added tokens consecutively, so all lower ids must be listed.
  const entriesById = new Map(listDeclaredTokens(settings).map((entry) => [entry.id, entry]));
  if (isObject(addedTokensDecoder)) {
    for (const { id, ...entry } of entries) addedTokensDecoder[id] = entry;
    files.set(TOKENIZER_CONFIG, formatConfig(settings));
  }
  const existingEntries = Array.isArray(tokenizer.added_tokens) ? tokenizer.added_tokens : [];
  for (const entry of [...existingEntries, ...entries]) entriesById.set(entry.id, entry);
  const sortedEntries = [...entriesById].sort(([a], [b]) => a - b).map(([, entry]) => entry);
  files.set(TOKENIZER, JSON.stringify({ ...tokenizer, added_tokens: sortedEntries }));
  files.set(CONFIG, formatConfig({ ...parseConfigFile(model, CONFIG), vocab_size: vocabSize }));
  return files;
}

/** Makes each of `tokens` an added token. Returns `model` itself if all of them already are. */
export async function addTokens(
  model: ModelSource,
  tokens: readonly string[],
): Promise<ModelSource> {
  const { tokenizer, architecture } = model;
  const ids = new Map<string, number>();
  const newTokens: string[] = [];
  for (const token of new Set(tokens)) {
    const id = tokenizer.tokenToId(token);
    if (id === undefined) {
      ids.set(token, tokenizer.size + newTokens.length);
      newTokens.push(token);
    } else if ((await tokenizer.encodeText(token)).includes(id)) {
      // A regular token keeps its id and row, but `encodeText` must no longer produce it.
      ids.set(token, id);
    }
  }
  if (ids.size === 0) return model;

  const tensors = new Map(model.tensors);
  for (const { name, shape } of listTokenTables(architecture)) {
    const matrix = tensors.get(name);
    if (!matrix || matrix.shape.join() !== shape.join()) {
      throw new CerlError(`${model.name} lacks a tensor ${name} with the shape [${shape}].`);
    }
    tensors.set(name, await initializeRows(matrix, name, tokenizer.size, newTokens));
  }
  const vocabSize = Math.max(architecture.vocabSize, tokenizer.size + newTokens.length);
  return createSource({ name: model.name, files: updateFiles(model, ids, vocabSize) }, tensors);
}
