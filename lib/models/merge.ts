/** Lazy matrices with an adapter merged in. Each chunk is computed when it is read. */
import { setImmediate } from "node:timers/promises";
import { countElements, createLazyTensor, ELEMENT_BYTES, readFloats, toBytes } from "./tensor.js";
import type { Tensor } from "./types.js";

/** The number of multiplications between event loop yields: a few milliseconds of CPU time. */
const PRODUCTS_PER_YIELD = 2 ** 23;

/** A lazy float32 copy of `matrix`. `editRows` mutates complete rows from `startRowIndex`. */
function createEditedMatrix(
  matrix: Tensor,
  editRows: (values: Float32Array, startRowIndex: number) => Promise<void>,
): Tensor {
  const [, width] = matrix.shape;
  return createLazyTensor(matrix.shape, "float32", async (offset, count) => {
    const startRowIndex = Math.floor(offset / width);
    const start = offset % width;
    const values = await readFloats(matrix, startRowIndex, Math.ceil((start + count) / width));
    await editRows(values, startRowIndex);
    return toBytes(values.subarray(start, start + count), "float32");
  });
}

function addScaled(sums: Float64Array, values: Float32Array, factor: number): void {
  for (let index = 0; index < sums.length; index++) sums[index] += factor * values[index];
}

/** Returns the lazy matrix `weight + scale * loraB * loraA`. */
export function mergeLora(weight: Tensor, loraB: Tensor, loraA: Tensor, scale: number): Tensor {
  const [rank, width] = loraA.shape;
  const rowsPerYield = Math.ceil(PRODUCTS_PER_YIELD / (rank * width));
  return createEditedMatrix(weight, async (values, startRowIndex) => {
    const [bValues, aValues] = await Promise.all([readFloats(loraB), readFloats(loraA)]);
    const aRows = Array.from({ length: rank }, (_, rankIndex) =>
      aValues.subarray(rankIndex * width),
    );
    const sums = new Float64Array(width);
    for (let rowIndex = 0; rowIndex < values.length / width; rowIndex++) {
      if (rowIndex % rowsPerYield === 0) await setImmediate();
      sums.set(values.subarray(rowIndex * width, (rowIndex + 1) * width));
      for (let rankIndex = 0; rankIndex < rank; rankIndex++) {
        addScaled(
          sums,
          aRows[rankIndex],
          scale * bValues[(startRowIndex + rowIndex) * rank + rankIndex],
        );
      }
      values.set(sums, rowIndex * width);
    }
  });
}

/** Row i of `rows` replaces row tokens[i] of `table`. */
export function replaceRows(table: Tensor, tokenIds: readonly number[], rows: Tensor): Tensor {
  const [, width] = table.shape;
  return createEditedMatrix(table, async (values, startRowIndex) => {
    for (const [index, tokenId] of tokenIds.entries()) {
      const offset = (tokenId - startRowIndex) * width;
      if (offset < 0 || offset >= values.length) continue;
      values.set(await readFloats(rows, index, 1), offset);
    }
  });
}

/** Pads `table` with zeros to `rowCount` rows. */
export function padRows(table: Tensor, rowCount: number): Tensor {
  return createLazyTensor(table.shape.with(0, rowCount), table.dtype, async (offset, count) => {
    const storedCount = Math.min(count, countElements(table.shape) - offset);
    if (storedCount === count) return table.read(offset, count);
    const bytes = new Uint8Array(count * ELEMENT_BYTES[table.dtype]);
    if (storedCount > 0) bytes.set(await table.read(offset, storedCount));
    return bytes;
  });
}
