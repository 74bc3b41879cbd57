import test from "ava";
import { getTensorShapes, parseArchitecture } from "../../dist/lib/models/architecture.js";
import { createRandomModel } from "../../dist/lib/models/random.js";
import { SHAPES } from "../../dist/lib/models/shapes.js";
import { countElements, readFloats, toBytes, toFloats } from "../../dist/lib/models/tensor.js";
import { createUserMessages, EMBEDDING, expectedError, LM_HEAD, TINY } from "./directories.js";

const config = { ...TINY, hidden_size: 256, vocab_size: 1024 };
const readValues = async (options, name = EMBEDDING) =>
  readFloats((await createRandomModel({ config, seed: 1, ...options })).tensors.get(name));

function computeMeanProduct(left, right, lag = 0) {
  let sum = 0;
  for (let index = lag; index < left.length; index++) sum += left[index] * right[index - lag];
  return sum / (left.length - lag);
}

test("values are normally distributed and uncorrelated across indices, tensors and seeds", async (t) => {
  const getDeviation = () => 1;
  const values = await readValues({ deviation: getDeviation });
  const squares = values.map((value) => value ** 2);
  const tolerance = 5 / Math.sqrt(values.length);
  t.true(Math.abs(computeMeanProduct(values, values) - 1) < 0.03);
  t.true(Math.abs(computeMeanProduct(squares, squares) - 3) < 0.2);
  t.true(Math.abs(computeMeanProduct(values, values.map(getDeviation))) < tolerance);
  for (const lag of [1, 2, 3, 4, 256, 512, 1024, 4096, 65536, 131072]) {
    t.true(
      Math.abs(computeMeanProduct(values, values, lag)) < tolerance * Math.SQRT2,
      `lag ${lag}`,
    );
  }
  t.true(
    Math.abs(computeMeanProduct(values, await readValues({ deviation: getDeviation }, LM_HEAD))) <
      tolerance,
  );
  t.true(
    Math.abs(computeMeanProduct(values, await readValues({ deviation: getDeviation, seed: 2 }))) <
      tolerance,
  );
});

test("a seed yields the same values for any chunking and either dtype", async (t) => {
  const allValues = await readValues({});
  for (const dtype of ["float32", "bfloat16"]) {
    const tensor = (await createRandomModel({ config, seed: 1, dtype })).tensors.get(EMBEDDING);
    for (const first of [0, 1, 1001]) {
      for (const count of [0, 1, 6, 7]) {
        const expected = toFloats(toBytes(allValues.slice(first, first + count), dtype), dtype);
        t.deepEqual(toFloats(await tensor.read(first, count), dtype), expected);
      }
    }
  }
});

test("norm weights are 1 and biases are 0 unless vectorDeviation is set", async (t) => {
  const biased = { config: { ...config, mlp_bias: true } };
  const bias = "model.layers.0.mlp.up_proj.bias";
  t.true(
    (await readValues({ deviation: () => 1 }, "model.norm.weight")).every((value) => value === 1),
  );
  t.true((await readValues(biased, bias)).every((value) => value === 0));
  t.true(
    (await readValues({ ...biased, vectorDeviation: 0.1 }, bias)).every((value) => value !== 0),
  );
  await t.throwsAsync(
    readValues({ deviation: () => Number.NaN }),
    expectedError(/deviation of model/),
  );
});

test("a word-level model splits at white space and joins with single spaces", async (t) => {
  const model = await createRandomModel({
    config: TINY,
    seed: 1,
    words: ["a:5", "b+3", "7", "<think>"],
  });
  const { tokenizer } = model;
  const [unknown, open, close, end] = ["<unk>", "<think>", "</think>", "<eos>"].map((token) =>
    tokenizer.tokenToId(token),
  );
  t.is(tokenizer.size, 7);
  t.is(model.architecture.vocabSize, 7);
  t.deepEqual(model.stopTokenIds, [end]);
  t.deepEqual(await tokenizer.encodeText(" 7\n a:5\tconstructor <think>"), [
    2,
    0,
    unknown,
    unknown,
  ]);
  t.deepEqual(await tokenizer.encodeRaw("7<think>b+3 </think>"), [2, open, 1, close]);
  t.deepEqual(
    await model.encodePrompt([...createUserMessages("a:5 b+3"), ...createUserMessages("7")]),
    [0, 1, 2],
  );
  t.is(await tokenizer.decode([0, open, 2, close, end]), "a:5 <think> 7 </think> <eos>");
  await t.throwsAsync(
    createRandomModel({ config: TINY, seed: 1, words: ["a b"] }),
    expectedError(/white space/),
  );
});

test("without words, the tokenizer covers the vocabulary", async (t) => {
  for (const size of [32, 258, 259, 300]) {
    const { tokenizer } = await createRandomModel({
      config: { ...TINY, vocab_size: size },
      seed: 1,
    });
    t.is(tokenizer.size, size);
    const texts = await Promise.all(
      Array.from({ length: size }, (_, id) => tokenizer.decode([id])),
    );
    t.false(texts.includes(""));
    if (size >= 259) t.deepEqual(await tokenizer.encodeText("é 中\n"), [...Buffer.from("é 中\n")]);
  }
});

test("the named shapes have the published models' parameter counts", (t) => {
  const counts = Object.entries(SHAPES).map(([name, shape]) => {
    const shapes = [...getTensorShapes(parseArchitecture(shape, name)).values()];
    return [name, shapes.reduce((sum, tensorShape) => sum + countElements(tensorShape), 0)];
  });
  t.deepEqual(Object.fromEntries(counts), {
    "SmolLM2-135M": 134_515_008,
    "Qwen3-0.6B": 596_049_920,
    "Qwen3-1.7B": 1_720_574_976,
    "Qwen3-8B": 8_190_735_360,
  });
});
