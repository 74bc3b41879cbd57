/** A decoder-only model, layer by layer. native/model/spec.h has the corresponding structs. */

/** An index into `ModelSpec.parameters`. */
export type ParameterIndex = number;

/** One tensor of a checkpoint. */
export interface ParameterSpec {
  name: string;
  shape: readonly number[];
  /** The `lora_target_modules` entry that selects this weight, such as `q_proj`. */
  loraTarget?: string;
}

/** RMSNorm. */
export interface NormSpec {
  weight: ParameterIndex;
  epsilon: number;
}

/** Linear layers with the same input, fused by concatenating their outputs in this order. */
export interface LinearSpec {
  weights: ParameterIndex[];
  /** One per weight, or empty. */
  biases: ParameterIndex[];
}

export interface AttentionSpec {
  kind: "attention";
  numAttentionHeads: number;
  numKeyValueHeads: number;
  headDim: number;
  qkv: LinearSpec;
  output: LinearSpec;
  /** Per-head RMSNorm of the queries and keys, before RoPE. */
  qkNorm?: { query: ParameterIndex; key: ParameterIndex; epsilon: number };
}

/** down(silu(gate(x)) * up(x)) */
export interface GatedMlpSpec {
  kind: "gated";
  intermediateSize: number;
  gateUp: LinearSpec;
  down: LinearSpec;
}

/** x += mixer(inputNorm(x)), then x += mlp(postAttentionNorm(x)). */
export interface LayerSpec {
  inputNorm: NormSpec;
  mixer: AttentionSpec;
  postAttentionNorm: NormSpec;
  mlp: GatedMlpSpec;
}

export interface ModelSpec {
  /** Each is referenced exactly once, except for a tied embedding. */
  parameters: ParameterSpec[];
  /** Head counts, `headDim` and `intermediateSize` must be equal in all layers. */
  layers: LayerSpec[];
  embedding: ParameterIndex;
  finalNorm: NormSpec;
  /** Equal to `embedding` if they are tied. */
  lmHead: ParameterIndex;
  /** RoPE's `headDim / 2` frequencies, after any scaling. */
  ropeFrequencies: Float32Array;
  /** The factor on RoPE's cosines and sines. */
  ropeScale: number;
  contextLength: number;
}

/** LoRA: each target's weight W acts as W + scale * B * A. The base parameters are frozen. */
export interface AdapterSpec {
  rank: number;
  scale: number;
  targets: { weight: ParameterIndex; aName: string; bName: string }[];
  /** The adapter tensor `name` replaces the rows of `tokens`, which may be empty. */
  embeddingRows: { name: string; tokens: readonly number[] };
  /** Ignored if the LM head is tied. */
  lmHeadRows: AdapterSpec["embeddingRows"];
}
