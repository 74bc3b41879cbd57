import { execFileSync } from "node:child_process";
import { readdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import test from "ava";
import { parquetWriteBuffer } from "hyparquet-writer";
import { deriveSeed } from "../../dist/lib/common/random.js";
import { readCorpus } from "../../dist/lib/prepare/corpus.js";
import { prepare } from "../../dist/lib/prepare/prepare.js";
import { sampleScaffoldRounds } from "../../dist/lib/prepare/scaffold.js";
import { convertTraceToRounds } from "../../dist/lib/prepare/traces.js";
import { createTempDirectory, readLines, saveModel, writeLines } from "../support/cli.js";
import { createTinyModel } from "../support/engine.js";
import { createScriptedSampler } from "../support/scripted.js";

const grader = { grade: async (_, text) => ({ score: +text.endsWith("right"), timedOut: false }) };
const createScaffold = (encodeWords) => ({
  scaffold: { statePrefixIds: encodeWords("notes"), answerPrefixIds: encodeWords("answer") },
});

async function createFixture(t, rows, modelOptions) {
  const directory = await createTempDirectory(t);
  const model = await saveModel(join(directory, "model"), await createTinyModel(modelOptions));
  const data = await writeLines(join(directory, "rows.jsonl"), rows);
  const options = { model, data, output: join(directory, "rounds.jsonl"), threads: 1 };
  return { directory, options };
}

const SOLUTION_ROW = {
  question: "Eggs?",
  answer: "He has 2+3=<<2+3=5>>5 hens.\nThey lay 5*2=<<5*2=10>>10 eggs.\n#### 10",
};

test("solutions become rounds and long answers, and those over a limit are dropped", async (t) => {
  const longRow = { ...SOLUTION_ROW, answer: `${"very ".repeat(20)}${SOLUTION_ROW.answer}` };
  const { directory, options } = await createFixture(t, [SOLUTION_ROW, longRow]);
  const output_long = join(directory, "long.jsonl");
  const rawOptions = { ...options, output_long, max_thought_tokens: 10 };
  t.like(await prepare(rawOptions), {
    source: "solutions",
    kept: 1,
    dropped: { thought_too_long: 1 },
  });
  const readStates = async (path) => (await readLines(path))[0].rounds.map((round) => round.state);
  t.deepEqual(await readStates(rawOptions.output), [
    "He has 5 hens.",
    "The answer is \\boxed{10}.",
  ]);
  t.is((await readStates(rawOptions.output_long))[0], "He has 2+3=5 hens.\nHe has 5 hens.");
  await t.throwsAsync(prepare(rawOptions), { message: /rounds\.jsonl exists/ });
});

test("a resumed prepare writes the same output as an uninterrupted one", async (t) => {
  const rows = Array.from({ length: 9 }, (_, index) => ({
    ...SOLUTION_ROW,
    question: `Eggs ${index}?`,
  }));
  const { directory, options } = await createFixture(t, rows);
  const controller = new AbortController();
  const onProgress = ({ done }) => done === 4 && controller.abort(new Error("stopped"));
  const context = { signal: controller.signal, onProgress };
  await t.throwsAsync(prepare(options, context), { message: "stopped" });
  await t.throwsAsync(prepare({ ...options, max_rounds: 2 }), {
    message: /max_rounds was not set/,
  });
  const done = [];
  await prepare(options, { onProgress: (progress) => done.push(progress.done) });
  t.deepEqual(done, [5, 6, 7, 8, 9]);
  await prepare({ ...options, output: join(directory, "uninterrupted.jsonl") });
  t.deepEqual(await readLines(options.output), await readLines(directory, "uninterrupted.jsonl"));
  t.deepEqual(await readdir(directory), [
    "model",
    "rounds.jsonl",
    "rows.jsonl",
    "uninterrupted.jsonl",
  ]);
});

test("a trace is split at paragraphs, and states are sampled with earlier thoughts erased", async (t) => {
  const states = ["a <eos>", "b <eos>"];
  const { sampler, calls } = await createScriptedSampler(() => states.shift(), createScaffold);
  const trace = { thought: "h1 h1\n\nh1\n\nh2 h2 h2\n\nh3 h3", reply: "c c c c\n\nright" };
  const convertTrace = (problem) => convertTraceToRounds(sampler, grader, problem, deriveSeed(0));
  const result = await convertTrace({ answer: "right", trace });
  t.deepEqual(result.rounds, [
    { thought: "h1 h1\n\nh1", state: "a" },
    { thought: "h2 h2 h2", state: "b" },
    { thought: "h3 h3", state: "right" },
  ]);
  t.is(calls[1], "x a <think> h2 h2 h2 </think> notes");
  const incorrect = { answer: "right", trace: { ...trace, reply: "wrong" } };
  t.deepEqual(await convertTrace(incorrect), { dropped: "wrong_answer" });
});

test("the scaffold returns the shortest correct attempt, without its prefix", async (t) => {
  const states = ["a a <eos>", "b <eos>", "c <eos>"];
  const { sampler } = await createScriptedSampler((context) => {
    if (context === "x <think>") return "h1 h1 h1 h1";
    if (context.endsWith("notes")) return states.shift() ?? "b <eos>";
    if (context.endsWith("<think>")) return "h2 </think>";
    return context.includes("notes b") ? "wrong <eos>" : "right <eos>";
  }, createScaffold);
  const sampleRounds = () => sampleScaffoldRounds(sampler, grader, {}, deriveSeed(0), 3);
  t.deepEqual((await sampleRounds()).rounds, [
    { thought: "h1 h1 h1 h1", state: "c" },
    { thought: "h2", state: "right" },
  ]);
  t.deepEqual(await sampleRounds(), { dropped: "never_right" });
});

const TRACE_ROW = { prompt: "w1", completion: "<think>w2</think>w3" };

test("prepare reads the DeepMath trace columns that other commands skip", async (t) => {
  const { directory, options } = await createFixture(t, []);
  const row = { question: "w1", final_answer: "7", r1_solution_1: "w2</think>\\boxed{7}" };
  const columnData = Object.entries(row).map(([name, value]) => ({ name, data: [value] }));
  const data = join(directory, "deepmath.parquet");
  await writeFile(data, Buffer.from(parquetWriteBuffer({ columnData })));
  for (const source of ["auto", "traces"]) {
    const summary = await prepare({ ...options, data, source, output: join(directory, source) });
    t.like(summary, { source: "traces", kept: 1 });
  }
});

test("a model without think tags is checked against its post-SFT token limits", async (t) => {
  const rows = [20, 300].map((wordCount) => ({
    prompt: "w1",
    rounds: [{ thought: "w2", state: "w3 ".repeat(wordCount) }],
  }));
  const { directory, options } = await createFixture(t, rows, { tags: false });
  for (const max_thought_tokens of [undefined, 10]) {
    const output = join(directory, `rounds-${max_thought_tokens}`);
    const summary = await prepare({ ...options, output, max_thought_tokens });
    t.like(summary, { kept: 1, state_tokens: 20, dropped: { state_too_long: 1 } });
  }
});

test("output_long preserves the responses of an episode", async (t) => {
  const response = [{ role: "user", content: "w4" }];
  const rounds = [
    { thought: "w2", state: "w3", response },
    { thought: "w5", state: "w6" },
  ];
  const { directory, options } = await createFixture(t, [{ prompt: "w1", rounds }]);
  await prepare({ ...options, output_long: join(directory, "long.jsonl") });
  t.like(await readLines(directory, "long.jsonl"), [{ rounds: [{ state: "w2\nw3", response }] }]);
});

test("a custom reward grades traces whose rows have no answer", async (t) => {
  const { options } = await createFixture(t, [TRACE_ROW, { ...TRACE_ROW, prompt: "w9" }]);
  const summary = await prepare(options, { rewardFunction: ({ prompt }) => prompt === "w1" });
  t.like(summary, { kept: 1, dropped: { wrong_answer: 1 } });
});

test("the scaffold drops a row that cannot be graded", async (t) => {
  const { options } = await createFixture(t, [{ prompt: "w1" }]);
  await t.throwsAsync(prepare(options), { message: /Dropped 1: no answer or reward/ });
});

test("aborting prepare rejects without waiting for a hung reward", async (t) => {
  const { options } = await createFixture(t, [TRACE_ROW]);
  const controller = new AbortController();
  const rewardFunction = () => new Promise(() => controller.abort(new Error("stopped")));
  const executionContext = { signal: controller.signal, rewardFunction };
  await t.throwsAsync(prepare({ ...options, reward_timeout: 3600 }, executionContext), {
    message: "stopped",
  });
});

test("traces are re-read in batches instead of buffered, and a changed file throws", async (t) => {
  const rows = [1, 2, 3, 4].map((index) => ({
    prompt: `w${index}`,
    completion: `${index} long</think>w3`,
  }));
  const { options } = await createFixture(t, rows);
  const corpus = await readCorpus({ ...options, source: "auto", verifier: "auto" }, {});
  t.notRegex(JSON.stringify(corpus), /long/);
  const getThoughts = (batch) => batch.map(({ trace }) => trace.thought);
  const readThoughts = () => Array.fromAsync(corpus.readBatches(1, 2), getThoughts);
  t.deepEqual(await readThoughts(), [["2 long", "3 long"], ["4 long"]]);
  await writeLines(options.data, rows.toReversed());
  await t.throwsAsync(readThoughts, { message: /data changed between reads/ });
});

test("prepare accepts a pipe, which can be read only once", async (t) => {
  const { directory, options } = await createFixture(t, []);
  const data = join(directory, "pipe");
  execFileSync("mkfifo", [data]);
  const [summary] = await Promise.all([
    prepare({ ...options, data }),
    writeLines(data, [SOLUTION_ROW]),
  ]);
  t.like(summary, { source: "solutions", kept: 1 });
});
