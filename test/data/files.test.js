import { symlink } from "node:fs/promises";
import { join } from "node:path";
import { brotliCompressSync, gzipSync } from "node:zlib";
import test from "ava";
import * as fc from "fast-check";
import { parquetWriteBuffer } from "hyparquet-writer";
import { formatJsonLines } from "../support/cli.js";
import {
  formatAnswerRow,
  loadData,
  loadRows,
  omitSource,
  writeTempFile,
  writeTempFiles,
} from "./helpers.js";

const ROWS = [
  { question: 'Two lines,\nwith "é"; how many?', answer: 12 },
  { question: "And now?", answer: 0 },
];
const QUOTED = '"Two lines,\nwith ""é""; how many?"';
const CSV = `question,answer\n${QUOTED},12\nAnd now?,0\n`;
const formatTable = (char) => `question${char}answer\n${QUOTED}${char}12\nAnd now?${char}0\n`;

function createParquet(options) {
  const columnData = [
    { name: "question", data: ROWS.map((row) => row.question), type: "STRING" },
    { name: "answer", data: ROWS.map((row) => BigInt(row.answer)), type: "INT64" },
  ];
  return Buffer.from(parquetWriteBuffer({ columnData, rowGroupSize: 1, ...options }));
}

const VALID_FILES = {
  "bom.jsonl": `\ufeff${formatJsonLines(ROWS)}`,
  "crlf.JSONL": formatJsonLines(ROWS).replaceAll("\n", "\r\n"),
  "blank-rows.jsonl": `\n${formatJsonLines([ROWS[0], {}])}  \n${formatJsonLines([ROWS[1]]).trim()}`,
  "keys.jsonl": formatJsonLines(
    ROWS.map((row) => ({ " Question": row.question, ANSWER: `${row.answer}` })),
  ),
  "python.jsonl": `${formatJsonLines(ROWS)}{"question": NaN, "answer": NaN}`,
  "packed.jsonl.gz": gzipSync(formatJsonLines(ROWS)),
  "list.json": `\ufeff${JSON.stringify(ROWS, null, 2)}`,
  "wrapped.json": JSON.stringify({ canary: "x", examples: ROWS }),
  "splits.json": JSON.stringify({ test: [ROWS[0]], train: ROWS }),
  "lines.json": formatJsonLines(ROWS),
  "plain.csv": CSV,
  "excel.csv": `\ufeff${CSV.trim().replaceAll("\n", "\r\n")}`,
  "old-mac.csv": CSV.replaceAll("\n", "\r"),
  "semicolons.csv": `sep=;\n${formatTable(";")}`,
  "tabs.tsv": formatTable("\t"),
  "empty-cell.tsv": `note\tquestion\tanswer\n\t${QUOTED}\t12\n\tAnd now?\t0\n`,
  "title.csv": `Sums, week 3\n\n,\n${CSV.replace("question,answer", " Question , ANSWER")},\n`,
  "spaces.csv": `answer, question\n12, ${QUOTED}\n0, And now?\n`,
  "snappy.parquet": createParquet(),
  "gzip.parquet": createParquet({ codec: "GZIP", compressors: { GZIP: gzipSync } }),
  "brotli.parquet": createParquet({ codec: "BROTLI", compressors: { BROTLI: brotliCompressSync } }),
};

for (const [name, content] of Object.entries(VALID_FILES)) {
  test(`${name} loads the same problems as plain JSONL`, async (t) => {
    const problems = await loadData(await writeTempFile(t, name, content));
    t.deepEqual(problems.map(omitSource), (await loadRows(t, ROWS)).map(omitSource));
    t.is(problems.map(({ answer }) => answer).join(), "12,0");
    t.notThrows(() => JSON.stringify(problems));
  });
}

test("the source location is the first line of the row", async (t) => {
  const loadLocations = async (name) => {
    const problems = await loadData(await writeTempFile(t, name, VALID_FILES[name]));
    return problems.map(({ sourceLocation }) => sourceLocation.split(":")[1]);
  };
  t.deepEqual(await loadLocations("blank-rows.jsonl"), ["2", "5"]);
  t.deepEqual(await loadLocations("list.json"), ["2", "6"]);
  t.deepEqual(await loadLocations("wrapped.json"), ["row 1", "row 2"]);
  t.deepEqual(await loadLocations("excel.csv"), ["2", "4"]);
  t.deepEqual(await loadLocations("title.csv"), ["5", "7"]);
  t.deepEqual(await loadLocations("snappy.parquet"), ["row 1", "row 2"]);
});

