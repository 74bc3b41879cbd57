import { execFile } from "node:child_process";
import { appendFile, readFile, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import test from "ava";
import { writeReport } from "../../dist/lib/report/report.js";
import { packSamples } from "../../dist/lib/report/samples.js";
import { createSample, summarizeScores } from "../eval/samples.js";
import { createTempDirectory } from "../support/cli.js";
import { writeComparison, writeEvaluation, writeRun } from "./directories.js";

const SAMPLES = [
  createSample(0, [1, 0]),
  createSample(1, [1, 1]),
  createSample(2, [1, 1]),
  createSample(3, [0, 0]),
];

async function renderReport(options) {
  const page = await readFile((await writeReport(options)).output, "utf8");
  return { page, columns: JSON.parse(/id="data">(.*?)<\/script>/.exec(page)[1]) };
}

test("a comparison report has its title, its notes and one column per arm", async (t) => {
  const arms = { Before: SAMPLES, After: SAMPLES.slice(1, 3) };
  const comparison = { title: "T", notes: ["a < b"], arms };
  const directory = await writeComparison(await createTempDirectory(t), comparison);
  const { page, columns } = await renderReport({ folders: [directory] });
  t.regex(page, /<h1>T<\/h1>.*<li>a &lt; b<\/li>/s);
  t.regex(page, /Erased path<\/th><td>0\.500 .*?<\/td><td>1\.000 /);
  t.like(columns, [
    { label: "Before", samples: { total: 4, lengths: { state: [[4, 4]] } } },
    { label: "After", samples: { total: 2 } },
  ]);
});

test("a run report shows the last evaluation and downsamples long curves", async (t) => {
  const evaluations = [
    { step: 500, ...(await summarizeScores([[0, 0]])) },
    { step: 1000, ...(await summarizeScores([[1, 0]])) },
  ];
  const directory = await writeRun(join(await createTempDirectory(t), "run"), 1000, evaluations);
  const { page, columns } = await renderReport({ folders: [directory] });
  const [{ curves, tracked, accuracy }] = columns;
  t.regex(page, /run, step 1000/);
  t.is(accuracy.full.value, 1);
  t.is(tracked.length, 2);
  t.deepEqual(Object.keys(curves), ["loss", "reward", "grad_norm"]);
  t.is(curves.reward.length, 100);
  t.is(curves.reward[0][0], 5.5);
  t.true(Math.abs(curves.reward[0][1] - 0.0055) < 1e-12);
});

test("an incomplete last line is skipped, and a corrupt line throws with its number", async (t) => {
  const directory = await writeRun(await createTempDirectory(t), 3);
  await appendFile(join(directory, "metrics.jsonl"), '{"step":4,"lo');
  t.is((await renderReport({ folders: [directory] })).columns[0].curves.loss.length, 3);
  await appendFile(join(directory, "metrics.jsonl"), '\n{"step":5}\n');
  await t.throwsAsync(writeReport({ folders: [directory] }), { message: /metrics.jsonl:4 is not/ });
});

test("directories with equal basenames get distinct labels, and duplicates are dropped", async (t) => {
  const root = await createTempDirectory(t);
  const directories = [join(root, "a/eval"), join(root, "b/eval")];
  for (const directory of directories) await writeEvaluation(directory, SAMPLES);
  const output = join(root, "new/report.html");
  const { columns } = await renderReport({ folders: [...directories, directories[0]], output });
  const labels = columns.map(({ label }) => label);
  t.deepEqual(labels, directories);
});

test("samples beyond maxSize are counted but not embedded", async (t) => {
  const samples = Array.from({ length: 120 }, (_, problem) => createSample(problem, [1, 1]));
  const directory = await writeEvaluation(await createTempDirectory(t), samples);
  const { index, chunks } = await packSamples(directory, 1);
  t.like(index, { total: 120, lengths: { thought: [[10, 120]] } });
  t.deepEqual([index.matches.length, chunks.length], [50, 1]);
});

test("an existing output file is overwritten only if it is a report", async (t) => {
  const directory = await writeEvaluation(await createTempDirectory(t), SAMPLES);
  await writeReport({ folders: [directory] });
  t.regex((await renderReport({ folders: [directory], title: "Again" })).page, /<h1>Again/);
  const output = join(directory, "user.html");
  await writeFile(output, "<p>user");
  const message = /not a cerl report/;
  await t.throwsAsync(writeReport({ folders: [directory], output }), { message });
  t.is(await readFile(output, "utf8"), "<p>user");
});

test("a directory without valid results throws an error with the cause", async (t) => {
  const directory = await createTempDirectory(t);
  const assertThrows = (path, message) =>
    t.throwsAsync(writeReport({ folders: [path] }), { message });
  await assertThrows(join(directory, "missing"), /Cannot read the directory/);
  await assertThrows(directory, /has no eval.json, metrics.jsonl or compare.json/);
  await writeEvaluation(directory, SAMPLES);
  await writeFile(join(directory, "eval.json"), "{}");
  await assertThrows(directory, /eval.json has an invalid acc_full/);
  await rm(join(directory, "eval.json"));
  await assertThrows(directory, /is unfinished/);
});

test("cerl report with one directory writes report.html into it", async (t) => {
  const directory = await writeEvaluation(await createTempDirectory(t), SAMPLES);
  const args = ["dist/lib/cli/main.js", "report", directory, "--json"];
  const { stdout } = await promisify(execFile)(process.execPath, args);
  t.deepEqual(JSON.parse(stdout), { output: join(directory, "report.html") });
  t.regex(await readFile(join(directory, "report.html"), "utf8"), /<h2>Results/);
});
