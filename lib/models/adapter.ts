/** Models with a LoRA adapter. Adapter tensors have their PEFT names. */
import type { AdapterSpec, ParameterSpec } from "../addon/model-spec.js";
import { CerlError } from "../common/errors.js";
import { Random } from "../common/random.js";
import { listTokenTables } from "./architecture.js";
import { mergeLora, padRows, replaceRows } from "./merge.js";
import { countElements, createTensor, readFloats } from "./tensor.js";
import type { Adapter, AdapterShape, Architecture, ModelSource, Tensor, Tensors } from "./types.js";

const getPeftName = (weightName: string, suffix: string): string =>
  `base_model.model.${weightName.replace(/\.weight$/, "")}.${suffix}`;
const getRowsName = (weightName: string): string =>
  getPeftName(weightName, "token_adapter.trainable_tokens_delta");

/** Lists the weights in `targets`, with the tensor names of their LoRA A and B matrices. */
function listTargets({ spec }: Architecture, { targets }: AdapterShape) {
  return spec.parameters
    .map((parameter, weight) => ({
      ...parameter,
      weight,
      aName: getPeftName(parameter.name, "lora_A.weight"),
      bName: getPeftName(parameter.name, "lora_B.weight"),
    }))
    .filter(({ loraTarget }) => targets.some((target) => target === loraTarget));
}

/** Extends `listTokenTables` with the token ids whose rows the adapter replaces. */
function listAdaptedTables(
  architecture: Architecture,
  { embeddingTokens, headTokens }: AdapterShape,
) {
  return listTokenTables(architecture).map((table, index) => ({
    ...table,
    tokens: index === 0 ? embeddingTokens : headTokens,
  }));
}

function listTrainableTables(architecture: Architecture, adapter: AdapterShape) {
  return listAdaptedTables(architecture, adapter).filter(({ tokens }) => tokens.length > 0);
}

export function createAdapterSpec(architecture: Architecture, adapter: AdapterShape): AdapterSpec {
  const [embeddingRows, lmHeadRows = embeddingRows] = listAdaptedTables(architecture, adapter).map(
    ({ name, tokens }) => ({ name: getRowsName(name), tokens }),
  );
  const targets = listTargets(architecture, adapter);
  const { rank, alpha } = adapter;
  return { rank, scale: alpha / rank, targets, embeddingRows, lmHeadRows };
}

export function getAdapterShapes(architecture: Architecture, adapter: AdapterShape) {
  const shapes = new Map<string, readonly number[]>();
  for (const { aName, bName, shape } of listTargets(architecture, adapter)) {
    shapes.set(aName, [adapter.rank, shape[1]]).set(bName, [shape[0], adapter.rank]);
  }
  for (const { name, tokens } of listTrainableTables(architecture, adapter)) {
    shapes.set(getRowsName(name), [tokens.length, architecture.hiddenSize]);
  }
  return shapes;
}

function getTensor(source: Adapter["base"], { name, shape }: ParameterSpec): Tensor {
  const tensor = source.tensors.get(name);
  if (!tensor) throw new CerlError(`${source.name} lacks the tensor ${name}.`);
  if (tensor.shape.join() === shape.join()) return tensor;
  throw new CerlError(
    `${source.name}: ${name} has the shape [${tensor.shape}], expected [${shape}]. ` +
      "Check that the adapter was trained on this base model.",
  );
}

/** The base tensors, with zero rows appended for the tokens that the adapter adds. */
function resizeBaseTables(model: ModelSource, adapter: Adapter): Tensors {
  const tensors = new Map(adapter.base.tensors);
  const { vocabSize } = model.architecture;
  for (const { name, tokens } of listAdaptedTables(model.architecture, adapter)) {
    const tensor = tensors.get(name);
    if (!tensor || !(tensor.shape[0] < vocabSize)) continue;
    const addedCount = vocabSize - tensor.shape[0];
    if (tokens.filter((tokenId) => tokenId >= tensor.shape[0]).length < addedCount) {
      throw new CerlError(
        `${model.name} has ${addedCount} tokens more than ${adapter.base.name}, and no rows of ` +
          `${name} for them. Check that the adapter was trained on this base model.`,
      );
    }
    tensors.set(name, padRows(tensor, vocabSize));
  }
  return tensors;
}

