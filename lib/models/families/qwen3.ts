import { type ModelFamily, parseDecoderConfig } from "./config.js";
import { createDecoderSpec } from "./decoder.js";
import { QWEN_DEFAULTS } from "./qwen2.js";

const DEFAULTS = { ...QWEN_DEFAULTS, head_dim: 128 };

export const qwen3: ModelFamily = {
  className: "Qwen3ForCausalLM",
  createSpec(config, sourceLocation) {
    const decoderConfig = parseDecoderConfig({ ...DEFAULTS, ...config }, sourceLocation);
    return createDecoderSpec({ ...decoderConfig, headNorms: true, feedForwardBias: false });
  },
};
