import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { readdir, readFile, writeFile } from "node:fs/promises";
import { join, resolve } from "node:path";
import { text } from "node:stream/consumers";
import { fingerprintFile } from "../../dist/lib/common/fingerprint.js";
import { train } from "../../dist/lib/train/train.js";
import { createTempDirectory, formatFlags, saveModel, writeLines } from "../support/cli.js";
import { createTinyModel } from "../support/engine.js";

export const CLI = resolve("dist/lib/cli/main.js");

/** With this small vocabulary, a random model often samples `</think>` and the stop token. */
const WORDS = ["a", "b", "c", "d", "e"];
const CONFIG = {
  num_hidden_layers: 1,
  hidden_size: 16,
  intermediate_size: 16,
  num_attention_heads: 2,
  num_key_value_heads: 1,
  max_position_embeddings: 256,
};

export const ROWS = ["a b", "b c d", "c", "d e a b", "e e"].map((prompt, index) => ({
  prompt,
  answer: WORDS[index],
  rounds: [
    { thought: `${prompt} a`, state: "b c" },
    { thought: "d", state: WORDS[index] },
  ],
}));

/** Varies between samples, so that nearly every step has nonzero advantages. */
export function rewardFunction({ completion }) {
  return 1 / (2 + completion.length);
}

export async function writeTinyModel(directory, { config, ...options } = {}) {
  const model = await createTinyModel({
    words: WORDS,
    deviation: () => 0.1,
    ...options,
    config: { ...CONFIG, ...config },
  });
  await saveModel(directory, model);
}

/** Writes a model and a dataset, and returns the options of a CERL run of over two epochs. */
export async function setUpTraining(t, overrides = {}) {
  const root = await createTempDirectory(t);
  const options = {
    model: join(root, "model"),
    data: join(root, "rows.jsonl"),
    output_dir: join(root, "run"),
    device: "cpu",
    dtype: "float32",
    threads: 1,
    memory_gb: 0.05,
    instruction: "",
    verifier: "exact",
    batch_size: 2,
    max_steps: 6,
    max_thought_tokens: 3,
    max_state_tokens: 4,
    max_rounds: 3,
    learning_rate: 0.01,
    save_rollouts: true,
    ...overrides,
  };
  if (options.eval_steps) options.eval_data ??= options.data;
  await writeTinyModel(options.model);
  await writeLines(options.data, ROWS);
  return { root, options };
}

/** Writes `rewardFunction` as a module, for the command line. */
export async function writeReward(root) {
  const path = join(root, "reward.mjs");
  await writeFile(path, `export default ${rewardFunction}`);
  return path;
}

/** Returns the result of `train`, with its warnings and the steps that it trained. */
export async function runTraining(options, { onStep, ...executionContext } = {}) {
  const warnings = [];
  const trainedSteps = [];
  const result = await train(options, {
    rewardFunction: (options.reward ?? options.reward_command) ? undefined : rewardFunction,
    onNotice: (warning) => warnings.push(warning),
    onStep: (metrics) => {
      trainedSteps.push(metrics.step);
      return onStep?.(metrics);
    },
    ...executionContext,
  });
  return { ...result, warnings: warnings.join("\n"), trainedSteps };
}

/** Aborts the run after `step`, which saves a checkpoint. */
export async function stopAfterStep(t, options, step) {
  const controller = new AbortController();
  const reason = new Error("stopped");
  const onStep = (metrics) => metrics.step === step && controller.abort(reason);
  await t.throwsAsync(runTraining(options, { signal: controller.signal, onStep }), { is: reason });
}

/** Fails the run after `step` without saving, so that its logs are ahead of its checkpoints. */
export async function crashAfterStep(t, options, step) {
  const crash = new Error("crashed");
  const onStep = (metrics) => metrics.step === step && Promise.reject(crash);
  await t.throwsAsync(runTraining(options, { onStep }), { is: crash });
}

export async function listCheckpoints({ output_dir }) {
  return (await readdir(output_dir)).filter((name) => name.includes("checkpoint")).sort();
}

export async function readLog({ output_dir }, name) {
  const lines = (await readFile(join(output_dir, name), "utf8")).split("\n");
  return lines.slice(0, -1).map((line) => JSON.parse(line));
}

/** Hashes the files that must be reproducible: the logs, final weights and final moments. */
export async function hashOutput({ output_dir, max_steps }) {
  const logs = ["metrics.jsonl", "rollouts.jsonl", "evals.jsonl"];
  const tensors = ["model.safetensors", "first-moment.bin", "second-moment.bin"];
  const names = [
    ...logs.filter((name) => existsSync(join(output_dir, name))),
    ...tensors.map((name) => join(`checkpoint-${max_steps}`, name)),
  ];
  const hashes = names.map(async (name) => [name, await fingerprintFile(join(output_dir, name))]);
  return Object.fromEntries(await Promise.all(hashes));
}

/** Trains with the same options in another directory, uninterrupted, and hashes the output. */
export async function hashUninterruptedRun(options) {
  const uninterruptedRun = { ...options, output_dir: `${options.output_dir}-uninterrupted` };
  await runTraining(uninterruptedRun);
  return hashOutput(uninterruptedRun);
}

/** Asserts that the run's output equals that of an uninterrupted run, bit for bit. */
export async function assertBitExact(t, options) {
  t.deepEqual(await hashOutput(options), await hashUninterruptedRun(options));
}

/** Starts `cerl train`. `ended` resolves to its exit code, signal, stdout and stderr. */
export function startCli(options, { nodeFlags = [], env } = {}) {
  const flags = formatFlags(options);
  const child = spawn(process.execPath, [...nodeFlags, CLI, "train", ...flags], {
    env: { ...process.env, ...env },
  });
  const ended = Promise.all([once(child, "close"), text(child.stdout), text(child.stderr)]).then(
    ([[code, signal], stdout, stderr]) => ({ code, signal, stdout, stderr }),
  );
  return { child, ended };
}
