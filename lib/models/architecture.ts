import type { ParameterSpec } from "../addon/model-spec.js";
import type { JsonObject } from "../common/json.js";
import { createModelSpec } from "./families/registry.js";
import type { Architecture } from "./types.js";

/** Creates the `ModelSpec` of a Transformers config, with a summary of its dimensions. */
export function parseArchitecture(config: JsonObject, sourceLocation: string): Architecture {
  const spec = createModelSpec(config, sourceLocation);
  const [{ mixer, mlp }] = spec.layers;
  const [vocabSize, hiddenSize] = spec.parameters[spec.embedding].shape;
  return {
    family: String(config.model_type),
    spec,
    layers: spec.layers.length,
    hiddenSize,
    intermediateSize: mlp.intermediateSize,
    numAttentionHeads: mixer.numAttentionHeads,
    numKeyValueHeads: mixer.numKeyValueHeads,
    headDim: mixer.headDim,
    vocabSize,
    tiedEmbeddings: spec.lmHead === spec.embedding,
    headNorms: mixer.qkNorm !== undefined,
    normEpsilon: spec.finalNorm.epsilon,
    ropeFrequencies: spec.ropeFrequencies,
    ropeScale: spec.ropeScale,
    contextLength: spec.contextLength,
  };
}

/** Every parameter's shape, by its checkpoint name. A tied LM head is not listed. */
export function getTensorShapes({ spec }: Architecture): Map<string, readonly number[]> {
  return new Map(spec.parameters.map(({ name, shape }) => [name, shape]));
}

/** The embedding, then the LM head unless it is tied. */
export function listTokenTables({ spec }: Architecture): ParameterSpec[] {
  return [...new Set([spec.embedding, spec.lmHead])].map((index) => spec.parameters[index]);
}
