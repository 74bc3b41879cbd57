import { type ModelFamily, parseDecoderConfig } from "./config.js";
import { createDecoderSpec } from "./decoder.js";

const DEFAULTS = { vocab_size: 32_000, intermediate_size: 11_008, max_position_embeddings: 2048 };

export const llama: ModelFamily = {
  className: "LlamaForCausalLM",
  createSpec(config, sourceLocation) {
    return createDecoderSpec(parseDecoderConfig({ ...DEFAULTS, ...config }, sourceLocation));
  },
};
