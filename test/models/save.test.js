import { readdir, readFile } from "node:fs/promises";
import { join } from "node:path";
import test from "ava";
import { addTokens } from "../../dist/lib/models/add-tokens.js";
import { openModel } from "../../dist/lib/models/open.js";
import { createRandomModel } from "../../dist/lib/models/random.js";
import { writeModel } from "../../dist/lib/models/save.js";
import { readFloats, toFloats } from "../../dist/lib/models/tensor.js";
import { createTempDirectory } from "../support/cli.js";
import {
  createUserMessages,
  EMBEDDING,
  expectedError,
  FAMILIES,
  LM_HEAD,
  REFERENCE,
  readJson,
  TINY,
} from "./directories.js";

const TAGS = ["<think>", "</think>"];

async function saveModel(t, model, options = {}) {
  const directory = join(await createTempDirectory(t), "saved");
  await writeModel(directory, model, { tensors: model.tensors, dtype: "float32", ...options });
  return directory;
}

async function assertSameModel(t, actual, expected) {
  t.deepEqual(actual.architecture, expected.architecture);
  t.deepEqual(actual.stopTokenIds, expected.stopTokenIds);
  t.deepEqual(
    await actual.encodePrompt(createUserMessages("a b")),
    await expected.encodePrompt(createUserMessages("a b")),
  );
  t.is(actual.tensors.size, expected.tensors.size);
  for (const [name, tensor] of expected.tensors) {
    t.is(actual.tensors.get(name).dtype, tensor.dtype);
    t.deepEqual(await readFloats(actual.tensors.get(name)), await readFloats(tensor));
  }
}

for (const family of FAMILIES) {
  test(`${family} with new tokens round-trips through writeModel`, async (t) => {
    const model = await addTokens(await openModel(join(REFERENCE, family)), ["<a>", "<b>"]);
    const reopened = await openModel(await saveModel(t, model));
    await assertSameModel(t, reopened, model);
    const rows = model.architecture.vocabSize;
    t.deepEqual(await reopened.tokenizer.encodeRaw("<a><b>"), [rows - 2, rows - 1]);
  });
}

test("a large model is written in shards", async (t) => {
  const model = await createRandomModel({
    config: TINY,
    seed: 1,
    words: ["a", "b"],
    dtype: "bfloat16",
  });
  const directory = await saveModel(t, model, { shardBytes: 2000 });
  t.true((await readdir(directory)).filter((name) => /^model-0000\d-of-/.test(name)).length > 2);
  await assertSameModel(t, await openModel(directory), model);
});

test("the saved config has the RoPE and dtype keys of both Transformers 4 and 5", async (t) => {
  const model = await openModel(join(REFERENCE, "qwen2"));
  const directory = await saveModel(t, model, { dtype: "bfloat16" });
  const scaling = { rope_type: "yarn", factor: 4, original_max_position_embeddings: 256 };
  t.like(await readJson(directory, "config.json"), {
    dtype: "bfloat16",
    torch_dtype: "bfloat16",
    rope_theta: 1000,
    rope_scaling: scaling,
    rope_parameters: { ...scaling, rope_theta: 1000 },
  });
  t.regex(await readFile(join(directory, "config.json"), "utf8"), /"factor": 4\.0,/);
  t.deepEqual(
    (await readJson(directory, "generation_config.json")).eos_token_id,
    model.stopTokenIds,
  );
  t.is((await openModel(directory)).tensors.get(EMBEDDING).dtype, "float32");
});

test("writeModel throws if the directory contains a model", async (t) => {
  const model = await createRandomModel({ config: TINY, seed: 1, words: ["a", "b"] });
  const directory = await saveModel(t, model);
  const writePromise = writeModel(directory, model, { tensors: new Map(), dtype: "float32" });
  await t.throwsAsync(writePromise, expectedError(/already contains a model/));
  await assertSameModel(t, await openModel(directory), model);
});

test("addTokens returns the same model if it has the tokens", async (t) => {
  const model = await openModel(join(REFERENCE, "qwen3"));
  t.is(await addTokens(model, TAGS), model);
});

const words = Array.from({ length: 98 }, (_, index) => `w${index}`);
const createUntaggedModel = (rows, dtype) =>
  createRandomModel({ config: { ...TINY, vocab_size: rows }, seed: 1, words, tags: false, dtype });
const computeDistance = (left, right) =>
  Math.hypot(...left.map((value, index) => value - right[index]));

for (const [rows, rowsAfter, dtype] of [
  [100, 102, "bfloat16"],
  [101, 102, "float32"],
  [110, 110, "bfloat16"],
]) {
  test(`new token rows have the variance of existing rows, with ${rows - 100} unused rows`, async (t) => {
    const before = await createUntaggedModel(rows, dtype);
    const after = await addTokens(before, TAGS);
    const repeated = await addTokens(before, TAGS);
    t.is(before.tokenizer.tokenToId("<think>"), undefined);
    t.deepEqual(await after.tokenizer.encodeRaw("<think></think>"), [100, 101]);
    t.is(after.architecture.vocabSize, rowsAfter);

    const width = TINY.hidden_size;
    for (const name of [EMBEDDING, LM_HEAD]) {
      const oldValues = await readFloats(before.tensors.get(name));
      const values = await readFloats(after.tensors.get(name));
      const getRow = (index) => values.slice(index * width, (index + 1) * width);
      t.deepEqual(values.slice(0, 100 * width), oldValues.slice(0, 100 * width));
      t.deepEqual(values.slice(102 * width), oldValues.slice(102 * width));
      t.deepEqual(values, await readFloats(repeated.tensors.get(name)));

      const mean = new Array(width).fill(0);
      for (let index = 0; index < 100 * width; index++)
        mean[index % width] += oldValues[index] / 100;
      const referenceDistance = computeDistance(getRow(0), mean);
      for (const index of [100, 101]) {
        t.true(Math.abs(Math.log2(computeDistance(getRow(index), mean) / referenceDistance)) < 1);
      }
      t.true(computeDistance(getRow(100), getRow(101)) > referenceDistance / 2);

      for (let first = 99 * width; first + 7 <= values.length; first += 7) {
        const chunk = await after.tensors.get(name).read(first, 7);
        t.deepEqual(toFloats(chunk, dtype), values.slice(first, first + 7));
      }
    }
  });
}

test("a regular token that becomes an added token keeps its id and row", async (t) => {
  const before = await createUntaggedModel(100);
  const after = await addTokens(before, ["w5"]);
  t.deepEqual(await after.tokenizer.encodeRaw("w5"), [5]);
  t.notDeepEqual(await after.tokenizer.encodeText("w5"), [5]);
  await assertSameModel(t, after, before);
});
