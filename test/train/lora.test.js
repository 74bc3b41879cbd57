import { cp, readdir, readFile, rename, writeFile } from "node:fs/promises";
import { join } from "node:path";
import test from "ava";
import { scoreSequences } from "../../dist/lib/engine/passes.js";
import { compare, exportModel, loadTrainer } from "../../dist/lib/index.js";
import { openModel } from "../../dist/lib/models/open.js";
import { readSafetensors, writeSafetensors } from "../../dist/lib/models/safetensors.js";
import { createTensor, readFloats } from "../../dist/lib/models/tensor.js";
import { parseTrainOptions } from "../../dist/lib/options/train.js";
import { addThinkTags } from "../../dist/lib/rollout/prompt.js";
import {
  ROWS,
  readLog,
  runTraining,
  setUpTraining,
  stopAfterStep,
  writeTinyModel,
} from "../resume/runs.js";
import { getAdapterFixturePath } from "../support/adapter.js";
import { createTempDirectory } from "../support/cli.js";
import { createContext, createRandomIds, openEngine } from "../support/engine.js";
import { assertClose, computeMaxDifference } from "../support/numbers.js";

const LORA = { lora_r: 2, max_steps: 2 };
const ADAPTER_WEIGHTS = "adapter_model.safetensors";
const ADAPTER_CONFIG = "adapter_config.json";

async function computeLogprobs(t, name) {
  const engine = await openEngine(t, await openModel(name));
  const ids = createRandomIds(30, 1, engine.tokenizerSize);
  return (await scoreSequences(engine, [{ context: createContext([0]), ids }]))[0];
}

for (const method of ["cerl", "grpo", "sft"]) {
  test.serial(`${method} with LoRA resumes bit for bit`, async (t) => {
    const { options } = await setUpTraining(t, {
      ...LORA,
      method,
      max_steps: 4,
      dtype: "bfloat16",
    });
    const trainAndReadFiles = async (runOptions) => {
      const { checkpoint } = await runTraining(runOptions);
      const files = [ADAPTER_WEIGHTS, "first-moment.bin", "../metrics.jsonl"];
      return Promise.all(files.map((file) => readFile(join(checkpoint, file))));
    };
    await stopAfterStep(t, options, 2);
    const uninterruptedRun = { ...options, output_dir: `${options.output_dir}-2` };
    t.deepEqual(await trainAndReadFiles(options), await trainAndReadFiles(uninterruptedRun));
    t.true((await readLog(options, "metrics.jsonl")).every(({ grad_norm }) => grad_norm > 0));
  });
}

test.serial("a checkpoint contains only the adapter, and its export is equivalent", async (t) => {
  const { root, options } = await setUpTraining(t, { ...LORA, method: "sft" });
  const { checkpoint } = await runTraining(options);
  t.false((await readdir(checkpoint)).includes("model.safetensors"));
  const output_dir = join(root, "merged");
  await exportModel({ checkpoint: options.output_dir, output_dir, device: "cpu", threads: 1 });
  t.false((await readdir(output_dir)).includes(ADAPTER_CONFIG));
  const adapted = await computeLogprobs(t, checkpoint);
  assertClose(t, await computeLogprobs(t, output_dir), adapted, 1e-5);
  t.true(computeMaxDifference(await computeLogprobs(t, options.model), adapted) > 0.01);
});

test.serial("a later run continues or merges the adapter, starting at a KL of 0", async (t) => {
  const { root, options } = await setUpTraining(t);
  const { checkpoint: model } = await runTraining({ ...options, ...LORA, method: "sft" });
  const laterOptions = { ...options, model, max_steps: 2 };
  for (const use_peft of [true, undefined]) {
    const runOptions = { ...laterOptions, use_peft, output_dir: join(root, `${use_peft}`) };
    const { checkpoint, warnings } = await runTraining(runOptions);
    const [first, second] = await readLog(runOptions, "metrics.jsonl");
    t.true(first.kl === 0 && second.kl > 0);
    t.is((await openModel(checkpoint)).adapter?.base.name, use_peft && options.model);
    t.is(/It is merged/.test(warnings), !use_peft);
  }
  const changedRank = { ...laterOptions, lora_r: 4, output_dir: join(root, "rank-4") };
  await t.throwsAsync(runTraining(changedRank), { message: /with lora_r 2.*specify lora_r 4/ });
});

for (const tie_word_embeddings of [true, false]) {
  test.serial(`SFT trains added tag rows (tied: ${tie_word_embeddings})`, async (t) => {
    const { root, options } = await setUpTraining(t, { ...LORA, method: "sft" });
    const model = join(root, "plain");
    await writeTinyModel(model, { tags: false, config: { tie_word_embeddings } });
    const base = await openModel(model);
    const trained = await openModel((await runTraining({ ...options, model })).checkpoint);
    t.is(trained.tokenizer.size, base.tokenizer.size + 2);

    const initial = await addThinkTags(base);
    const newRowOffset = base.tokenizer.size * base.architecture.hiddenSize;
    const tables = [...initial.tensors.keys()].filter((name) => /embed|lm_head/.test(name));
    t.is(tables.length, tie_word_embeddings ? 1 : 2);
    for (const name of tables) {
      const [before, after] = await Promise.all(
        [initial, trained].map(({ tensors }) => readFloats(tensors.get(name))),
      );
      t.deepEqual(after.slice(0, newRowOffset), before.slice(0, newRowOffset));
      const delta = computeMaxDifference(after.slice(newRowOffset), before.slice(newRowOffset));
      t.true(delta > 0.005 && delta < 0.03, `${name} changed by ${delta}`);
    }
  });
}

