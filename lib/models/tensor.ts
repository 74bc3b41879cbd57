import type { Tensor, TensorDtype } from "./types.js";

export const ELEMENT_BYTES: Record<TensorDtype, number> = { float32: 4, bfloat16: 2, float16: 2 };

const CHUNK_ELEMENT_COUNT = 2 ** 22;

/** `Float16Array` rounds ties to even. Scaled by this, a float32 tie rounds away from zero. */
const TIE_SCALE = 1 + Number.EPSILON;
const BFLOAT16_NAN = 0x7fc0;

export function countElements(shape: readonly number[]): number {
  return shape.reduce((product, size) => product * size, 1);
}

export function countBytes({ shape, dtype }: Tensor): number {
  return countElements(shape) * ELEMENT_BYTES[dtype];
}

/** `readRange` is called only with a range that is within `shape`. */
export function createLazyTensor(
  shape: readonly number[],
  dtype: TensorDtype,
  readRange: (offset: number, count: number) => Uint8Array | Promise<Uint8Array>,
): Tensor {
  const read: Tensor["read"] = async (offset, count) => {
    const isValid = [offset, count].every((value) => Number.isInteger(value) && value >= 0);
    if (isValid && offset + count <= countElements(shape)) return readRange(offset, count);
    throw new RangeError(
      `Cannot read ${count} elements at offset ${offset} from the shape [${shape}].`,
    );
  };
  return { shape, dtype, read };
}

/** Yields the tensor's bytes in chunks of `CHUNK_ELEMENT_COUNT` elements. */
export async function* readChunks(tensor: Tensor): AsyncGenerator<Uint8Array> {
  const elementCount = countElements(tensor.shape);
  for (let offset = 0; offset < elementCount; offset += CHUNK_ELEMENT_COUNT) {
    yield await tensor.read(offset, Math.min(CHUNK_ELEMENT_COUNT, elementCount - offset));
  }
}

export function toFloats(bytes: Uint8Array, dtype: TensorDtype): Float32Array {
  // Copied because `bytes` may be unaligned.
  const { buffer } = new Uint8Array(bytes);
  if (dtype === "float32") return new Float32Array(buffer);
  if (dtype === "float16") return new Float32Array(new Float16Array(buffer));
  const bfloat16Bits = new Uint16Array(buffer);
  return new Float32Array(new Uint32Array(bfloat16Bits).map((bits) => bits << 16).buffer);
}

/** Rounds to nearest. For float32 the result aliases `values`. */
export function toBytes(values: Float32Array, dtype: TensorDtype): Uint8Array {
  if (dtype === "float32")
    return new Uint8Array(values.buffer, values.byteOffset, values.byteLength);
  if (dtype === "float16")
    return new Uint8Array(Float16Array.from(values, (value) => value * TIE_SCALE).buffer);
  const words = new Uint32Array(values.buffer, values.byteOffset, values.length);
  const bfloat16Bits = new Uint16Array(values.length);
  for (let index = 0; index < values.length; index++) {
    const bits = words[index];
    if (Number.isNaN(values[index])) bfloat16Bits[index] = BFLOAT16_NAN;
    else bfloat16Bits[index] = (bits + 0x7fff + ((bits >>> 16) & 1)) >>> 16;
  }
  return new Uint8Array(bfloat16Bits.buffer);
}

/** Reads `rowCount` rows from `startRowIndex` as float32. The default is the entire tensor. */
export async function readFloats(
  tensor: Tensor,
  startRowIndex = 0,
  rowCount = tensor.shape[0] ?? 1,
) {
  const width = countElements(tensor.shape.slice(1));
  return toFloats(await tensor.read(startRowIndex * width, rowCount * width), tensor.dtype);
}

/** Creates a tensor from a copy of `values`. */
export function createTensor(
  values: Float32Array,
  shape: readonly number[] = [values.length],
  dtype: TensorDtype = "float32",
): Tensor {
  if (countElements(shape) !== values.length) {
    throw new RangeError(`values.length ${values.length} does not match the shape [${shape}].`);
  }
  const bytes = toBytes(values.slice(), dtype);
  const width = ELEMENT_BYTES[dtype];
  return createLazyTensor(shape, dtype, (offset, count) =>
    bytes.slice(offset * width, (offset + count) * width),
  );
}
