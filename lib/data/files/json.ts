import { getErrorMessage } from "../../common/errors.js";
import { isObject } from "../../common/json.js";
import type { DataFile, ReadHints, Row, SourceRow } from "../types.js";
import { createReadError, LIMITS } from "./limits.js";
import { readLines, readText } from "./text.js";

/** Top-level keys that may contain the rows, in addition to the split name. */
const ROW_KEYS = ["examples", "data", "rows", "problems", "questions", "items", "records"];
const NUMBER_PATTERN = /-?[\d.]+(?:[eE][+-]?\d+)?/y;
/** A double represents every integer of up to this many characters exactly. */
const MAX_EXACT_LENGTH = 15;

interface JsonScan {
  /** The input with unsafe integers quoted and Python's NaN replaced by null. */
  text: string;
  /** Line numbers of the objects in the top-level array (key ""), or in each key's array. */
  lines: Map<string, number[]>;
  /** The number of top-level objects and arrays. */
  valueCount: number;
}

function findStringEnd(text: string, open: number): number {
  let index = open + 1;
  while (index < text.length && text[index] !== '"') index += text[index] === "\\" ? 2 : 1;
  return index;
}

/** Preserves line numbers and large integers. Throws if the depth exceeds `LIMITS.nesting`. */
function scanJson(text: string, location: string): JsonScan {
  const lines = new Map<string, number[]>();
  const chunks: string[] = [];
  const open: string[] = [];
  let copiedLength = 0;
  let line = 1;
  let valueCount = 0;
  let key = "";
  for (let index = 0; index < text.length; index++) {
    const character = text[index];
    if (character === "\n") {
      line++;
    } else if (character === '"') {
      const end = findStringEnd(text, index);
      if (open.length === 1 && open[0] === "{") key = text.slice(index + 1, end);
      index = end;
    } else if (character === "{" || character === "[") {
      if (open.length === 0) valueCount++;
      if (character === "{" && open.at(-1) === "[" && open.length === (open[0] === "[" ? 1 : 2)) {
        lines.getOrInsert(key, []).push(line);
      }
      if (open.push(character) > LIMITS.nesting) {
        throw createReadError(location, `nesting exceeds the limit of ${LIMITS.nesting} levels.`);
      }
    } else if (character === "}" || character === "]") {
      open.pop();
    } else if (character === "N" && text.startsWith("NaN", index)) {
      chunks.push(text.slice(copiedLength, index), "null");
      copiedLength = index + "NaN".length;
      index = copiedLength - 1;
    } else if (character === "-" || (character >= "0" && character <= "9")) {
      NUMBER_PATTERN.lastIndex = index;
      const number = NUMBER_PATTERN.exec(text)?.[0] ?? character;
      const isLong = number.length > MAX_EXACT_LENGTH && /^-?\d+$/.test(number);
      if (isLong && !Number.isSafeInteger(Number(number))) {
        chunks.push(text.slice(copiedLength, index), `"${number}"`);
        copiedLength = index + number.length;
      }
      index += number.length - 1;
    }
  }
  return { text: chunks.join("") + text.slice(copiedLength), lines, valueCount };
}

function createJsonError(location: string, error: unknown): Error {
  const reason = getErrorMessage(error).replace(/\s+/g, " ");
  return createReadError(location, `invalid JSON (${reason}).`);
}

/** Parses one row, or one cell that contains JSON. */
export function parseJson(text: string, location: string): unknown {
  const normalizedText = scanJson(text, location).text;
  try {
    return JSON.parse(normalizedText);
  } catch (error) {
    throw createJsonError(location, error);
  }
}

function createRow(value: unknown, location: string): SourceRow {
  if (isObject(value)) return { sourceLocation: location, row: value };
  const actual = Array.isArray(value) ? "a list" : JSON.stringify(value).slice(0, 40);
  throw createReadError(location, `expected an object such as {"question": ...}, got ${actual}.`);
}

export async function* readJsonLines(file: DataFile): AsyncGenerator<SourceRow> {
  for await (const { lines, firstLine } of readLines(file)) {
    for (const [index, line] of lines.entries()) {
      // Concatenated files contain byte-order marks, which `trim` removes.
      const text = line.trim();
      const location = `${file.name}:${firstLine + index}`;
      if (text === "[" || text === "{") {
        throw createReadError(location, "expected one row per line. Use .json for plain JSON.");
      }
      if (text !== "") yield createRow(parseJson(text, location), location);
    }
  }
}

function findRowsKey(document: Row, name: string, hints: ReadHints): string | undefined {
  const keys = Object.keys(document);
  const arrayKeys = keys.filter((key) => Array.isArray(document[key]));
  for (const candidate of [hints.split, ...ROW_KEYS]) {
    const key = arrayKeys.find((arrayKey) => arrayKey.toLowerCase() === candidate.toLowerCase());
    if (key !== undefined) return key;
  }
  if (arrayKeys.length === 0 || keys.some(hints.isHeaderName)) return undefined;
  if (arrayKeys.length === 1) return arrayKeys[0];
  throw createReadError(name, `found arrays ${arrayKeys.join(", ")}. Select one with --split.`);
}

/** Accepts an array of rows, an object that contains one, a single row, or JSON Lines. */
export async function* readJson(file: DataFile, hints: ReadHints): AsyncGenerator<SourceRow> {
  let content = "";
  for await (const text of readText(file)) {
    content += text;
    if (content.length > LIMITS.jsonCharacters) {
      const limit = `the limit of ${LIMITS.jsonCharacters} characters`;
      throw createReadError(file.name, `length exceeds ${limit}. Convert it to .jsonl.`);
    }
  }
  const { text, lines, valueCount } = scanJson(content, file.name);
  if (valueCount !== 1) return yield* readJsonLines(file);
  let document: unknown;
  try {
    document = JSON.parse(text);
  } catch (error) {
    const positionMatch = /position (\d+)/.exec(getErrorMessage(error));
    const line = positionMatch
      ? `:${text.slice(0, Number(positionMatch[1])).split("\n").length}`
      : "";
    throw createJsonError(file.name + line, error);
  }
  const key = isObject(document) ? findRowsKey(document, file.name, hints) : "";
  if (key === undefined) return yield createRow(document, `${file.name}:1`);
  const rows = (isObject(document) ? document[key] : document) as unknown[];
  const starts = lines.get(key) ?? [];
  const hasDistinctLines = new Set(starts).size === rows.length;
  for (const [index, row] of rows.entries()) {
    yield createRow(row, `${file.name}:${hasDistinctLines ? starts[index] : `row ${index + 1}`}`);
  }
}