const INVALID_FILES = {
  "truncated.jsonl": [`${formatJsonLines(ROWS)}{"question": "x`, /truncated.jsonl:3: invalid JSON/],
  "scalar.jsonl": ["7\n", /scalar.jsonl:1: expected an object/],
  "comma.json": ['[\n{"question": "x"}\n{"question": "y"}]', /comma.json:3: invalid JSON/],
  "empty.jsonl": ["", /has no rows/],
  "header-only.csv": ["question,answer\n", /has no rows/],
  "deep.jsonl": [`{"question":${"[".repeat(100_000)}`, /deep.jsonl:1: .*limit of 64 levels/],
  "long.jsonl": [`{"question":"${"x".repeat(2 ** 24 + 1)}"}`, /long.jsonl:1: row length exceeds/],
  "latin.csv": [Buffer.from(CSV, "latin1"), /not UTF-8/],
  "wide.csv": [Buffer.from(`\ufeff${CSV}`, "utf16le"), /not UTF-8/],
  "unquoted.csv": ["question,answer\nOne, two?,3\n", /unquoted.csv:2: expected 2 cells, got 3/],
  "open-quote.csv": ['question,answer\nOne?,1\n"Two?,2\nThree?,3\n', /Quote Not Closed.*line 2/],
  "decimal.csv": ["question;answer\nHalf of 3?;1,5\n", /decimal.csv:2: .*decimal comma/],
  "duplicate.csv": ["question,answer,answer\nOne?,1,2\n", /duplicate column name "answer"/],
  "cases.jsonl": ['{"question":"x","answer":1,"Answer":2}', /"answer" and "Answer" conflict/],
  "unknown.csv": ["q,result\nOne?,1\n", /columns: q, result.*--prompt-column/],
  "truncated.parquet": [createParquet().subarray(0, 100), /complete Parquet file/],
  "sheet.xlsx": ["PK", /expected a .jsonl/],
};

for (const [name, [content, message]] of Object.entries(INVALID_FILES)) {
  test(`${name} throws a CerlError that states the cause`, async (t) => {
    await t.throwsAsync(loadData(await writeTempFile(t, name, content)), {
      name: "CerlError",
      message,
    });
  });
}

test("a corrupt file either loads or throws a CerlError", async (t) => {
  const names = ["bom.jsonl", "list.json", "title.csv", "packed.jsonl.gz"];
  const directory = await writeTempFiles(t, {});
  const mutation = fc.tuple(
    fc.constantFrom(...names),
    fc.nat(),
    fc.constantFrom(...'"{}[],\n\\-0'),
  );
  const mutations = await fc.sample(mutation, { seed: 1, numRuns: 120 });
  const files = mutations.map(([name, offset, char], index) => {
    const bytes = Buffer.from(VALID_FILES[name]);
    bytes.write(char, offset % bytes.length);
    return [`${index}-${name}`, bytes];
  });
  const corruptDirectory = await writeTempFiles(t, Object.fromEntries(files));
  for (const path of [directory, ...files.map(([name]) => join(corruptDirectory, name))]) {
    const errorName = await loadData(path).then(
      () => "CerlError",
      (error) => error.name,
    );
    t.is(errorName, "CerlError", path);
  }
});

test("an integer above MAX_SAFE_INTEGER is loaded without rounding", async (t) => {
  const line = '{"question":"Is 12345678901234567890 odd?","answer":9007199254740993}';
  const [problem] = await loadData(await writeTempFile(t, "big.jsonl", line), { instruction: "" });
  t.is(problem.answer, "9007199254740993");
  t.is(problem.messages[0].content, "Is 12345678901234567890 odd?");
});

const loadAnswers = async (...args) => (await loadData(...args)).map(({ answer }) => answer);

test("split and subset select the files of a directory by name", async (t) => {
  const directory = await writeTempFiles(t, {
    "README.md": "",
    "dataset_info.json": "{}",
    "main/train-00001-of-00002.jsonl": formatAnswerRow(2),
    "main/train-00000-of-00002.jsonl": formatAnswerRow(1),
    "main/test.jsonl": formatAnswerRow(3),
    "main/test.csv": "question,answer\nWhich?,3\n",
    "socratic/train.jsonl": formatAnswerRow(4),
  });
  t.deepEqual(await loadAnswers(directory), ["1", "2"]);
  t.deepEqual(await loadAnswers(directory, { limit: 1 }), ["1"]);
  t.deepEqual(await loadAnswers(directory, { split: "test" }), ["3"]);
  t.deepEqual(await loadAnswers(directory, { subset: "socratic" }), ["4"]);
  await t.throwsAsync(loadData(directory, { split: "dev" }), {
    message: /no split "dev".*main\/test/,
  });
  await t.throwsAsync(loadData(directory, { subset: "hard" }), { message: /no subset "hard"/ });
});

test("a missing split falls back to the only split, with a warning", async (t) => {
  const warnings = [];
  const directory = await writeTempFiles(t, { "train.jsonl": formatAnswerRow(1) });
  t.deepEqual(await loadAnswers(directory, { split: "test", warnings }), ["1"]);
  t.regex(warnings.join(), /no test split; using train/);
});

test("a symlink to a file outside the data directory throws", async (t) => {
  const directory = await writeTempFiles(t, {});
  const target = await writeTempFile(t, "other.jsonl", formatAnswerRow(1));
  await symlink(target, join(directory, "train.jsonl"));
  await t.throwsAsync(loadData(directory), { message: /links outside/ });
});

test("a missing data file throws instead of being resolved as a hub id", async (t) => {
  await t.throwsAsync(loadData("data/absent.jsonl"), { message: /Cannot find the data/ });
});
