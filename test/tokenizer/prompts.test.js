import { join } from "node:path";
import test from "ava";
import * as fc from "fast-check";
import { openModel } from "../../dist/lib/models/open.js";
import { createRandomModel } from "../../dist/lib/models/random.js";
import { createByteLevel } from "../../dist/lib/tokenizer/tokenizer-spec.js";
import {
  copyReferenceModel,
  createUserMessages,
  expectedError,
  FAMILIES,
  REFERENCE,
  readJson,
  TINY,
} from "../models/directories.js";
import { readLines } from "../support/cli.js";

const TEMPLATE = "chat_template.jinja";
const ADDED_TOKENS = ["<think>", "</think>", "<|im_end|>", "<|im_start|>", "<s>", "</s>", "<eos>"];

const openWithTemplate = async (t, template, family = "qwen3") =>
  openModel(await copyReferenceModel(t, family, { [TEMPLATE]: template }));
const renderPrompt = async (model, messages) =>
  model.tokenizer.decode(await model.encodePrompt(messages));

function filterAddedIds(ids, tokenizer) {
  const added = ADDED_TOKENS.map((token) => tokenizer.tokenToId(token));
  return ids.filter((id) => added.includes(id));
}

for (const family of FAMILIES) {
  test(`${family} encodes and decodes conversations like transformers`, async (t) => {
    const model = await openModel(join(REFERENCE, family));
    const prompts = await readLines(REFERENCE, family, "prompts.jsonl");
    for (const { messages, ids, text } of prompts) {
      t.deepEqual(await model.encodePrompt(messages), ids);
      t.deepEqual(await model.tokenizer.encodeRaw(text), ids);
      t.is(await model.tokenizer.decode(ids), text);
    }
  });
}

test("user text round-trips and never encodes to an added token", async (t) => {
  const models = [
    await openModel(join(REFERENCE, "llama")),
    await openModel(join(REFERENCE, "qwen3")),
    await createRandomModel({ config: { ...TINY, vocab_size: 300 }, seed: 0 }),
  ];
  const parts = fc.constantFrom(...ADDED_TOKENS, "<", "think>", "the", "$&", "\uE000", "0;", "中");
  const texts = fc.array(parts, { minLength: 1 }).map((chosen) => chosen.join(""));
  for (const model of models) {
    const { tokenizer } = model;
    const templateIds = filterAddedIds(
      await model.encodePrompt(createUserMessages("x")),
      tokenizer,
    );
    const checkText = async (text) => {
      const ids = await tokenizer.encodeText(text);
      t.deepEqual(filterAddedIds(ids, tokenizer), []);
      t.is(await tokenizer.decode(ids), text);
      const prompt = await model.encodePrompt(createUserMessages(text));
      t.deepEqual(filterAddedIds(prompt, tokenizer), templateIds);
      t.true((await tokenizer.decode(prompt)).includes(text));
    };
    await fc.assert(fc.property(texts, checkText), { seed: 1, numRuns: 50 });
    t.deepEqual(await tokenizer.encodeRaw("<think>"), [tokenizer.tokenToId("<think>")]);
  }
});

test("adjacent messages cannot form an added token", async (t) => {
  const model = await openWithTemplate(
    t,
    "{% for m in messages %}{{ m.content | trim }}{% endfor %}",
  );
  const ids = await model.encodePrompt([
    ...createUserMessages("<th "),
    ...createUserMessages("in"),
    ...createUserMessages("k>"),
  ]);
  t.deepEqual(ids, await model.tokenizer.encodeText("<think>"));
});

test("BPE merges cannot produce an added token", async (t) => {
  const { added_tokens: added } = await readJson(join(REFERENCE, "qwen3"), "tokenizer.json");
  const tokens = [...added, { ...added[0], id: 257, content: "the" }];
  const { tokenizer } = await openModel(
    await copyReferenceModel(t, "qwen3", { "tokenizer.json": { added_tokens: tokens } }),
  );
  t.deepEqual(await tokenizer.encodeRaw("the"), [257]);
  t.deepEqual(await tokenizer.encodeText("the"), [
    tokenizer.tokenToId("th"),
    tokenizer.tokenToId("e"),
  ]);
});

