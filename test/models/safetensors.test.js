import { open, readdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import test from "ava";
import * as fc from "fast-check";
import { readSafetensors, writeSafetensors } from "../../dist/lib/models/safetensors.js";
import { createTensor, readFloats, toBytes, toFloats } from "../../dist/lib/models/tensor.js";
import { createTempDirectory } from "../support/cli.js";
import { expectedError } from "./directories.js";

function createFileBytes(header, dataBytes = 0) {
  const text = Buffer.from(JSON.stringify(header));
  const length = Buffer.alloc(8);
  length.writeBigUInt64LE(BigInt(text.length));
  return Buffer.concat([length, text, Buffer.alloc(dataBytes)]);
}

const createFloatEntry = (count, start) => ({
  dtype: "F32",
  shape: [count],
  data_offsets: [start, start + 4 * count],
});

test("tensors of every dtype and shape round-trip", async (t) => {
  const path = join(await createTempDirectory(t), "file");
  const tensors = new Map([
    ["odd", createTensor(Float32Array.of(1, -2, 0.5), [3], "bfloat16")],
    ["中", createTensor(Float32Array.of(1, 2, 3, 4, 5, 6), [2, 3])],
    ["__proto__", createTensor(Float32Array.of(0.25), [], "float16")],
    ["empty", createTensor(new Float32Array(0), [0, 4])],
  ]);
  await writeSafetensors(path, tensors);
  const read = await readSafetensors(path);
  t.is(read.size, tensors.size);
  for (const [name, tensor] of tensors) {
    t.like(read.get(name), { shape: tensor.shape, dtype: tensor.dtype });
    t.deepEqual(await readFloats(read.get(name)), await readFloats(tensor));
  }
  t.deepEqual(toFloats(await read.get("中").read(3, 2), "float32"), Float32Array.of(4, 5));
  await t.throwsAsync(read.get("中").read(5, 2), { instanceOf: RangeError });
});

test("tensors beyond offsets 2^31 and 2^32 are read correctly in under 512 MiB", async (t) => {
  const path = join(await createTempDirectory(t), "sparse");
  const count = 2 ** 30 + 2;
  const header = createFileBytes({
    large: createFloatEntry(count, 0),
    last: createFloatEntry(1, 4 * count),
  });
  const file = await open(path, "w");
  await file.write(header);
  for (const [value, element] of [2 ** 29 + 1, 2 ** 30 + 1, count].entries()) {
    await file.write(Float32Array.of(value + 1), 0, 4, header.length + 4 * element);
  }
  await file.close();
  const tensors = await readSafetensors(path);
  const readPair = async (first) => [
    ...toFloats(await tensors.get("large").read(first, 2), "float32"),
  ];
  t.deepEqual(await readPair(2 ** 29), [0, 1]);
  t.deepEqual(await readPair(2 ** 30), [0, 2]);
  t.deepEqual([...(await readFloats(tensors.get("last")))], [3]);
  t.true(process.resourceUsage().maxRSS * 1024 < 2 ** 29);
});

test("a corrupt file throws an error that states the cause", async (t) => {
  const path = join(await createTempDirectory(t), "file");
  const cases = [
    [Buffer.alloc(3), /truncated/],
    [Buffer.alloc(8, 0xff), /limit of 16 MiB/],
    [createFileBytes({ a: createFloatEntry(2, 0) }, 4), /where its header describes/],
    [createFileBytes({ a: createFloatEntry(2, 0), b: createFloatEntry(2, 4) }, 12), /b overlaps/],
    [
      createFileBytes({ a: { ...createFloatEntry(2, 0), shape: [2 ** 40, 2 ** 40] } }, 8),
      /does not match/,
    ],
    [createFileBytes({ a: { ...createFloatEntry(2, 0), dtype: "I32" } }, 8), /dtype I32/],
    [createFileBytes({ a: createFloatEntry(2, -8) }), /data_offsets/],
  ];
  for (const [bytes, message] of cases) {
    await writeFile(path, bytes);
    await t.throwsAsync(readSafetensors(path), expectedError(message));
  }
});

test("a file with any byte changed throws a CerlError or is fully readable", async (t) => {
  const path = join(await createTempDirectory(t), "file");
  const original = createFileBytes({ a: createFloatEntry(2, 0), b: createFloatEntry(3, 8) }, 20);
  const changeByte = async (index, value) => {
    await writeFile(path, Buffer.from(original).fill(value, index, index + 1));
    const tensors = await readSafetensors(path).catch(
      (error) => t.is(error.name, "CerlError") && [],
    );
    for (const tensor of tensors.values()) await t.notThrowsAsync(readFloats(tensor));
  };
  const property = fc.property(fc.nat(original.length - 1), fc.nat(255), changeByte);
  await fc.assert(property, { seed: 1, numRuns: 200 });
});

test("reading a tensor throws if its file has changed", async (t) => {
  const path = join(await createTempDirectory(t), "file");
  await writeFile(path, createFileBytes({ a: createFloatEntry(2, 0) }, 8));
  const tensors = await readSafetensors(path);
  await writeFile(path, createFileBytes({ a: createFloatEntry(3, 0) }, 12));
  await t.throwsAsync(tensors.get("a").read(0, 1), expectedError(/changed while/));
});

test("a failed write preserves the old file and leaves no temporary file", async (t) => {
  const directory = await createTempDirectory(t);
  const path = join(directory, "file");
  await writeSafetensors(path, new Map([["old", createTensor(Float32Array.of(1))]]));
  for (const read of [() => Promise.reject(new Error("lost")), async () => new Uint8Array(1)]) {
    await t.throwsAsync(
      writeSafetensors(path, new Map([["new", { shape: [1], dtype: "float32", read }]])),
    );
    t.deepEqual(await readdir(directory), ["file"]);
    t.true((await readSafetensors(path)).has("old"));
  }
  await t.throwsAsync(
    writeSafetensors(join(directory, "a", "b"), new Map()),
    expectedError(/Cannot write/),
  );
});

test("every 16-bit value round-trips through float32, and other values round to nearest", (t) => {
  const all = new Uint8Array(Uint16Array.from({ length: 2 ** 16 }, (_, bits) => bits).buffer);
  const roundToDtype = (values, dtype) => toFloats(toBytes(values, dtype), dtype);
  for (const dtype of ["bfloat16", "float16"]) {
    const values = toFloats(all, dtype);
    t.true(roundToDtype(values, dtype).every((value, index) => Object.is(value, values[index])));
  }
  const halves = toFloats(all, "float16");
  t.deepEqual(
    [1, 0x400, 0x3c00, 0xfbff].map((bits) => halves[bits]),
    [2 ** -24, 2 ** -14, 1, -65504],
  );
  const unrepresentable = Float32Array.of(1 + 2 ** -8, 1 + 3 * 2 ** -8, 1.006);
  t.deepEqual([...roundToDtype(unrepresentable, "bfloat16")], [1, 1 + 2 ** -6, 1 + 2 ** -7]);
});
