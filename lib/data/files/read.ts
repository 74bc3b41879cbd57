import { setImmediate } from "node:timers/promises";
import type { DataFile, ReadHints, SourceRow } from "../types.js";
import { readCsv } from "./csv.js";
import { readJson, readJsonLines } from "./json.js";
import { createReadError } from "./limits.js";

export const DATA_EXTENSION = /\.(jsonl|ndjson|json|csv|tsv)(?:\.gz)?$|\.(parquet)$/i;
const ROWS_PER_YIELD = 500;

async function openRows(file: DataFile, hints: ReadHints): Promise<AsyncIterable<SourceRow>> {
  const match = DATA_EXTENSION.exec(file.name);
  switch ((match?.[1] ?? match?.[2])?.toLowerCase()) {
    case "jsonl":
    case "ndjson":
      return readJsonLines(file);
    case "json":
      return readJson(file, hints);
    case "csv":
    case "tsv":
      return readCsv(file, hints);
    case "parquet":
      return (await import("./parquet.js")).readParquet(file, hints);
    default:
      // A pipe, such as /dev/stdin, has no extension.
      if (!file.name.includes(".")) return readJsonLines(file);
      throw createReadError(file.name, "expected a .jsonl, .json, .csv, .tsv or .parquet file.");
  }
}

/** Yields the rows of `file` in order, skipping those whose cells are all empty. */
export async function* readRows(
  file: DataFile,
  hints: ReadHints,
  signal: AbortSignal | undefined,
): AsyncGenerator<SourceRow> {
  let rowCount = 0;
  for await (const { sourceLocation, row } of await openRows(file, hints)) {
    if (++rowCount % ROWS_PER_YIELD === 0) await setImmediate();
    signal?.throwIfAborted();
    const entries = Object.entries(row);
    if (entries.every(([, value]) => value === null || value === "")) continue;
    const includedEntries = entries.filter(([name]) => !hints.isExcluded(name));
    const hasExcludedColumns = includedEntries.length < entries.length;
    yield { sourceLocation, row: hasExcludedColumns ? Object.fromEntries(includedEntries) : row };
  }
}
