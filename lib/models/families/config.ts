/** The config.json keys that the decoder families share. */
import { z } from "zod";
import type { ModelSpec } from "../../addon/model-spec.js";
import { CerlError } from "../../common/errors.js";
import { type JsonObject, parseWithSchema } from "../../common/json.js";
import { MAX_VOCAB_SIZE } from "../../tokenizer/tokenizer-spec.js";
import { parseRope } from "../rope.js";
import { type DecoderConfig, MAX_POSITIONS } from "./decoder.js";

export interface ModelFamily {
  /** The Transformers class, as in a config's `architectures`. */
  className: string;
  createSpec(config: JsonObject, sourceLocation: string): ModelSpec;
}

const MAX_LAYERS = 1024;
const MAX_WIDTH = 2 ** 18;
const MAX_HEADS = 1024;
const MAX_HEAD_DIM = 1024;

// Transformers' defaults for omitted keys. Each family adds its own defaults.
const DEFAULTS = {
  hidden_size: 4096,
  num_hidden_layers: 32,
  num_attention_heads: 32,
  hidden_act: "silu",
  rms_norm_eps: 1e-6,
  tie_word_embeddings: false,
  attention_bias: false,
  mlp_bias: false,
};

const createSizeSchema = (limit: number): z.ZodInt => z.int().min(1).max(limit);
const configSchema = z.object({
  vocab_size: createSizeSchema(MAX_VOCAB_SIZE),
  hidden_size: createSizeSchema(MAX_WIDTH),
  intermediate_size: createSizeSchema(MAX_WIDTH),
  num_hidden_layers: createSizeSchema(MAX_LAYERS),
  num_attention_heads: createSizeSchema(MAX_HEADS),
  num_key_value_heads: createSizeSchema(MAX_HEADS).nullish(),
  head_dim: createSizeSchema(MAX_HEAD_DIM).nullish(),
  max_position_embeddings: createSizeSchema(MAX_POSITIONS),
  hidden_act: z.string(),
  rms_norm_eps: z.number().positive().max(1),
  tie_word_embeddings: z.boolean(),
  attention_bias: z.boolean(),
  mlp_bias: z.boolean(),
  use_sliding_window: z.boolean().nullish(),
  sliding_window: z.int().nullish(),
  max_window_layers: z.int().nullish(),
  layer_types: z.array(z.string()).nullish(),
  architectures: z.array(z.string()).nullish(),
  quantization_config: z.unknown().optional(),
  rope_scaling: z.looseObject({}).nullish(),
  rope_parameters: z.looseObject({}).nullish(),
});

/** Describes the first unsupported setting and the supported alternative. */
function findUnsupportedSetting(settings: z.infer<typeof configSchema>): string | undefined {
  if (settings.quantization_config) {
    return "has a quantization_config. Use the model's bfloat16, float16 or float32 weights";
  }
  if (settings.hidden_act !== "silu" && settings.hidden_act !== "swish") {
    return `has the hidden_act "${settings.hidden_act}". Only silu is supported`;
  }
  const unsupportedClass = settings.architectures?.find((name) => !name.endsWith("ForCausalLM"));
  if (unsupportedClass) return `describes a ${unsupportedClass}. Expected a ForCausalLM class`;
  const unsupportedLayer = settings.layer_types?.find((type) => type !== "full_attention");
  if (unsupportedLayer)
    return `has "${unsupportedLayer}" in layer_types. Only full_attention is supported`;
  const usesSlidingWindow =
    settings.use_sliding_window &&
    settings.sliding_window &&
    !settings.layer_types &&
    (settings.max_window_layers ?? 0) < settings.num_hidden_layers;
  if (usesSlidingWindow) return "sets use_sliding_window. Only full attention is supported";
}

export function parseDecoderConfig(config: JsonObject, sourceLocation: string): DecoderConfig {
  const settings = parseWithSchema(configSchema, { ...DEFAULTS, ...config }, sourceLocation);
  const reason = findUnsupportedSetting(settings);
  if (reason) throw new CerlError(`${sourceLocation} ${reason}.`);

  const numAttentionHeads = settings.num_attention_heads;
  const numKeyValueHeads = settings.num_key_value_heads ?? numAttentionHeads;
  const headDim = settings.head_dim ?? Math.floor(settings.hidden_size / numAttentionHeads);
  if (numAttentionHeads % numKeyValueHeads !== 0) {
    throw new CerlError(
      `${sourceLocation} has ${numAttentionHeads} attention heads, ` +
        `which is not a multiple of its num_key_value_heads, ${numKeyValueHeads}.`,
    );
  }
  if (headDim % 2 !== 0 || headDim === 0 || headDim > MAX_HEAD_DIM) {
    throw new CerlError(
      `${sourceLocation} has a head_dim of ${headDim}. It must be even, from 2 to ${MAX_HEAD_DIM}.`,
    );
  }
  const rope = parseRope(config, headDim, settings.max_position_embeddings, sourceLocation);
  if (![rope.scale, ...rope.frequencies].every((value) => value > 0 && value < Infinity)) {
    throw new CerlError(
      `${sourceLocation} has RoPE settings whose frequencies or scale are not finite and positive.`,
    );
  }
  return {
    layers: settings.num_hidden_layers,
    hiddenSize: settings.hidden_size,
    intermediateSize: settings.intermediate_size,
    numAttentionHeads,
    numKeyValueHeads,
    headDim,
    vocabSize: settings.vocab_size,
    tiedEmbeddings: settings.tie_word_embeddings,
    attentionBias: settings.attention_bias,
    outputBias: settings.attention_bias,
    feedForwardBias: settings.mlp_bias,
    headNorms: false,
    normEpsilon: settings.rms_norm_eps,
    ropeFrequencies: rope.frequencies,
    ropeScale: rope.scale,
    contextLength: rope.contextLength,
  };
}
