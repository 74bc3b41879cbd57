import { readFile } from "node:fs/promises";
import { join } from "node:path";
import test from "ava";
import * as fc from "fast-check";
import { addTokens } from "../../dist/lib/models/add-tokens.js";
import { openModel } from "../../dist/lib/models/open.js";
import { createRandomModel } from "../../dist/lib/models/random.js";
import { writeModel } from "../../dist/lib/models/save.js";
import { toFloats } from "../../dist/lib/models/tensor.js";
import {
  copyReferenceModel,
  createUserMessages,
  EMBEDDING,
  FAMILIES,
  LM_HEAD,
  REFERENCE,
  TINY,
} from "../models/directories.js";
import { createTempDirectory, runPython } from "../support/cli.js";

const SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct";
const PEER = join(import.meta.dirname, "model-peer.py");

const documentText = await readFile(new URL("../../docs/models.md", import.meta.url), "utf8");
const code = await readFile(PEER, "utf8");
const fragments = fc.constantFrom(
  " ",
  "  ",
  "\n",
  "\r\n",
  "\t",
  "12",
  "3",
  "½",
  "'s",
  "the",
  "a",
  "<",
);
const PLAIN_TEXTS = [
  ...documentText.replace(/<\S+>/g, "").split("\n\n"),
  code,
  "She paid $1,250.50 for  48 clips in 2024.\n\n  12 + 30 = <<12+30=42>>42\n#### 42",
  // At a message's edge, JavaScript and Python trim the last two differently: see docs/models.md.
  "cafe\u0301 é 中文 🙂 \u00a0\u0085\ufeff.",
  ...(await fc.sample(
    fc.array(fragments).map((parts) => parts.join("")),
    { seed: 1, numRuns: 300 },
  )),
  ...(await fc.sample(fc.string({ unit: "grapheme" }), { seed: 1, numRuns: 100 })),
];
const TEXTS = [...PLAIN_TEXTS, "a<think> b\n</think>the <|im_end|> <s> c</s><a><b> <eos>"];
const CONVERSATIONS = [
  ...PLAIN_TEXTS.map(createUserMessages),
  [
    { role: "system", content: "Be brief." },
    ...createUserMessages("a"),
    { role: "assistant", content: "b" },
    ...createUserMessages("the"),
  ],
];

function queryTransformers(requests) {
  const common = { texts: TEXTS, conversations: CONVERSATIONS, rows: null };
  return runPython(
    PEER,
    requests.map((request) => ({ ...common, ...request })),
  );
}

async function assertSameTokens(t, model, expected) {
  const { tokenizer } = model;
  t.is(tokenizer.size, expected.size);
  for (const [index, text] of TEXTS.entries()) {
    const label = `${model.name}: ${JSON.stringify(text)}`;
    t.deepEqual(await tokenizer.encodeRaw(text), expected.ids[index], label);
    t.is(await tokenizer.decode(expected.ids[index]), expected.decoded[index], label);
    if (index < PLAIN_TEXTS.length)
      t.deepEqual(await tokenizer.encodeText(text), expected.ids[index], label);
  }
  for (const [index, messages] of CONVERSATIONS.entries()) {
    t.deepEqual(await model.encodePrompt(messages), expected.prompts[index], model.name);
  }
}

test.serial("ids, text and prompts equal transformers'", async (t) => {
  const withTokenizerConfig = (changes) => ({ "tokenizer_config.json": changes });
  const names = [
    SMOL,
    ...FAMILIES.map((family) => join(REFERENCE, family)),
    await copyReferenceModel(t, "llama", withTokenizerConfig({ legacy: true })),
    await copyReferenceModel(t, "llama", withTokenizerConfig({ add_prefix_space: false })),
    await copyReferenceModel(
      t,
      "qwen2",
      withTokenizerConfig({ tokenizer_class: "LlamaTokenizerFast" }),
    ),
    await copyReferenceModel(
      t,
      "qwen3",
      withTokenizerConfig({ tokenizer_class: "GPT2Tokenizer", add_prefix_space: false }),
    ),
  ];
  const models = [];
  for (const name of names) models.push(await openModel(name));
  const responses = await queryTransformers(names.map((model) => ({ model })));
  for (const [index, model] of models.entries()) await assertSameTokens(t, model, responses[index]);
});

test.serial("transformers loads what is written, new tokens included", async (t) => {
  const models = [
    await addTokens(await openModel(SMOL), ["<think>", "</think>"]),
    await addTokens(
      await openModel(await copyReferenceModel(t, "llama", { "chat_template.jinja": null })),
      ["<a>", "<b>"],
    ),
    await addTokens(await openModel(join(REFERENCE, "qwen2")), ["<a>", "<b>"]),
    await createRandomModel({ config: TINY, seed: 1, words: ["a", "b", "the", "12", "3"] }),
    await createRandomModel({
      config: { ...TINY, model_type: "qwen3", num_key_value_heads: 1, vocab_size: 300 },
      seed: 1,
    }),
  ];
  const requests = [];
  for (const model of models) {
    const directory = await createTempDirectory(t);
    const { dtype } = model.tensors.get(EMBEDDING);
    const shardBytes = model.name === SMOL ? 1e8 : undefined;
    await writeModel(directory, model, { tensors: model.tensors, dtype, shardBytes });
    requests.push({ model: directory, rows: [0, model.tokenizer.size - 1] });
  }

  for (const [index, response] of (await queryTransformers(requests)).entries()) {
    const model = models[index];
    const head = model.tensors.get(LM_HEAD) ?? model.tensors.get(EMBEDDING);
    const [, width] = head.shape;
    const readRow = async (row) => [...toFloats(await head.read(row * width, width), head.dtype)];
    await assertSameTokens(t, model, response);
    const { ropeFrequencies, ...weights } = response.weights;
    for (const [pair, frequency] of model.architecture.ropeFrequencies.entries()) {
      t.true(Math.abs(frequency / ropeFrequencies[pair] - 1) <= 2 ** -22);
    }
    t.deepEqual(weights, {
      problems: [],
      dtype: `torch.${head.dtype}`,
      stopTokenIds: model.stopTokenIds,
      headRows: await Promise.all(requests[index].rows.map(readRow)),
    });
  }
});
