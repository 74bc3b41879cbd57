import { mkdir, readFile, rename, symlink, truncate, writeFile } from "node:fs/promises";
import { join } from "node:path";
import test from "ava";
import { getTensorShapes } from "../../dist/lib/models/architecture.js";
import { openModel, openModelDescription } from "../../dist/lib/models/open.js";
import { createTensor, readFloats } from "../../dist/lib/models/tensor.js";
import { createTempDirectory } from "../support/cli.js";
import {
  copyReferenceModel,
  createUserMessages,
  EMBEDDING,
  editTensors,
  expectedError,
  FAMILIES,
  LM_HEAD,
  REFERENCE,
  readJson,
} from "./directories.js";

const INDEX = "model.safetensors.index.json";
const WEIGHTS = "model.safetensors";

for (const family of FAMILIES) {
  test(`${family} has the tensors that its architecture implies`, async (t) => {
    const { architecture, tensors, tokenizer } = await openModel(join(REFERENCE, family));
    const shapes = Object.fromEntries([...tensors].map(([name, { shape }]) => [name, shape]));
    t.deepEqual(shapes, Object.fromEntries(getTensorShapes(architecture)));
    t.like(architecture, { family, headDim: 16, vocabSize: tokenizer.size });
  });
}

test("a tensor stored in two shards is read from the one that the index names", async (t) => {
  const directory = await copyReferenceModel(t, "llama");
  const { weight_map: weightMap } = await readJson(directory, INDEX);
  for (const shard of new Set(Object.values(weightMap))) {
    await editTensors(join(directory, shard), (tensors) => {
      for (const name of Object.keys(weightMap)) {
        if (weightMap[name] !== shard) tensors.set(name, createTensor(Float32Array.of(7)));
      }
    });
  }
  const { tensors } = await openModel(directory);
  for (const [name, tensor] of (await openModel(join(REFERENCE, "llama"))).tensors) {
    t.deepEqual(await readFloats(tensors.get(name)), await readFloats(tensor));
  }
});

test("a missing shard or tensor throws an error that names it", async (t) => {
  const shard = "model-00002-of-00002.safetensors";
  const missingShard = await copyReferenceModel(t, "llama", { [shard]: null });
  await t.throwsAsync(openModel(missingShard), expectedError(/lacks the shard model-00002/));
  const wrongIndex = await copyReferenceModel(t, "llama", {
    [INDEX]: { weight_map: { ghost: shard } },
  });
  await t.throwsAsync(openModel(wrongIndex), expectedError(/lacks ghost/));
});

test("an untied model without an LM head throws", async (t) => {
  const directory = await copyReferenceModel(t, "qwen3", {
    "config.json": { tie_word_embeddings: false },
  });
  await t.throwsAsync(openModel(directory), expectedError(/no lm_head.weight/));
});

test("a tied LM head is loaded as the embedding only, under either stored name", async (t) => {
  for (const hasEmbedding of [true, false]) {
    const directory = await copyReferenceModel(t, "qwen3");
    await editTensors(join(directory, WEIGHTS), (tensors) => {
      tensors.set(LM_HEAD, tensors.get(EMBEDDING));
      tensors.set("model.layers.0.self_attn.rotary_emb.inv_freq", createTensor(Float32Array.of(1)));
      if (!hasEmbedding) tensors.delete(EMBEDDING);
    });
    const { architecture, tensors } = await openModel(directory);
    t.true(architecture.tiedEmbeddings);
    t.deepEqual([...tensors.keys()].sort(), [...getTensorShapes(architecture).keys()].sort());
  }
});

test("a stored LM head that differs from the embedding unties the model, with a warning", async (t) => {
  const directory = await copyReferenceModel(t, "qwen3");
  const embedding = (await openModel(directory)).tensors.get(EMBEDDING);
  const values = await readFloats(embedding);
  values[values.length - 1] += 1;
  await editTensors(join(directory, WEIGHTS), (tensors) =>
    tensors.set(LM_HEAD, createTensor(values, embedding.shape)),
  );
  const warnings = [];
  const model = await openModel(directory, { onNotice: (warning) => warnings.push(warning) });
  t.false(model.architecture.tiedEmbeddings);
  t.deepEqual(await readFloats(model.tensors.get(LM_HEAD)), values);
  t.regex(warnings.join(), /untied/);
});

test("a tokenizer larger than vocab_size throws", async (t) => {
  const directory = await copyReferenceModel(t, "qwen3", { "config.json": { vocab_size: 100 } });
  await t.throwsAsync(openModel(directory), expectedError(/267 tokens.*100/));
});

