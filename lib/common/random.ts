/** A 64-bit seed, as two 32-bit words. */
export interface Seed {
  readonly low: number;
  readonly high: number;
}

const UINT32_RANGE = 2 ** 32;
const GOLDEN_RATIO_32 = 0x9e3779b9;

function mixBits(input: number): number {
  let bits = Math.imul(input ^ (input >>> 16), 0x21f0aaad);
  bits = Math.imul(bits ^ (bits >>> 15), 0x735a2d97);
  return (bits ^ (bits >>> 15)) >>> 0;
}

/** Derives an independent seed for each `labels` list. Numeric labels must be safe integers. */
export function deriveSeed(baseSeed: Seed | number, ...labels: readonly (number | string)[]): Seed {
  let { low, high } =
    typeof baseSeed === "number" ? { low: baseSeed, high: baseSeed / UINT32_RANGE } : baseSeed;
  const hashWord = (word: number): void => {
    low = mixBits((low ^ word) + GOLDEN_RATIO_32 + mixBits(high));
    high = mixBits((high >>> 0) + low);
  };
  hashWord(labels.length);
  for (const label of labels) {
    if (typeof label === "number") {
      hashWord(label);
      hashWord(label / UINT32_RANGE);
    } else {
      for (let index = 0; index < label.length; index++) hashWord(label.charCodeAt(index));
      hashWord(~label.length);
    }
  }
  return { low, high };
}

/** A counter-based generator: the seed fully determines the stream. */
export class Random {
  readonly #seed: Seed;
  #counter = 0;

  constructor(baseSeed: Seed | number, ...labels: readonly (number | string)[]) {
    this.#seed = deriveSeed(baseSeed, ...labels);
  }

  /** Uniform in [0, 1). */
  nextFloat(): number {
    return mixBits(mixBits(this.#counter++ ^ this.#seed.low) + this.#seed.high) / UINT32_RANGE;
  }

  /** Uniform integer in [0, `bound`). */
  nextInt(bound: number): number {
    return Math.floor(this.nextFloat() * bound);
  }

  nextGaussian(): number {
    const radius = Math.sqrt(-2 * Math.log(1 - this.nextFloat()));
    return radius * Math.cos(2 * Math.PI * this.nextFloat());
  }

  pick<Item>(items: readonly Item[]): Item {
    return items[this.nextInt(items.length)];
  }

  toShuffled<Item>(items: readonly Item[]): Item[] {
    const result = [...items];
    for (let index = result.length - 1; index > 0; index--) {
      const swapIndex = this.nextInt(index + 1);
      [result[index], result[swapIndex]] = [result[swapIndex], result[index]];
    }
    return result;
  }
}
