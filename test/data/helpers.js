import { mkdir, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import { z } from "zod";
import { loadProblems } from "../../dist/lib/data/load.js";
import { dataOptions, rewardOptions } from "../../dist/lib/options/data.js";
import { openGrader } from "../../dist/lib/rewards/grader.js";
import { createTempDirectory, formatJsonLines } from "../support/cli.js";

export const rewardDefaults = z.object(rewardOptions).parse({});

/** Writes `files` (name to content) to a temporary directory, which is removed after the test. */
export async function writeTempFiles(t, files) {
  const directory = await createTempDirectory(t);
  for (const [name, content] of Object.entries(files)) {
    await mkdir(dirname(join(directory, name)), { recursive: true });
    await writeFile(join(directory, name), content);
  }
  return directory;
}

export async function writeTempFile(t, name, content) {
  return join(await writeTempFiles(t, { [name]: content }), name);
}

export const formatAnswerRow = (answer) => formatJsonLines([{ question: "Which?", answer }]);

export function loadData(data, { field = "answer", seed = 0, warnings = [], ...options } = {}) {
  const parsed = z.object(dataOptions).parse({ data, ...options });
  return loadProblems({ ...parsed, seed }, field, {
    onNotice: (text) => warnings.push(text),
  });
}

export async function loadRows(t, rows, options) {
  return loadData(await writeTempFile(t, "rows.jsonl", formatJsonLines(rows)), options);
}

export function omitSource({ sourceLocation: _sourceLocation, row: _row, ...content }) {
  return content;
}

export function createProblem(answer, verifier = "math") {
  const messages = [{ role: "user", content: "How many?" }];
  return { sourceLocation: "rows.jsonl:7", messages, answer, verifier, row: { level: 2 } };
}

export async function openTestGrader(t, options) {
  const grader = await openGrader({ ...rewardDefaults, ...options });
  t.teardown(() => grader.close());
  return grader;
}
