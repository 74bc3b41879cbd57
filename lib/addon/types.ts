/**
 * The addon's exports. An array of records is passed as 32-bit words, in the field order of the
 * struct of the same name in native/model.
 */
import type { AdapterSpec, ModelSpec } from "./model-spec.js";

export type Dtype = "float32" | "bfloat16";
/** With an adapter, `base` is the frozen model and the other buffers have the adapter's layout. */
export type BufferKind = "weights" | "reference" | "gradient" | "expAvg" | "expAvgSq" | "base";

export const PAGE_TOKENS = 16;
/** The slot, or the sampled token, of a row that does not run in a step. */
export const MASKED = -1;
/** The first partial of an item that covers all keys of its rows, which then need no merge. */
export const NO_PARTIAL = -1;
/** The size of each record type, in 32-bit words. */
export const WORDS = { item: 5, run: 3, sample: 6, sampleResult: 2, target: 6, targetResult: 5 };

export type WorkloadName = "smallDecode" | "largeDecode" | "prefill" | "training";

/** A choice between implementations whose results are equal within rounding. */
export interface KernelVariant {
  name: string;
  values: readonly number[];
  defaultValue: number;
  /** The autotuner's workloads whose time it affects. */
  workloads: readonly WorkloadName[];
}

export interface DeviceInfo {
  name: string;
  details: string;
  totalBytes: number;
  freeBytes: number;
  fastBfloat16: boolean;
  /** The maximum of rows times grouped query heads in one attention item. */
  attentionTile: number;
  /** The number of (item, key-value head) pairs that saturate the device. */
  attentionWorkers: number;
  /** Empty for a CPU. */
  uuid: string;
  variants: KernelVariant[];
}

/** The dimensions and constants that all layers of a `ModelSpec` share. */
export interface TransformerShape {
  layers: number;
  hiddenSize: number;
  intermediateSize: number;
  numAttentionHeads: number;
  numKeyValueHeads: number;
  headDim: number;
  /** The embedding's row count, which may exceed the tokenizer's size. */
  vocabSize: number;
  tiedEmbeddings: boolean;
  /** Whether queries and keys are normalised per head. */
  headNorms: boolean;
  normEpsilon: number;
  ropeFrequencies: Float32Array;
  ropeScale: number;
}

export interface NativeModel extends ModelSpec {
  dtype: Dtype;
  threads: number;
  /** Ids from this value up to the vocabulary size are never sampled or trained. */
  tokenizerSize: number;
  adapter?: AdapterSpec;
  /** Measures memory as on a back end without packed weights. `allocate` then throws. */
  sizedUnpacked?: boolean;
}

/** A tensor's offset in the parameter buffers, in elements. */
export interface NamedTensor {
  name: string;
  offset: number;
  shape: number[];
}

/** `offset` and `count` are in elements. */
export interface BufferRange {
  store: BufferKind;
  offset: number;
  count: number;
}

export interface MemorySettings {
  optimizer: boolean;
  reference: boolean;
  /** Offloads the optimizer moments and full fine-tuning's float32 weights to the host. */
  hostOptimizer?: boolean;
  /** Offloads full fine-tuning's reference weights to the host. Passes copy them into the pool. */
  hostReference?: boolean;
  /** Limits of one `executeModel` step. */
  maxNumBatchedTokens: number;
  maxNumSeqs: number;
  poolBytes: number;
}

export interface PassSettings {
  /** The maximum number of rows whose logits exist at once. */
  logitRows: number;
  /** Saves only each layer's input, and recomputes the layer in the backward pass. */
  gradientCheckpointing: boolean;
}

export interface MemorySizes {
  storeBytes: number;
  hostBytes: number;
  /** The part of `storeBytes + hostBytes` that only the optimizer step reads. */
  stateBytes: number;
  workspaceBytes: number;
  pageBytes: number;
  /** The pool memory that a pass over `passRows` rows requires. */
  passBytes: number;
}

export interface AttentionPlan {
  /** Per item: first row index, row count, first run index, run count, first partial index. */
  items: Int32Array;
  /** Per run: page index, length, position. */
  runs: Int32Array;
  mergeStarts: Int32Array;
  merges: Int32Array;
}

