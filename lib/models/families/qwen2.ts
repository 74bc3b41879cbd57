import { type ModelFamily, parseDecoderConfig } from "./config.js";
import { createDecoderSpec } from "./decoder.js";

export const QWEN_DEFAULTS = {
  vocab_size: 151_936,
  intermediate_size: 22_016,
  num_key_value_heads: 32,
  max_position_embeddings: 32_768,
  sliding_window: 4096,
  max_window_layers: 28,
};

/** Qwen2 and Qwen2.5. Only the QKV projections have biases, regardless of the config. */
export const qwen2: ModelFamily = {
  className: "Qwen2ForCausalLM",
  createSpec(config, sourceLocation) {
    const decoderConfig = parseDecoderConfig({ ...QWEN_DEFAULTS, ...config }, sourceLocation);
    const biases = { attentionBias: true, outputBias: false, feedForwardBias: false };
    return createDecoderSpec({ ...decoderConfig, ...biases });
  },
};
