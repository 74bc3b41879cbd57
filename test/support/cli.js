import { execFile } from "node:child_process";
import { mkdtemp, readFile, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { promisify } from "node:util";
import { writeModel } from "../../dist/lib/models/save.js";
import { formatFlag } from "../../dist/lib/options/parse.js";

const MAIN = join(import.meta.dirname, "../../dist/lib/cli/main.js");

/** Removed at test teardown. */
export async function createTempDirectory(t) {
  const directory = await mkdtemp(join(tmpdir(), "cerl-test-"));
  t.teardown(() => rm(directory, { recursive: true, force: true }));
  return directory;
}

/** Runs `cerl` in `directory`. A string is split at spaces; an array is passed unchanged. */
export function runCerl(directory, ...parts) {
  const args = parts.flatMap((part) => (Array.isArray(part) ? part : part.split(" ")));
  return new Promise((resolve) => {
    execFile(
      process.execPath,
      [MAIN, ...args],
      { cwd: directory, maxBuffer: 2 ** 26 },
      (error, stdout, stderr) =>
        resolve({ code: error ? (error.code ?? error.signal) : 0, stdout, stderr }),
    );
  });
}

export function formatFlags(options) {
  return Object.entries(options).flatMap(([key, value]) => {
    if (value === undefined) return [];
    return value === true ? [formatFlag(key)] : [formatFlag(key), String(value)];
  });
}

/** `exitCode` stays null after termination by a signal, so `signalCode` is checked too. */
export function isRunning(child) {
  return child.exitCode === null && child.signalCode === null;
}

/** Writes `requests` to a Python script as JSON, and parses its stdout. */
export async function runPython(script, requests) {
  const python = process.env.PYTHON ?? "python3";
  const execution = promisify(execFile)(python, [script], { maxBuffer: 2 ** 28 });
  execution.child.stdin.end(JSON.stringify(requests));
  return JSON.parse((await execution).stdout);
}

export function formatJsonLines(rows) {
  return rows.map((row) => `${JSON.stringify(row)}\n`).join("");
}

export function parseLines(text) {
  return text
    .trimEnd()
    .split("\n")
    .map((line) => JSON.parse(line));
}

export async function readLines(...path) {
  return parseLines(await readFile(join(...path), "utf8"));
}

export async function writeLines(path, rows) {
  await writeFile(path, formatJsonLines(rows));
  return path;
}

export async function saveModel(directory, model) {
  await writeModel(directory, model, { tensors: model.tensors, dtype: "float32" });
  return directory;
}