test.serial("every stage of a comparison trains the adapter", async (t) => {
  const { options } = await setUpTraining(t, { ...LORA, lora_target_modules: "V_proj, q_proj" });
  const { output_dir: directory, data } = options;
  await compare({ ...options, eval_data: data, sft_steps: 2, eval_limit: 1 });
  const stages = ["warm-start", "long-sft/checkpoint-2", "cerl/checkpoint-2"];
  for (const arm of ["grpo", "grpo-erased"]) {
    const names = await readdir(join(directory, arm));
    const checkpoint = names.find((name) => name.startsWith("checkpoint"));
    stages.push(join(arm, checkpoint));
  }
  for (const stage of stages) {
    const { adapter } = await openModel(join(directory, stage));
    t.like(adapter, { rank: 2, targets: ["q_proj", "v_proj"], base: { name: options.model } });
  }
});

test.serial("a custom training loop trains and saves an adapter", async (t) => {
  const { root, options } = await setUpTraining(t);
  const { model, threads, memory_gb } = options;
  const trainer = await loadTrainer({ model, threads, memory_gb, lora_r: 2 });
  t.teardown(() => trainer.close());
  t.is((await trainer.step(ROWS)).learning_rate, 1e-5);
  await trainer.save(join(root, "saved"));
  t.is((await openModel(join(root, "saved"))).adapter.rank, 2);
  t.notDeepEqual(await computeLogprobs(t, join(root, "saved")), await computeLogprobs(t, model));
});

test.serial("the error for a moved base model names the key to set", async (t) => {
  const { root, options } = await setUpTraining(t, { ...LORA, method: "sft" });
  const { checkpoint } = await runTraining(options);
  await rename(options.model, join(root, "elsewhere"));
  await t.throwsAsync(openModel(checkpoint), {
    message: /needs its base.*base_model_name_or_path/,
  });
});

const PREFIX = "base_model.model.model.layers.1.self_attn.q_proj";
const deleteTokenRows = (tensors) => {
  for (const name of tensors.keys()) if (name.includes("token_adapter")) tensors.delete(name);
};
const extraTensor = createTensor(new Float32Array(32));
for (const [fault, settings, edit, message] of [
  [
    "an unmatched key",
    {},
    (tensors) => tensors.set(`${PREFIX}.lora_magnitude_vector`, extraTensor),
    /contains \S+lora_magnitude_vector, which matches no/,
  ],
  [
    "a missing key",
    {},
    (tensors) => tensors.delete(`${PREFIX}.lora_B.weight`),
    /lacks the tensor \S+lora_B/,
  ],
  ["a target without tensors", { target_modules: "all-linear" }, undefined, /lacks.*k_proj/],
  ["tensors without a target", { target_modules: ["q_proj"] }, undefined, /matches no part/],
  ["a different rank", { r: 4 }, undefined, /has the shape.*expected/],
  [
    "a different base",
    { base_model_name_or_path: "test/fixtures/reference/qwen2", trainable_token_indices: null },
    deleteTokenRows,
    /has the shape.*this base model/,
  ],
  ["DoRA", { use_dora: true }, undefined, /sets use_dora to true/],
  ["PiSSA", { init_lora_weights: "pissa" }, undefined, /sets init_lora_weights/],
  ["a scale for one layer", { alpha_pattern: { q_proj: 1 } }, undefined, /sets alpha_pattern/],
  ["a different peft_type", { peft_type: "IA3" }, undefined, /invalid peft_type/],
]) {
  test(`opening an adapter with ${fault} throws an error that names the cause`, async (t) => {
    const directory = await createTempDirectory(t);
    const source = getAdapterFixturePath("llama");
    await cp(source, directory, { recursive: true });
    const config = JSON.parse(await readFile(join(source, ADAPTER_CONFIG), "utf8"));
    await writeFile(join(directory, ADAPTER_CONFIG), JSON.stringify({ ...config, ...settings }));
    const tensors = new Map(await readSafetensors(join(source, ADAPTER_WEIGHTS)));
    edit?.(tensors);
    await writeSafetensors(join(directory, ADAPTER_WEIGHTS), tensors);
    await t.throwsAsync(openModel(directory), { name: "CerlError", message });
  });
}

test("a LoRA option enables LoRA and its default learning rate", (t) => {
  const getRate = (runOptions) =>
    parseTrainOptions({ model: "m", data: "d", output_dir: "o", ...runOptions }).learning_rate;
  t.is(getRate({ lora_alpha: 8 }), 1e-5);
  t.is(getRate({ use_peft: true, method: "sft" }), 2e-4);
  t.is(getRate({ lora_r: 8, use_peft: false }), 1e-6);
  t.is(getRate({ lora_r: 8, learning_rate: 0.5 }), 0.5);
  t.throws(() => getRate({ lora_target_modules: "q_proj, c_attn" }), {
    message: /subset of q_proj/,
  });
});
