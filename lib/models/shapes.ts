const QWEN3 = {
  model_type: "qwen3",
  vocab_size: 151_936,
  num_key_value_heads: 8,
  head_dim: 128,
  max_position_embeddings: 40_960,
  rope_theta: 1_000_000,
  rms_norm_eps: 1e-6,
  dtype: "bfloat16",
};

/** Configs of published models, for benchmarks that use `createRandomModel` without a download. */
export const SHAPES = {
  "SmolLM2-135M": {
    model_type: "llama",
    vocab_size: 49_152,
    hidden_size: 576,
    intermediate_size: 1536,
    num_hidden_layers: 30,
    num_attention_heads: 9,
    num_key_value_heads: 3,
    max_position_embeddings: 8192,
    rope_theta: 100_000,
    rms_norm_eps: 1e-5,
    tie_word_embeddings: true,
    dtype: "bfloat16",
  },
  "Qwen3-0.6B": {
    ...QWEN3,
    hidden_size: 1024,
    intermediate_size: 3072,
    num_hidden_layers: 28,
    num_attention_heads: 16,
    tie_word_embeddings: true,
  },
  "Qwen3-1.7B": {
    ...QWEN3,
    hidden_size: 2048,
    intermediate_size: 6144,
    num_hidden_layers: 28,
    num_attention_heads: 16,
    tie_word_embeddings: true,
  },
  "Qwen3-8B": {
    ...QWEN3,
    hidden_size: 4096,
    intermediate_size: 12_288,
    num_hidden_layers: 36,
    num_attention_heads: 32,
    tie_word_embeddings: false,
  },
} as const;

export type ShapeName = keyof typeof SHAPES;
