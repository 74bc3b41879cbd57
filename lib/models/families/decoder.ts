/** The tensors and layers of a Llama-style decoder, by their names in Transformers. */
import type { LayerSpec, LinearSpec, ModelSpec, ParameterSpec } from "../../addon/model-spec.js";
import type { TransformerShape } from "../../addon/types.js";

export const EMBEDDING = "model.embed_tokens.weight";
export const LM_HEAD = "lm_head.weight";
export const MAX_POSITIONS = 2 ** 24;

export interface DecoderConfig extends TransformerShape {
  /** Whether q_proj, k_proj and v_proj have biases. */
  attentionBias?: boolean;
  /** Whether o_proj has a bias. */
  outputBias?: boolean;
  feedForwardBias?: boolean;
  contextLength?: number;
}

export function createDecoderSpec(config: DecoderConfig): ModelSpec {
  const { hiddenSize, intermediateSize, numAttentionHeads, numKeyValueHeads, headDim } = config;
  const { attentionBias, outputBias, feedForwardBias, normEpsilon: epsilon } = config;
  const querySize = numAttentionHeads * headDim;
  const keySize = numKeyValueHeads * headDim;
  const parameters: ParameterSpec[] = [];
  const addParameter = (name: string, shape: number[], loraTarget?: string) =>
    parameters.push({ name, shape, loraTarget }) - 1;
  const addNorm = (moduleName: string, size = hiddenSize) => ({
    weight: addParameter(`${moduleName}.weight`, [size]),
    epsilon,
  });

  /** `sizes` maps each module name to its output size. */
  function addLinear(
    parentName: string,
    sizes: Record<string, number>,
    inputSize: number,
    hasBias = false,
  ) {
    const linear: LinearSpec = { weights: [], biases: [] };
    for (const [moduleName, size] of Object.entries(sizes)) {
      linear.weights.push(
        addParameter(`${parentName}.${moduleName}.weight`, [size, inputSize], moduleName),
      );
      if (hasBias) linear.biases.push(addParameter(`${parentName}.${moduleName}.bias`, [size]));
    }
    return linear;
  }

  function addLayer(prefix: string): LayerSpec {
    const attentionPrefix = `${prefix}.self_attn`;
    const mlpPrefix = `${prefix}.mlp`;
    const qkvSizes = { q_proj: querySize, k_proj: keySize, v_proj: keySize };
    const gateUpSizes = { gate_proj: intermediateSize, up_proj: intermediateSize };
    const addHeadNorm = (moduleName: string) =>
      addNorm(`${attentionPrefix}.${moduleName}`, headDim).weight;
    return {
      inputNorm: addNorm(`${prefix}.input_layernorm`),
      mixer: {
        kind: "attention",
        numAttentionHeads,
        numKeyValueHeads,
        headDim,
        qkv: addLinear(attentionPrefix, qkvSizes, hiddenSize, attentionBias),
        output: addLinear(attentionPrefix, { o_proj: hiddenSize }, querySize, outputBias),
        qkNorm: config.headNorms
          ? { query: addHeadNorm("q_norm"), key: addHeadNorm("k_norm"), epsilon }
          : undefined,
      },
      postAttentionNorm: addNorm(`${prefix}.post_attention_layernorm`),
      mlp: {
        kind: "gated",
        intermediateSize,
        gateUp: addLinear(mlpPrefix, gateUpSizes, hiddenSize, feedForwardBias),
        down: addLinear(mlpPrefix, { down_proj: hiddenSize }, intermediateSize, feedForwardBias),
      },
    };
  }

  const tableShape = [config.vocabSize, hiddenSize];
  const embedding = addParameter(EMBEDDING, tableShape);
  return {
    parameters,
    embedding,
    layers: Array.from({ length: config.layers }, (_, index) => addLayer(`model.layers.${index}`)),
    finalNorm: addNorm("model.norm"),
    lmHead: config.tiedEmbeddings ? embedding : addParameter(LM_HEAD, tableShape),
    ropeFrequencies: config.ropeFrequencies,
    ropeScale: config.ropeScale,
    contextLength: Math.min(config.contextLength ?? Infinity, MAX_POSITIONS),
  };
}