export interface RolloutBatch extends AttentionPlan {
  tokens: Int32Array;
  positions: Int32Array;
  /** [steps, rows] */
  slots: Int32Array;
  samplePages: Int32Array;
  /** Seed's low and high words, offset, top-k, temperature (float), top-p (float). */
  samples: Int32Array;
  stopTokenIds: Int32Array;
  /** If above 1, sample i continues row i: its token is that row's input in the next step. */
  steps: number;
  /** The batch ends early once this many rows have stopped. */
  maxMasked: number;
}

export interface PackedBatch {
  tokens: Int32Array;
  positions: Int32Array;
  ends: Int32Array;
  targetRows: Int32Array;
  temperatures: Float32Array;
  targetStarts: Int32Array;
  /** Token, is policy; then as floats weight, advantage, sampler's and reference's logprob. */
  targets: Int32Array;
}

export interface LossSpec {
  epsilonLow: number;
  epsilonHigh: number;
  beta: number;
}

/** Scores with the policy, scores with the reference policy, or accumulates the gradient. */
export type PassKind = "score" | "reference" | "gradient";

export interface PassCall extends PackedBatch, LossSpec, PassSettings {
  kind: PassKind;
  /** True for an update's last micro-batch, whose backward pass overlaps the gradient reduction. */
  last?: boolean;
}

export interface AdamStep {
  gradientScale: number;
  beta1: number;
  beta2: number;
  stepSize: number;
  rootCorrection2: number;
  epsilon: number;
  decay: number;
}

export interface ProbeOutput {
  name: string;
  /** The dtype that the kernel stored it in. */
  dtype: Dtype;
  /** Converted to float32. */
  values: ArrayBuffer;
}

/** Calls run in FIFO order on a dedicated native thread. */
export interface NativeEngine {
  /** Returns the layout of the model's tensors, then of the adapter's. */
  open(model: NativeModel): Promise<NamedTensor[]>;
  /** One value for each of `DeviceInfo.variants`. The defaults apply until this is called. */
  selectVariants(variants: { values: Int32Array }): Promise<void>;
  /** Runs one of `Addon.probeNames` on fixed inputs. Does not require `allocate`. */
  runProbe(probe: { name: string }): Promise<ProbeOutput[]>;
  measure(settings: MemorySettings & PassSettings & { passRows: number }): Promise<MemorySizes>;
  /** With `sharded`, the optimizer state is partitioned across the ranks. */
  allocate(settings: MemorySettings & { sharded?: boolean }): Promise<void>;
  write(values: {
    store: BufferKind;
    offset: number;
    dtype: Dtype | "float16";
    bytes: Uint8Array;
  }): Promise<void>;
  /** Returns float32 values. Collective for a sharded buffer, where only rank 0 receives them. */
  read(range: BufferRange): Promise<ArrayBuffer>;
  /** Returns [executed steps, samples] records of token and log-probability (float). */
  executeModel(batch: RolloutBatch): Promise<ArrayBuffer>;
  /** Makes the most recent `executeModel` call return after its current step. */
  interrupt(): void;
  /** Overwrites the KV pages. Returns each target's logprob, entropy, loss, KL and clip flag. */
  forwardBackward(batch: PassCall): Promise<ArrayBuffer>;
  /** The norm of the gradient summed over the ranks. Collective: call once before each update. */
  gradientNorm(): Promise<number>;
  clearGradients(): Promise<void>;
  /** Also clears the gradient. */
  stepOptimizer(step: AdamStep): Promise<void>;
  /** Frees the engine's buffers. */
  release(): Promise<void>;
  /** Joins the thread, blocking until the running call has finished. */
  stop(): void;
}

/** Communication between the ranks, through Open MPI. */
export interface NativeRanks {
  /** Returns this process's rank. */
  start(): Promise<number>;
  /** Returns every rank's `bytes`, in rank order. */
  gather(message: { bytes: Uint8Array }): Promise<Buffer[]>;
  finish(): Promise<void>;
  /** Terminates all ranks, and does not return. */
  abort(exit: { code: number }): void;
}

export interface Addon {
  /** Throws if the device is unavailable. */
  describeDevice(): DeviceInfo;
  /** The kernel families. A probe may also run the kernels of earlier ones. */
  probeNames: string[];
  NativeEngine: new () => NativeEngine;
  NativeRanks: new () => NativeRanks;
}