/** Replaces the tensors of `model`. Throws unless the adapter has exactly the expected tensors. */
export function attachAdapter(model: ModelSource, adapter: Adapter): ModelSource {
  const { architecture } = model;
  const shapes = getAdapterShapes(architecture, adapter);
  const unexpectedName = adapter.tensors.keys().find((name) => !shapes.has(name));
  if (unexpectedName) {
    throw new CerlError(
      `${model.name} contains ${unexpectedName}, which matches no part of the model that cerl ` +
        "adapts. Merge the adapter with PEFT's merge_and_unload(), and use the result.",
    );
  }
  const source = { name: model.name, tensors: adapter.tensors };
  const getAdapterTensor = (name: string) =>
    getTensor(source, { name, shape: shapes.get(name) ?? [] });
  const base = { name: adapter.base.name, tensors: resizeBaseTables(model, adapter) };
  const mergedTensors = new Map(base.tensors);
  for (const target of listTargets(architecture, adapter)) {
    const weight = getTensor(base, target);
    const [loraB, loraA] = [target.bName, target.aName].map(getAdapterTensor);
    mergedTensors.set(target.name, mergeLora(weight, loraB, loraA, adapter.alpha / adapter.rank));
  }
  for (const table of listTrainableTables(architecture, adapter)) {
    const weight = getTensor(base, table);
    const rows = getAdapterTensor(getRowsName(table.name));
    mergedTensors.set(table.name, replaceRows(weight, table.tokens, rows));
  }
  return { ...model, tensors: mergedTensors, adapter: { ...adapter, base } };
}

/** An equivalent model, with any adapter merged into the weights. */
export function mergeAdapter(model: ModelSource): ModelSource {
  return { ...model, adapter: undefined };
}

/** The tensors that training updates and a checkpoint stores. */
export function getTrainableTensors(model: ModelSource): Tensors {
  return model.adapter?.tensors ?? model.tensors;
}

/** As in PEFT, B is zero and A is uniform in ±1 / sqrt(inputSize). Values are generated lazily. */
export function createLoraFactors(
  architecture: Architecture,
  adapter: AdapterShape,
  seed: number,
): Tensors {
  const tensors = new Map<string, Tensor>();
  const addFactor = (name: string, shape: number[], bound: number): void => {
    const read: Tensor["read"] = (offset, count) => {
      const random = new Random(seed, "adapter", name);
      const zeros = new Float32Array(countElements(shape));
      const values = bound === 0 ? zeros : zeros.map(() => bound * (2 * random.nextFloat() - 1));
      return createTensor(values, shape).read(offset, count);
    };
    tensors.set(name, { shape, dtype: "float32", read });
  };
  for (const { aName, bName, shape } of listTargets(architecture, adapter)) {
    const [outputSize, inputSize] = shape;
    addFactor(aName, [adapter.rank, inputSize], 1 / Math.sqrt(inputSize));
    addFactor(bName, [outputSize, adapter.rank], 0);
  }
  return tensors;
}

/** Copies the trainable tokens' rows from `model`, so that a new adapter changes no output. */
export async function readTrainableRows(
  model: ModelSource,
  adapter: AdapterShape,
): Promise<Tensors> {
  const width = model.architecture.hiddenSize;
  const tensors = new Map<string, Tensor>();
  for (const { tokens, ...parameter } of listTrainableTables(model.architecture, adapter)) {
    const table = getTensor(model, parameter);
    const values = new Float32Array(tokens.length * width);
    for (const [rowIndex, tokenId] of tokens.entries()) {
      values.set(await readFloats(table, tokenId, 1), rowIndex * width);
    }
    tensors.set(getRowsName(parameter.name), createTensor(values, [tokens.length, width]));
  }
  return tensors;
}
