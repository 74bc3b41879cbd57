import { execFile } from "node:child_process";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { mkdir, readdir, readFile, symlink, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import test from "ava";
import { formatCodeSpan } from "../../dist/lib/export/card.js";
import { exportModel } from "../../dist/lib/export/export.js";
import { openModel } from "../../dist/lib/models/open.js";
import { writeModel } from "../../dist/lib/models/save.js";
import { createTensor, readFloats } from "../../dist/lib/models/tensor.js";
import { encodePrompt } from "../../dist/lib/rollout/prompt.js";
import { isStockThinkingModel } from "../../dist/lib/rollout/settings.js";
import { train } from "../../dist/lib/train/train.js";
import { copyReferenceModel, EMBEDDING, expectedError, readJson } from "../models/directories.js";
import { attachTrainedAdapter } from "../support/adapter.js";
import { createTempDirectory } from "../support/cli.js";
import { createTinyModel } from "../support/engine.js";
import { createUserMessage, SPACE_PREFIXED, TRUNCATING } from "./templates.js";

const DEVICE_OPTIONS = { device: "cpu", threads: 1, memory_gb: 0.06 };
const EXPECTED_FILES = [
  "README.md",
  "chat_template.jinja",
  "config.json",
  "generation_config.json",
  "model.safetensors",
  "tokenizer.json",
  "tokenizer_config.json",
];

/** Writes float32 tensors regardless of the compute dtype, like a checkpoint. */
async function createFixture(t, { dtype = "float32", edit, ...modelOptions } = {}) {
  const root = await createTempDirectory(t);
  const model = await createTinyModel(modelOptions);
  const tensors = new Map(model.tensors);
  edit?.(tensors);
  const checkpoint = join(root, "model");
  await writeModel(checkpoint, model, { tensors, dtype });
  return { root, model, options: { checkpoint, output_dir: join(root, "out"), ...DEVICE_OPTIONS } };
}

test("exporting a run directory uses its latest checkpoint, and throws if it is corrupt", async (t) => {
  const { root, options } = await createFixture(t);
  const data = join(root, "a`<b>`.jsonl");
  await writeFile(data, '{"prompt": "w1", "completion": "<think> w2 </think> w3"}\n');
  const run = join(root, "run");
  const steps = { max_steps: 10, save_steps: 9, batch_size: 1, learning_rate: 0.01 };
  const inputs = { model: options.checkpoint, data };
  await train({ method: "sft", ...inputs, output_dir: run, ...steps, ...DEVICE_OPTIONS });

  const flags = ["--output-dir", options.output_dir, "--threads", "1", "--json"];
  const command = ["dist/lib/cli/main.js", "export", run, ...flags];
  const { stdout } = await promisify(execFile)(process.execPath, command);
  const { checkpoint, checked_tokens } = JSON.parse(stdout);
  t.is(checkpoint, join(run, "checkpoint-10"));
  t.is(checked_tokens, 128);
  t.deepEqual((await readdir(options.output_dir)).sort(), EXPECTED_FILES);

  const card = await readFile(join(options.output_dir, "README.md"), "utf8");
  t.regex(card, /will not erase thoughts within a reply/);
  t.regex(card, /- Method: `sft`\n- Data: `` a`<b>`\.jsonl ``\n- Checkpoint: `checkpoint-10`/);
  t.false(card.includes(root));

  const weights = join(checkpoint, "model.safetensors");
  const bytes = await readFile(weights);
  bytes[bytes.length - 4] ^= 1;
  await writeFile(weights, bytes);
  await t.throwsAsync(
    exportModel({ ...options, checkpoint: run, output_dir: join(root, "second-export") }),
    expectedError(/checkpoint-10 is corrupt: model.safetensors does not match/),
  );
});

test("weights are exported in the compute dtype unless dtype is set", async (t) => {
  const { root, model, options } = await createFixture(t, { dtype: "bfloat16" });
  const values = await readFloats(model.tensors.get(EMBEDDING));
  for (const [requested, dtype] of Object.entries({ auto: "bfloat16", float32: "float32" })) {
    const output_dir = join(root, requested);
    await exportModel({ ...options, output_dir, dtype: requested });
    const { tensors } = await openModel(output_dir);
    t.true([...tensors.values()].every((tensor) => tensor.dtype === dtype));
    t.is((await readJson(output_dir, "config.json")).dtype, dtype);
    const expected = await readFloats(createTensor(values, undefined, dtype));
    t.deepEqual(await readFloats(tensors.get(EMBEDDING)), expected);
  }
});

test("an export encodes prompts identically to its checkpoint", async (t) => {
  const configChanges = {
    "chat_template.jinja": null,
    "tokenizer_config.json": { chat_template: TRUNCATING },
  };
  for (const changes of [{}, configChanges]) {
    const checkpoint = await copyReferenceModel(t, "qwen3", changes);
    const output_dir = `${checkpoint}-out`;
    await exportModel({ checkpoint, output_dir, ...DEVICE_OPTIONS });
    const [before, after] = [await openModel(checkpoint), await openModel(output_dir)];
    const tools = [{ name: "add", parameters: { type: "object" } }];
    const problem = { messages: [createUserMessage("a <think> b")], tools };
    t.deepEqual(await encodePrompt(after, problem), await encodePrompt(before, problem));
    t.is(isStockThinkingModel(after), isStockThinkingModel(before));
    t.false("chat_template" in (await readJson(output_dir, "tokenizer_config.json")));
  }
});

test("every named chat template is wrapped", async (t) => {
  const chat_template = [
    { name: "default", template: SPACE_PREFIXED },
    { name: "tool_use", template: TRUNCATING },
  ];
  const changes = { "chat_template.jinja": null, "tokenizer_config.json": { chat_template } };
  const checkpoint = await copyReferenceModel(t, "qwen3", changes);
  const output_dir = `${checkpoint}-out`;
  await exportModel({ checkpoint, output_dir, ...DEVICE_OPTIONS });
  const written = (await readJson(output_dir, "tokenizer_config.json")).chat_template;
  const wrapped = written.filter(({ template }) => template.includes("keeps every state"));
  const names = [written, wrapped].map((entries) => entries.map(({ name }) => name).join());
  t.deepEqual(names, ["default,tool_use", "default,tool_use"]);
});

test("without think tags, the template is unchanged and the model card reports it", async (t) => {
  const { model, options } = await createFixture(t, { tags: false });
  await exportModel(options);
  const readExport = (name) => readFile(join(options.output_dir, name), "utf8");
  t.is(await readExport("chat_template.jinja"), model.files.get("chat_template.jinja"));
  t.regex(await readExport("README.md"), /no thoughts to erase/);
});

test("export never overwrites a file, even one created concurrently", async (t) => {
  const { root, options } = await createFixture(t);
  await t.throwsAsync(exportModel({ ...options, output_dir: root }), expectedError(/is not empty/));
  const file = join(options.checkpoint, "config.json");
  await t.throwsAsync(
    exportModel({ ...options, output_dir: file }),
    expectedError(/not a directory/),
  );

  const readmePath = join(options.output_dir, "README.md");
  const onProgress = () => {
    mkdirSync(options.output_dir, { recursive: true });
    writeFileSync(readmePath, "existing content");
  };
  await t.throwsAsync(exportModel(options, { onProgress }), expectedError(/is not empty/));
  t.is(await readFile(readmePath, "utf8"), "existing content");
  t.deepEqual((await readdir(root)).sort(), ["model", "out"]);
});

test("export to an existing directory replaces a stale staging directory", async (t) => {
  const { root, options } = await createFixture(t);
  const target = join(root, "symlink-target");
  await mkdir(join(target, ".partial", "export"), { recursive: true });
  await writeFile(join(target, ".partial", "export", "config.json"), "{");
  await symlink(target, options.output_dir);
  await exportModel(options);
  t.deepEqual((await readdir(target)).sort(), EXPECTED_FILES);
});

test("exactly one of two concurrent exports to a directory succeeds", async (t) => {
  const { options } = await createFixture(t);
  const results = await Promise.allSettled([exportModel(options), exportModel(options)]);
  t.deepEqual(results.map(({ status }) => status).sort(), ["fulfilled", "rejected"]);
  t.deepEqual((await readdir(options.output_dir)).sort(), EXPECTED_FILES);
});

test("an abort during the write leaves no files", async (t) => {
  const { root, options } = await createFixture(t);
  const controller = new AbortController();
  const onProgress = ({ stage, done }) =>
    stage === "write" && done === 5 && controller.abort(new Error("Stopped."));
  await t.throwsAsync(exportModel(options, { signal: controller.signal, onProgress }), {
    message: "Stopped.",
  });
  t.deepEqual(await readdir(root), ["model"]);
});

test("weights corrupted on disk fail verification and leave no files", async (t) => {
  const { root, options } = await createFixture(t);
  const weights = join(root, ".out.partial", "export", "model.safetensors.partial");
  const onProgress = ({ stage, done, total }) => {
    if (stage !== "write" || done !== total) return;
    const bytes = readFileSync(weights);
    writeFileSync(weights, bytes.fill(0, bytes.length - 4));
  };
  await t.throwsAsync(
    exportModel(options, { onProgress }),
    expectedError(/Export verification failed/),
  );
  t.deepEqual(await readdir(root), ["model"]);
});

test("exporting a checkpoint with NaN weights throws", async (t) => {
  const norm = createTensor(new Float32Array(32).fill(Number.NaN));
  const { root, options } = await createFixture(t, {
    edit: (tensors) => tensors.set("model.norm.weight", norm),
  });
  await t.throwsAsync(exportModel(options), expectedError(/not finite/));
  t.deepEqual(await readdir(root), ["model"]);
});

test("formatCodeSpan escapes Markdown and HTML", (t) => {
  t.is(formatCodeSpan("a\n\n# <img src=x>"), "`a # <img src=x>`");
  t.is(formatCodeSpan("`` [a](b) `"), "``` `` [a](b) ` ```");
});

test("an adapter trained in bfloat16 is merged without rounding", async (t) => {
  const { root, options } = await createFixture(t, { dtype: "bfloat16" });
  const model = await attachTrainedAdapter(await openModel(options.checkpoint));
  const checkpoint = join(root, "adapter");
  await writeModel(checkpoint, model, {
    tensors: model.adapter.tensors,
    dtype: "bfloat16",
  });
  await exportModel({ ...options, checkpoint });
  const name = "model.layers.0.self_attn.q_proj.weight";
  const exported = await openModel(options.output_dir);
  const expected = await readFloats(model.tensors.get(name));
  t.deepEqual(await readFloats(exported.tensors.get(name)), expected);
});