test("a byte-order mark and CRLF line endings do not change the model", async (t) => {
  const directory = await copyReferenceModel(t, "qwen3", {
    "chat_template.jinja": "{% if true %}\na\nb{% endif %}\n",
  });
  const originalModel = await openModel(directory);
  for (const name of originalModel.files.keys()) {
    const text = await readFile(join(directory, name), "utf8");
    await writeFile(join(directory, name), `\uFEFF${text.replaceAll("\n", "\r\n")}`);
  }
  const model = await openModel(directory);
  t.deepEqual(model.architecture, originalModel.architecture);
  t.deepEqual(
    await model.encodePrompt(createUserMessages("x")),
    await originalModel.tokenizer.encodeText("a\nb"),
  );
});

test("a run directory throws an error that names its latest checkpoint", async (t) => {
  const directory = await createTempDirectory(t);
  for (const step of ["9", "100", "20", "200.partial"])
    await mkdir(join(directory, `checkpoint-${step}`));
  await t.throwsAsync(
    openModel(directory),
    expectedError(/latest checkpoint is .*checkpoint-100\.$/),
  );
});

test("an incomplete model throws an error that names the cause", async (t) => {
  const empty = await createTempDirectory(t);
  const cases = [
    [empty, /no config.json/],
    [join(empty, "absent"), /neither a directory nor a hub id/],
    [join(REFERENCE, "qwen3", WEIGHTS), /is a file/],
    [await copyReferenceModel(t, "qwen3", { [WEIGHTS]: null }), /saved as safetensors/],
    [
      await copyReferenceModel(t, "qwen3", { [WEIGHTS]: "version https://git-lfs" }),
      /git lfs pull/,
    ],
    [await copyReferenceModel(t, "qwen3", { "tokenizer.json": null }), /no tokenizer.json/],
    [await copyReferenceModel(t, "qwen3", { "config.json": "{" }), /config.json is not valid JSON/],
    [await copyReferenceModel(t, "qwen3", { "config.json": "[]" }), /must contain a JSON object/],
    [
      await copyReferenceModel(t, "qwen3", { "config.json": null, "adapter_config.json": "{}" }),
      /adapter/,
    ],
  ];
  for (const [name, message] of cases) await t.throwsAsync(openModel(name), expectedError(message));
});

test("a shard name or symlink that resolves outside the directory throws", async (t) => {
  const weightMap = { weight_map: { [LM_HEAD]: "../other.safetensors" } };
  const escapingIndex = await copyReferenceModel(t, "llama", { [INDEX]: weightMap });
  await t.throwsAsync(openModel(escapingIndex), expectedError(/in the same directory/));
  for (const name of [WEIGHTS, "chat_template.jinja"]) {
    const directory = await copyReferenceModel(t, "qwen3");
    const externalPath = `${directory}-${name}`;
    await rename(join(directory, name), externalPath);
    await symlink(externalPath, join(directory, name));
    await t.throwsAsync(openModel(directory), expectedError(/resolves outside/));
  }
});

test("a symlink to the model directory is followed", async (t) => {
  const link = join(await createTempDirectory(t), "link");
  await symlink(join(REFERENCE, "qwen3"), link);
  t.is((await openModel(link)).architecture.family, "qwen3");
});

test("files above the size or nesting limit throw", async (t) => {
  const large = await copyReferenceModel(t, "qwen3");
  await truncate(join(large, "tokenizer.json"), 2 ** 32);
  await t.throwsAsync(openModel(large), expectedError(/over the limit of 64 MiB/));
  const nestedDirectory = await copyReferenceModel(t, "qwen3", {
    "config.json": `{"a":${"[".repeat(500_000)}`,
  });
  await t.throwsAsync(openModel(nestedDirectory), expectedError(/limit of 64 levels/));
  const quotedDirectory = await copyReferenceModel(t, "qwen3", {
    "config.json": { note: `\\"${"[".repeat(99)}` },
  });
  await t.notThrowsAsync(openModel(quotedDirectory));
});

test("openModelDescription requires neither weights nor a tokenizer", async (t) => {
  const { architecture } = await openModel(join(REFERENCE, "qwen3"));
  const described = await openModelDescription(
    await copyReferenceModel(t, "qwen3", { [WEIGHTS]: null }),
  );
  t.deepEqual(described.architecture, architecture);
  t.is(described.tokenizer.size, 267);
  const configOnly = await copyReferenceModel(t, "qwen3", {
    [WEIGHTS]: null,
    "tokenizer.json": null,
  });
  t.is((await openModelDescription(configOnly)).tokenizer, undefined);
});
