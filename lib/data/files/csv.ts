import { pipeline, Readable } from "node:stream";
import { CsvError, type Options, parse } from "csv-parse";
import { parse as parseText } from "csv-parse/sync";
import type { DataFile, ReadHints, SourceRow } from "../types.js";
import { createReadError, createSizeError, LIMITS } from "./limits.js";
import { readLines, readText } from "./text.js";

const DELIMITERS = [",", ";", "\t", "|"];
/** Limits of the search for the header, counted from the start of the file. */
const MAX_HEADER_ROWS = 20;
const MAX_HEADER_LENGTH = 2 ** 18;
/** MMLU's files have no header. */
const MMLU_COLUMNS = ["question", "A", "B", "C", "D", "answer"];
const DECIMAL_COMMA = /^\D{0,2}[\d.]+,\d+\D{0,2}$/;

const PARSER_OPTIONS: Options = {
  record_delimiter: "\n",
  relax_column_count: true,
  relax_quotes: true,
  ltrim: true,
  skip_records_with_empty_values: true,
  max_record_size: LIMITS.rowCharacters,
};

type CsvRecords = AsyncIterable<{ record: string[]; info: { lines: number } }>;

interface Layout {
  delimiter: string;
  columns: string[];
  /** The number of records before the first data row. */
  skipCount: number;
}

function countNonBlank(cells: readonly string[]): number {
  return cells.filter((cell) => cell.trim() !== "").length;
}

function isMmluRow(cells: readonly string[]): boolean {
  const lastIndex = MMLU_COLUMNS.length - 1;
  return (
    /^\s*[A-D]\s*$/i.test(cells[lastIndex] ?? "") && countNonBlank(cells.slice(lastIndex)) === 1
  );
}

async function findLayout(file: DataFile, hints: ReadHints): Promise<Layout | undefined> {
  let head = "";
  for await (const text of readText(file)) {
    head += text;
    if (head.length > MAX_HEADER_LENGTH) break;
  }
  const lenient = { ...PARSER_OPTIONS, to: MAX_HEADER_ROWS, skip_records_with_error: true };
  const candidates = DELIMITERS.flatMap((delimiter) =>
    parseText(head.slice(0, MAX_HEADER_LENGTH), { ...lenient, delimiter }).map((cells, index) => ({
      delimiter,
      columns: cells.map((cell) => cell.trim()),
      skipCount: index + 1,
    })),
  ).sort((left, right) => left.skipCount - right.skipCount);
  const headers = candidates.filter(({ columns }) => columns.some(hints.isHeaderName));
  const mmlu = candidates.find(({ columns }) => isMmluRow(columns));
  const header = headers.find(({ columns }) => countNonBlank(columns) > 1) ?? headers.at(0);
  if (header && !(mmlu && mmlu.skipCount < header.skipCount)) return header;
  if (mmlu) return { ...mmlu, columns: MMLU_COLUMNS, skipCount: mmlu.skipCount - 1 };
  return candidates.find(({ columns }) => countNonBlank(columns) > 1) ?? candidates.at(0);
}

function checkHeader({ columns }: Layout, name: string): void {
  if (columns.length > LIMITS.columns) {
    throw createReadError(name, `${columns.length} columns exceed the limit of ${LIMITS.columns}.`);
  }
  const duplicateName = columns.find((column, index) => column && columns.indexOf(column) < index);
  if (duplicateName)
    throw createReadError(name, `duplicate column name "${duplicateName}". Rename one.`);
}

function createRow(cells: string[], layout: Layout, location: string, hints: ReadHints): SourceRow {
  const { columns, delimiter } = layout;
  if (countNonBlank(cells.slice(columns.length)) > 0) {
    const countMessage = `expected ${columns.length} cells, got ${cells.length}`;
    const hint = `Quote cells that contain ${JSON.stringify(delimiter)}.`;
    throw createReadError(location, `${countMessage}. ${hint}`);
  }
  const entries = columns
    .map((column, index) => [column, (cells[index] ?? "").trim()])
    .filter(([column]) => column !== "");
  for (const [column, cell] of entries) {
    if (delimiter !== ";" || !DECIMAL_COMMA.test(cell) || !hints.isAnswerColumn(column)) continue;
    const hint = "Write a decimal as 1.5, thousands as 1500 and a list as 1, 5.";
    throw createReadError(location, `"${cell}" may have a decimal comma (delimiter ";"). ${hint}`);
  }
  return { sourceLocation: location, row: Object.fromEntries(entries) };
}

/** `max_record_size` excludes delimiters, so `readLines` enforces the line length first. */
async function* readBoundedText(file: DataFile): AsyncGenerator<string> {
  for await (const { lines } of readLines(file)) {
    if (lines.length > 0) yield `${lines.join("\n")}\n`;
  }
}

export async function* readCsv(file: DataFile, hints: ReadHints): AsyncGenerator<SourceRow> {
  const layout = await findLayout(file, hints);
  if (layout) checkHeader(layout, file.name);
  const parser = parse({ ...PARSER_OPTIONS, delimiter: layout?.delimiter, info: true });
  const records: CsvRecords = pipeline(Readable.from(readBoundedText(file)), parser, () => {});
  let recordCount = 0;
  let lastLineNumber = 0;
  try {
    for await (const { record, info } of records) {
      lastLineNumber = info.lines;
      if (!layout) throw createReadError(file.name, "the header row is too long.");
      const isHeader = layout.columns.every((name, index) => name === record[index]?.trim());
      if (recordCount++ < layout.skipCount || isHeader) continue;
      const lineNumber = info.lines - (record.join("").split("\n").length - 1);
      yield createRow(record, layout, `${file.name}:${lineNumber}`, hints);
    }
  } catch (error) {
    if (!(error instanceof CsvError)) throw error;
    if (error.code === "CSV_MAX_RECORD_SIZE") throw createSizeError(`${file.name}:${error.lines}`);
    throw createReadError(file.name, `${error.message}. Last valid row: line ${lastLineNumber}.`);
  }
}