test("a template that splits on a think tag cannot truncate message content", async (t) => {
  const model = await openWithTemplate(t, "{{ messages[0].content.split('</think>')[-1] }}");
  t.is(await renderPrompt(model, [{ role: "assistant", content: "A1</think>A2" }]), "A1</think>A2");
});

test("a <think> emitted by the template encodes to the added token", async (t) => {
  const model = await openWithTemplate(t, "{{ messages[0].content }}<think>\n\n");
  const ids = await model.encodePrompt(createUserMessages("x"));
  t.deepEqual(ids.slice(-2), [
    model.tokenizer.tokenToId("<think>"),
    model.tokenizer.tokenToId("Ċ"),
  ]);
});

test("a prompt has one BOS, with or without a template", async (t) => {
  for (const changes of [{}, { [TEMPLATE]: null }]) {
    const model = await openModel(await copyReferenceModel(t, "llama", changes));
    const bos = model.tokenizer.tokenToId("<s>");
    t.is((await model.encodePrompt(createUserMessages("the"))).lastIndexOf(bos), 0);
    t.false((await model.tokenizer.encodeRaw("the")).includes(bos));
  }
});

test("a model without a template uses the fallback and stores it in its files", async (t) => {
  const model = await openWithTemplate(t, null);
  const messages = [
    { role: "system", content: "Be brief." },
    ...createUserMessages("One?"),
    { role: "assistant", content: " 1" },
    ...createUserMessages("Two?"),
  ];
  const expected = "Be brief.\n\nUser: One?\n\nAssistant: 1<|im_end|>\n\nUser: Two?\n\nAssistant:";
  t.is(await renderPrompt(model, messages), expected);
  t.true(model.files.has(TEMPLATE));
});

test("chat_template.jinja overrides the config's template, which may be a list", async (t) => {
  const list = [
    { name: "tool_use", template: "tools" },
    { name: "default", template: "listed" },
  ];
  const cases = [
    ["file", "inline", "file"],
    [null, "inline", "inline"],
    [null, list, "listed"],
  ];
  for (const [file, inline, expected] of cases) {
    const changes = { [TEMPLATE]: file, "tokenizer_config.json": { chat_template: inline } };
    const model = await openModel(await copyReferenceModel(t, "qwen3", changes));
    t.is(await renderPrompt(model, createUserMessages("x")), expected);
  }
});

test("stopTokenIds has every declared id, with the end-of-turn token first", async (t) => {
  const directory = await copyReferenceModel(t, "qwen3", {
    "tokenizer_config.json": { eos_token: { content: "<|endoftext|>" } },
    "generation_config.json": { eos_token_id: [5, 262, 9999] },
    "config.json": { eos_token_id: 7 },
  });
  const { stopTokenIds, tokenizer } = await openModel(directory);
  t.deepEqual(stopTokenIds, [
    tokenizer.tokenToId("<|im_end|>"),
    tokenizer.tokenToId("<|endoftext|>"),
    5,
    7,
  ]);
});

test("opening a model without a stop token throws", async (t) => {
  const directory = await copyReferenceModel(t, "qwen3", {
    "tokenizer_config.json": { eos_token: null },
    "generation_config.json": null,
    "config.json": { eos_token_id: null },
  });
  await t.throwsAsync(openModel(directory), expectedError(/Set eos_token_id/));
});

