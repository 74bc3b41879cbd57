import { z } from "zod";
import type { VerificationResult } from "../types.js";
import { findClosingBrace, NO_ANSWER } from "./marked.js";

/** A logic grid's solution. The first column holds the row labels, such as "House". */
interface Grid {
  header: string[];
  rows: string[][];
}

/** Number of trailing characters of a completion that are searched for a grid. */
const MAX_GRID_LENGTH = 16_000;

const cell = z.union([z.string(), z.number()]).transform(String);
const tableSchema = z.object({ header: z.array(cell).min(2), rows: z.array(z.array(cell)).min(1) });
const recordsSchema = z.array(z.record(z.string(), cell));
const namedRecordsSchema = z.record(z.string(), z.record(z.string(), cell));

function tryParseJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

/** Accepts a `{header, rows}` object or its JSON text. */
export function parseGrid(value: unknown): Grid | undefined {
  const isText = typeof value === "string";
  if (isText ? !value.trimStart().startsWith("{") : typeof value !== "object") return undefined;
  const grid = tableSchema.safeParse(isText ? tryParseJson(value) : value).data;
  return grid?.rows.every((row) => row.length === grid.header.length) ? grid : undefined;
}

/** Uses ZebraLogic's answer format: `{"House 1": {"Name": "Eric"}}`. */
export function formatGrid({ header, rows }: Grid): string {
  const entries = rows.map((row) => [
    `${header[0]} ${row[0]}`,
    Object.fromEntries(header.slice(1).map((name, columnIndex) => [name, row[columnIndex + 1]])),
  ]);
  return JSON.stringify(Object.fromEntries(entries));
}

function normalizeCell(text: string): string {
  return text.toLowerCase().replace(/[\s*_`]+/g, "");
}

function convertRecords(rowRecords: Record<string, string>[]): Grid | undefined {
  if (rowRecords.length === 0) return undefined;
  const header = Object.keys(rowRecords[0]);
  return { header, rows: rowRecords.map((record) => header.map((name) => record[name] ?? "")) };
}

function convertJson(value: unknown, rowName: string): Grid | undefined {
  if (typeof value !== "object" || value === null) return undefined;
  const solution = "solution" in value ? value.solution : value;
  const namedEntries = Object.entries(namedRecordsSchema.safeParse(solution).data ?? {});
  const list = namedEntries.map(([name, record]) => ({ [rowName]: name, ...record }));
  return parseGrid(solution) ?? convertRecords(recordsSchema.safeParse(solution).data ?? list);
}

function findLastJsonGrid(text: string, rowName: string): Grid | undefined {
  let grid: Grid | undefined;
  for (
    let startIndex = text.indexOf("{");
    startIndex >= 0;
    startIndex = text.indexOf("{", startIndex + 1)
  ) {
    if (!/^\{\s*"/.test(text.slice(startIndex))) continue;
    const closeIndex = findClosingBrace(text, startIndex);
    if (closeIndex < 0) break;
    grid = convertJson(tryParseJson(text.slice(startIndex, closeIndex + 1)), rowName) ?? grid;
    startIndex = closeIndex;
  }
  return grid;
}

function findLastMarkdownGrid(text: string): Grid | undefined {
  const lines = text.split("\n").map((line) => line.trim());
  const endIndex = lines.findLastIndex((line) => line.includes("|")) + 1;
  const startIndex = lines.slice(0, endIndex).findLastIndex((line) => !line.includes("|")) + 1;
  const [header, ...rows] = lines
    .slice(startIndex, endIndex)
    .filter((line) => !/^[\s|:-]*$/.test(line))
    .map((line) => line.replace(/^\||\|$/g, "").split("|"))
    .map((cells) => cells.map((text) => text.trim()));
  return rows.length > 0 ? { header, rows } : undefined;
}

function areGridsEqual(actual: Grid, expected: Grid): boolean {
  if (actual.rows.length !== expected.rows.length) return false;
  const header = actual.header.map(normalizeCell);
  const columnIndices = expected.header.map((name) => header.indexOf(normalizeCell(name)));
  const rowName = normalizeCell(expected.header[0]);
  const formatRowKey = (row: string[]): string => {
    const [label, ...cells] = row.map(normalizeCell);
    return JSON.stringify([label.replace(rowName, ""), ...cells]);
  };
  const reorderedRows = actual.rows.map((row) =>
    columnIndices.map((columnIndex) => row[columnIndex] ?? ""),
  );
  const rows = new Set(reorderedRows.map(formatRowKey));
  return expected.rows.every((row) => rows.has(formatRowKey(row)));
}

/** Requires all cells to match. Accepts JSON or Markdown, with any row and column order. */
export function verifyGrid(completion: string, answer: string): VerificationResult {
  const expected = parseGrid(answer);
  if (!expected) return NO_ANSWER;
  const tail = completion.slice(-MAX_GRID_LENGTH);
  const actual = findLastJsonGrid(tail, expected.header[0]) ?? findLastMarkdownGrid(tail);
  if (!actual) return NO_ANSWER;
  return { correct: areGridsEqual(actual, expected), extracted: JSON.stringify(actual) };
}
