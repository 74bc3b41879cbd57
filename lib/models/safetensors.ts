import type { Stats } from "node:fs";
import { constants, type FileHandle, open } from "node:fs/promises";
import { resolve } from "node:path";
import { z } from "zod";
import { CerlError, getErrorMessage } from "../common/errors.js";
import { type JsonObject, parseObject, parseWithSchema } from "../common/json.js";
import { writeFileAtomic } from "../common/write-file.js";
import { MEBIBYTE } from "../hub/files.js";
import { countBytes, createLazyTensor, ELEMENT_BYTES, readChunks } from "./tensor.js";
import type { Tensor, TensorDtype, Tensors } from "./types.js";

// File format: the header length (8 bytes), the JSON header, then the tensor data.
const LENGTH_BYTES = 8;
const METADATA_KEY = "__metadata__";
const MAX_HEADER_BYTES = 16 * MEBIBYTE;
const MAX_DIMENSIONS = 8;
const MAX_READ_BYTES = 1024 * MEBIBYTE;
const LFS_POINTER_PREFIX = "version ";

const DTYPE_CODES = { float32: "F32", bfloat16: "BF16", float16: "F16" };
const DTYPES = Object.keys(DTYPE_CODES) as TensorDtype[];

const sizeSchema = z.int().nonnegative();
const entrySchema = z.object({
  dtype: z.string(),
  shape: z.array(sizeSchema).max(MAX_DIMENSIONS),
  data_offsets: z.tuple([sizeSchema, sizeSchema]),
});

async function withFile<Result>(
  path: string,
  callback: (file: FileHandle, stats: Stats) => Promise<Result>,
): Promise<Result> {
  try {
    // Without O_NONBLOCK, opening a FIFO would block indefinitely.
    await using file = await open(path, constants.O_RDONLY | constants.O_NONBLOCK);
    return await callback(file, await file.stat());
  } catch (error) {
    if (error instanceof CerlError) throw error;
    throw new CerlError(`Cannot read ${path}: ${getErrorMessage(error)}`, { cause: error });
  }
}

async function readBytes(file: FileHandle, position: number, length: number): Promise<Buffer> {
  const bytes = Buffer.allocUnsafeSlow(length);
  for (let offset = 0; offset < length;) {
    const requestedBytes = Math.min(length - offset, MAX_READ_BYTES);
    const { bytesRead } = await file.read(bytes, offset, requestedBytes, position + offset);
    if (bytesRead === 0) throw new Error("the file is truncated. Copy or download it again.");
    offset += bytesRead;
  }
  return bytes;
}

async function readHeader(file: FileHandle, path: string): Promise<[JsonObject, number]> {
  const start = await readBytes(file, 0, LENGTH_BYTES);
  if (start.toString() === LFS_POINTER_PREFIX) {
    throw new Error("it is a Git LFS pointer, not the weights. Run `git lfs pull`.");
  }
  const length = Number(start.readBigUInt64LE());
  if (length > MAX_HEADER_BYTES) {
    throw new Error(
      `it is not a safetensors file, or its header is over the limit of ${MAX_HEADER_BYTES / MEBIBYTE} MiB.`,
    );
  }
  const text = (await readBytes(file, LENGTH_BYTES, length)).toString();
  return [parseObject(text, `The header of ${path}`), LENGTH_BYTES + length];
}

/** Validates the header and returns lazy tensors. No file descriptor stays open. */
export function readSafetensors(path: string): Promise<Tensors> {
  const absolutePath = resolve(path);
  return withFile(absolutePath, async (file, initialStats) => {
    const [header, dataStart] = await readHeader(file, path);
    const entries = Object.entries(header)
      .filter(([name]) => name !== METADATA_KEY)
      .map(([name, entry]) => ({
        name,
        ...parseWithSchema(entrySchema, entry, `${name} in ${path}`),
      }))
      .sort(({ data_offsets: a }, { data_offsets: b }) => a[0] - b[0] || a[1] - b[1]);

    const readRange = (position: number, length: number): Promise<Uint8Array> =>
      withFile(absolutePath, async (reopenedFile, stats) => {
        if (stats.size !== initialStats.size || stats.mtimeMs !== initialStats.mtimeMs) {
          throw new Error("it changed while it was in use.");
        }
        return new Uint8Array((await readBytes(reopenedFile, position, length)).buffer);
      });

    const tensors = new Map<string, Tensor>();
    let dataEnd = 0;
    for (const { name, dtype: dtypeCode, shape, data_offsets: offsets } of entries) {
      const dtype = DTYPES.find((candidate) => DTYPE_CODES[candidate] === dtypeCode);
      if (!dtype) throw new Error(`${name} has the dtype ${dtypeCode}, expected F32, BF16 or F16.`);
      const elementBytes = ELEMENT_BYTES[dtype];
      const [start, end] = offsets;
      if (start !== dataEnd) throw new Error(`${name} overlaps another tensor or follows a gap.`);
      const tensor = createLazyTensor(shape, dtype, (offset, count) =>
        readRange(dataStart + start + offset * elementBytes, count * elementBytes),
      );
      if (end - start !== countBytes(tensor)) {
        throw new Error(
          `${name} has ${end - start} bytes, which does not match ${dtypeCode} [${shape}].`,
        );
      }
      dataEnd = end;
      tensors.set(name, tensor);
    }
    if (dataStart + dataEnd !== initialStats.size) {
      throw new Error(
        `it has ${initialStats.size} bytes where its header describes ${dataStart + dataEnd}. ` +
          "Copy or download it again.",
      );
    }
    return tensors;
  });
}

async function* serializeTensors(tensors: Tensors): AsyncGenerator<Uint8Array> {
  // Sorting by descending element size aligns every tensor.
  const sortedTensors = [...tensors].sort(
    ([, a], [, b]) => ELEMENT_BYTES[b.dtype] - ELEMENT_BYTES[a.dtype],
  );
  const header = new Map<string, unknown>([[METADATA_KEY, { format: "pt" }]]);
  let offset = 0;
  for (const [name, tensor] of sortedTensors) {
    const end = offset + countBytes(tensor);
    const { dtype, shape } = tensor;
    header.set(name, { dtype: DTYPE_CODES[dtype], shape, data_offsets: [offset, end] });
    offset = end;
  }
  const text = JSON.stringify(Object.fromEntries(header));
  const paddedLength = Math.ceil(Buffer.byteLength(text) / LENGTH_BYTES) * LENGTH_BYTES;
  const start = Buffer.alloc(LENGTH_BYTES + paddedLength, " ");
  start.writeBigUInt64LE(BigInt(paddedLength));
  start.write(text, LENGTH_BYTES);
  yield start;

  for (const [name, tensor] of sortedTensors) {
    let byteCount = 0;
    for await (const chunk of readChunks(tensor)) {
      byteCount += chunk.length;
      yield chunk;
    }
    if (byteCount !== countBytes(tensor)) {
      throw new RangeError(`${name} returned ${byteCount} bytes, expected ${countBytes(tensor)}.`);
    }
  }
}

/** Streams each tensor in its dtype. The write is atomic and fsynced. */
export function writeSafetensors(path: string, tensors: Tensors): Promise<void> {
  return writeFileAtomic(path, serializeTensors(tensors));
}