test("tokenizer_class overrides tokenizer.json, as in transformers", async (t) => {
  const preTokenizer = createByteLevel(false, true);
  const countDigitTokens = async (family, className) => {
    const directory = await copyReferenceModel(t, family, {
      "tokenizer.json": { pre_tokenizer: preTokenizer },
      "tokenizer_config.json": { tokenizer_class: className },
    });
    return (await (await openModel(directory)).tokenizer.encodeText("12")).length;
  };
  t.is(await countDigitTokens("qwen3", "PreTrainedTokenizerFast"), 1);
  t.is(await countDigitTokens("qwen3", "Qwen2TokenizerFast"), 2);
  t.is(await countDigitTokens("qwen2", "LlamaTokenizerFast"), 2);
});

test("truncation in tokenizer.json is ignored", async (t) => {
  const truncation = { direction: "Right", max_length: 2, strategy: "LongestFirst", stride: 0 };
  const directory = await copyReferenceModel(t, "qwen3", { "tokenizer.json": { truncation } });
  const { tokenizer } = await openModel(directory);
  t.is((await tokenizer.encodeText("vwxyz")).length, 5);
});

test("a malformed tokenizer throws an error that names the file", async (t) => {
  const models = [
    { type: "Unigram", vocab: [] },
    { type: "BPE", vocab: { a: -1 }, merges: [] },
    { type: "BPE", vocab: { a: 0 }, merges: [["a", "b"]] },
    { type: "BPE", vocab: { a: 0 }, merges: [null] },
  ];
  for (const model of models) {
    const directory = await copyReferenceModel(t, "qwen3", { "tokenizer.json": { model } });
    await t.throwsAsync(openModel(directory), expectedError(/tokenizer.json/));
  }
});

test("template syntax errors and raised exceptions are reported", async (t) => {
  await t.throwsAsync(openWithTemplate(t, "{% if %}"), expectedError(/chat template/));
  const throwingModel = await openWithTemplate(
    t,
    "{{ raise_exception('A system message is needed') }}",
  );
  await t.throwsAsync(
    throwingModel.encodePrompt(createUserMessages("x")),
    expectedError(/A system message is needed/),
  );
});

test("a template can call strftime_now and range, but cannot access JavaScript", async (t) => {
  const source =
    "{{ strftime_now('%Y') }} {{ range(5, 0, -2) | join }}{{ messages.constructor }}{{ process }}";
  t.regex(
    await renderPrompt(await openWithTemplate(t, source), createUserMessages("x")),
    /^\d{4} 531$/,
  );
});

test("a template that exceeds a size, recursion or time limit throws", async (t) => {
  const createLoop = (start, next) =>
    `{% set n = namespace(v=${start}) %}{% for i in range(99) %}{% set n.v = ${next} %}{% endfor %}`;
  const cases = [
    ["{{ range(1000000000) }}", /limit of 100000 items/],
    [createLoop("'a'", "n.v + n.v"), /output is over the limit/],
    [createLoop(`['${"a".repeat(1000)}']`, "[n.v, n.v]"), /output is over the limit/],
    ["{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", /chat template/],
    [`${"{% for i in range(999) %}".repeat(4)}${"{% endfor %}".repeat(4)}`, /limit of 2 seconds/],
  ];
  for (const [source, message] of cases) {
    const model = await openWithTemplate(t, `{% if add_generation_prompt %}${source}{% endif %}`);
    await t.throwsAsync(model.encodePrompt(createUserMessages("x")), expectedError(message));
  }
});

test("a long prompt is encoded, and one over the length limit throws", async (t) => {
  const model = await createRandomModel({ config: TINY, seed: 0, words: ["word"] });
  t.is((await model.encodePrompt(createUserMessages("word ".repeat(500_000)))).length, 500_000);
  const text = "a".repeat(2 ** 23 + 1);
  await t.throwsAsync(
    model.encodePrompt(createUserMessages(text)),
    expectedError(/over the limit/),
  );
  await t.throwsAsync(model.tokenizer.encodeText(text), expectedError(/over the limit/));
  await t.throwsAsync(model.encodePrompt([]), expectedError(/1 to 10000 messages/));
});
