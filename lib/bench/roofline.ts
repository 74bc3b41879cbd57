import type { Dtype } from "../addon/types.js";
import type { Architecture } from "../models/types.js";

export interface MachineLimits {
  bytes_per_second: number;
  flops_per_second: number;
}

const ELEMENT_BYTES: Record<Dtype, number> = { bfloat16: 2, float32: 4 };
/** Each forward matmul requires two more matmuls in the backward pass. */
const GRADIENT_MATMUL_FACTOR = 3;
/** AdamW reads and writes four float32 buffers, and the gradient's norm reads one. */
const OPTIMIZER_BYTES_PER_PARAMETER = 9 * 4;

/** `count` segments of equal length, each preceded by `context` tokens. */
export interface Segments {
  count: number;
  tokens: number;
  context: number;
}

function countAttendedKeys({ count, tokens, context }: Segments): number {
  return count * tokens * (context + (tokens + 1) / 2);
}

/**
 * A lower bound on time: matrix products and attention, each limited by the slower of compute and
 * memory bandwidth. All other operations count as zero.
 */
export class Roofline {
  readonly layerParameters: number;
  readonly headParameters: number;
  readonly elementBytes: number;
  readonly #attentionFlopsPerKey: number;
  readonly #kvBytesPerToken: number;

  constructor(
    readonly architecture: Architecture,
    dtype: Dtype,
    readonly limits: MachineLimits,
  ) {
    const { layers, hiddenSize, intermediateSize, headDim } = architecture;
    const queryWidth = architecture.numAttentionHeads * headDim;
    const keyWidth = architecture.numKeyValueHeads * headDim;
    this.layerParameters =
      layers * hiddenSize * (2 * queryWidth + 2 * keyWidth + 3 * intermediateSize);
    this.headParameters = architecture.vocabSize * hiddenSize;
    this.elementBytes = ELEMENT_BYTES[dtype];
    this.#attentionFlopsPerKey = layers * 4 * queryWidth;
    this.#kvBytesPerToken = layers * 2 * keyWidth * this.elementBytes;
  }

  /** One token per segment per step. `uniqueTokenCount` counts a shared context token once. */
  computeDecodeSeconds(segments: Segments, uniqueTokenCount: number): number {
    const { count, tokens } = segments;
    const keyReadCount = countAttendedKeys({ ...segments, context: uniqueTokenCount / count });
    const flops = this.#attentionFlopsPerKey * countAttendedKeys(segments);
    return (
      tokens * this.#computeMatmulSeconds(this.layerParameters + this.headParameters, count) +
      this.#computeSeconds(flops, this.#kvBytesPerToken * keyReadCount)
    );
  }

  /** One pass over the segments, with logits for `targetCount` rows. */
  computeForwardSeconds(tree: readonly Segments[], targetCount: number): number {
    const rowCount = tree.reduce((sum, { count, tokens }) => sum + count * tokens, 0);
    const keyCount = tree.reduce((sum, segments) => sum + countAttendedKeys(segments), 0);
    return (
      this.#computeMatmulSeconds(this.layerParameters, rowCount) +
      this.#computeSeconds(this.#attentionFlopsPerKey * keyCount, 0) +
      this.#computeMatmulSeconds(this.headParameters, targetCount)
    );
  }

  computeGradientSeconds(tree: readonly Segments[], targetCount: number): number {
    return GRADIENT_MATMUL_FACTOR * this.computeForwardSeconds(tree, targetCount);
  }

  computeLossSeconds(rowCount: number): number {
    return GRADIENT_MATMUL_FACTOR * this.#computeMatmulSeconds(this.headParameters, rowCount);
  }

  computeOptimizerSeconds(): number {
    const tableCount = this.architecture.tiedEmbeddings ? 1 : 2;
    const parameterCount = this.layerParameters + tableCount * this.headParameters;
    return this.#computeSeconds(0, OPTIMIZER_BYTES_PER_PARAMETER * parameterCount);
  }

  #computeMatmulSeconds(parameterCount: number, rowCount: number): number {
    return this.#computeSeconds(2 * parameterCount * rowCount, this.elementBytes * parameterCount);
  }

  #computeSeconds(flops: number, byteCount: number): number {
    return Math.max(flops / this.limits.flops_per_second, byteCount / this.limits.bytes_per_second);
  }
}
