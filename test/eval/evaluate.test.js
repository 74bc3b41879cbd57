import { execFile } from "node:child_process";
import { appendFile, cp, readFile, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import test from "ava";
import { evaluate } from "../../dist/lib/eval/evaluate.js";
import { createTempDirectory, formatFlags, formatJsonLines, saveModel } from "../support/cli.js";
import { createTinyModel } from "../support/engine.js";

const ROWS = Array.from({ length: 12 }, (_, i) => ({ prompt: `w${i}`, answer: `w${i % 3}` }));
const rewardFunction = ({ completion }) => completion.length % 2;

async function createFixture(t, modelOptions) {
  const directory = await createTempDirectory(t);
  const options = {
    model: join(directory, "model"),
    data: join(directory, "test.jsonl"),
    output_dir: join(directory, "eval"),
    instruction: "",
    num_samples: 3,
    max_thought_tokens: 4,
    max_state_tokens: 8,
    device: "cpu",
    dtype: "float32",
    threads: 1,
    memory_gb: 0.06,
  };
  await saveModel(options.model, await createTinyModel(modelOptions));
  await writeFile(options.data, formatJsonLines(ROWS));
  return options;
}

const readSamples = ({ output_dir }) => readFile(join(output_dir, "samples.jsonl"), "utf8");

function runCli(...args) {
  return promisify(execFile)(process.execPath, ["dist/lib/cli/main.js", ...args]);
}

test("a resumed evaluation matches an uninterrupted one", async (t) => {
  const options = await createFixture(t);
  const uninterrupted = { ...options, output_dir: `${options.output_dir}-uninterrupted` };
  const expected = await evaluate(uninterrupted, { rewardFunction });

  const abortController = new AbortController();
  const onProgress = ({ stage, done }) =>
    stage === "eval" && done === 10 && abortController.abort();
  const interrupted = evaluate(options, {
    rewardFunction,
    onProgress,
    signal: abortController.signal,
  });
  await t.throwsAsync(interrupted, { any: true, name: "AbortError" });
  await appendFile(join(options.output_dir, "samples.jsonl"), '{"problem":3,"sam');

  const warnings = [];
  const onNotice = (warning) => warnings.push(warning);
  t.deepEqual(await evaluate(options, { rewardFunction, onNotice }), expected);
  t.regex(warnings.join(), /after 10 samples/);
  t.is(await readSamples(options), await readSamples(uninterrupted));
  t.deepEqual(JSON.parse(await readFile(join(options.output_dir, "eval.json"), "utf8")), expected);
});

test("an abort does not wait for a pending reward function", async (t) => {
  const options = { ...(await createFixture(t)), num_samples: 16, reward_timeout: 3600 };
  const abortController = new AbortController();
  const neverResolve = () => new Promise(() => abortController.abort());
  const evaluation = evaluate(options, {
    rewardFunction: neverResolve,
    signal: abortController.signal,
  });
  await t.throwsAsync(evaluation, { any: true, name: "AbortError" });
});

test("a stock thinking model uses the scaffold unless scaffold is off", async (t) => {
  const options = {
    ...(await createFixture(t)),
    model: await createTempDirectory(t),
    max_rounds: 2,
  };
  await cp("test/fixtures/reference/qwen3", options.model, { recursive: true });
  await appendFile(join(options.model, "chat_template.jinja"), "{# </think> #}");
  const sampleFirstStates = async (overrides) => {
    const output_dir = await createTempDirectory(t);
    await evaluate({ ...options, limit: 2, output_dir, ...overrides });
    const lines = (await readSamples({ output_dir })).trim().split("\n");
    return lines.map((line) => JSON.parse(line).branch.state).join();
  };
  t.regex(await sampleFirstStates({}), /My notes so far/);
  t.notRegex(await sampleFirstStates({ scaffold: "off" }), /My notes so far/);
});

test("a finished evaluation is returned without sampling, and never overwritten", async (t) => {
  const options = await createFixture(t);
  const first = await evaluate(options);
  const saved = await readSamples(options);
  const stages = new Set();
  const onProgress = ({ stage }) => stages.add(stage);
  t.deepEqual(await evaluate({ ...options, memory_gb: 0.1 }, { onProgress }), first);
  t.false(stages.has("eval"));

  await t.throwsAsync(evaluate({ ...options, seed: 1 }), { message: /seed was 0 and is now 1/ });
  const reseeded = await createFixture(t, { seed: 2 });
  await t.throwsAsync(evaluate({ ...options, model: reseeded.model }), { message: /of model has/ });
  await t.throwsAsync(evaluate(options, { rewardFunction }), { message: /of reward has/ });
  await writeFile(options.data, formatJsonLines(ROWS.toReversed()));
  await t.throwsAsync(evaluate(options), { message: /content of data has changed/ });
  t.is(await readSamples(options), saved);
});

test("resuming with a missing sample throws an error with the line number", async (t) => {
  const options = await createFixture(t);
  await evaluate(options);
  await rm(join(options.output_dir, "eval.json"));
  const lines = (await readSamples(options)).split("\n");
  await writeFile(join(options.output_dir, "samples.jsonl"), lines.toSpliced(4, 1).join("\n"));
  await t.throwsAsync(evaluate(options), { message: /samples.jsonl:5 is out of order/ });
});

test("a model without think tags throws an error that suggests SFT", async (t) => {
  await t.throwsAsync(evaluate(await createFixture(t, { tags: false })), {
    message: /--method sft/,
  });
});

test("a directory of data is evaluated on its test split", async (t) => {
  const options = await createFixture(t);
  const data = await createTempDirectory(t);
  await writeFile(join(data, "train.jsonl"), formatJsonLines(ROWS));
  await writeFile(join(data, "test.jsonl"), formatJsonLines(ROWS.slice(0, 2)));
  t.is((await evaluate({ ...options, data, output_dir: undefined })).counts.problems, 2);
});

test("cerl eval prints one JSON object, or a table", async (t) => {
  const options = await createFixture(t);
  const flags = formatFlags(options);
  const evaluation = JSON.parse((await runCli("eval", ...flags, "--no-audits", "--json")).stdout);
  t.deepEqual(Object.keys(evaluation.asg), ["value", "low", "high"]);
  t.like(evaluation, { counts: { samples: 36 }, acc_swapped: { value: null } });
  t.regex((await runCli("eval", ...flags, "--no-audits")).stdout, /ASG.*Sufficiency at round 1/s);
});

test("cerl grade prints a line for each row", async (t) => {
  const data = join(await createTempDirectory(t), "completions.jsonl");
  const rows = ["\\boxed{8}", "\\boxed{5}"].map((completion) => ({ completion, answer: "8" }));
  await writeFile(data, formatJsonLines(rows));
  const { stdout, stderr } = await runCli("grade", "--data", data, "--json");
  t.like(stdout.trim().split("\n").map(JSON.parse), [
    { correct: true, extracted: "8" },
    { correct: false, extracted: "5" },
  ]);
  t.regex(stderr, /1 of 2/);
});
