/** Column lookup that ignores case, whitespace, underscores and hyphens. */
import type { ZodType } from "zod";
import { CerlError } from "../common/errors.js";
import type { DataOptions } from "../options/data.js";
import { parseJson } from "./files/json.js";
import type { ReadHints, RequiredField, SourceRow } from "./types.js";

/** Columns that contain a complete prompt, to which no instruction is appended. */
export const PROMPT_COLUMNS = ["messages", "prompt"];
export const QUESTION_COLUMNS = ["question", "problem", "puzzle", "query", "instruction", "input"];
export const HEADER_COLUMNS = [...PROMPT_COLUMNS, ...QUESTION_COLUMNS, "prompt_ids"];
export const ANSWER_COLUMNS = [
  "gt_answer",
  "ground_truth",
  "expected_answer",
  "correct_answer",
  "final_answer",
  "answer",
  "answer_key",
  "target",
  "gold",
  "label",
];
export const SOLUTION_COLUMNS = ["solution", "reference_solution", "worked_solution"];
export const COMPLETION_COLUMNS = ["completion", "response", "output"];

/** The trace columns of DeepMath-103K and OpenR1-Math, which total gigabytes. */
const TRACE_COLUMNS = /^r1_solution_[123]$|^generations$/;
const EXTRA_TRACE_COLUMNS = /^r1_solution_[23]$/;

export function normalizeName(name: string): string {
  return name.toLowerCase().replace(/[\s_-]+/g, "");
}

export function isBlank(value: unknown): boolean {
  return value === undefined || value === null || (typeof value === "string" && !value.trim());
}

/** A row's cells, indexed by normalized column name. A blank cell is treated as absent. */
export class Cells {
  readonly sourceLocation: string;
  readonly #row: SourceRow["row"];
  readonly #keysByName: Map<string, string[]>;

  constructor({ sourceLocation, row }: SourceRow) {
    this.sourceLocation = sourceLocation;
    this.#row = row;
    this.#keysByName = Map.groupBy(Object.keys(row), normalizeName);
  }

  get names(): string[] {
    return Object.keys(this.#row);
  }

  /** True if the row has the column, even if the cell is blank. */
  has(name: string): boolean {
    return this.#keysByName.has(normalizeName(name));
  }

  /** Returns the first non-blank cell among the columns `names`. */
  get(...names: readonly string[]): unknown {
    for (const name of names) {
      const keys = this.#keysByName.get(normalizeName(name));
      if (!keys) continue;
      const values = keys.map((key) => this.#row[key]).filter((value) => !isBlank(value));
      if (values.some((value) => value !== values[0])) {
        throw this.createError(`columns "${keys.join('" and "')}" conflict. Rename one`);
      }
      if (values.length > 0) return values[0];
    }
    return undefined;
  }

  /** Like `get`, but parses JSON text, which is how CSV stores a list or an object. */
  getParsed(...names: readonly string[]): unknown {
    const value = this.get(...names);
    const isJson = typeof value === "string" && /^\s*[[{]/.test(value);
    return isJson ? parseJson(value, this.sourceLocation) : value;
  }

  /** Returns the cell at `path`, in which a dot selects a field of a nested object. */
  getByPath(path: string): unknown {
    if (this.has(path) || !path.includes(".")) return this.get(path);
    const [columnName, ...nestedKeys] = path.split(".");
    const row = this.getParsed(columnName);
    if (typeof row !== "object" || row === null) return undefined;
    const nestedCells = new Cells({ sourceLocation: this.sourceLocation, row: { ...row } });
    return nestedCells.getByPath(nestedKeys.join("."));
  }

  /** Parses `value` with `schema`. The error contains `expected` and the first issue's path. */
  parse<Value>(schema: ZodType<Value>, value: unknown, expected: string): Value {
    const result = schema.safeParse(value);
    if (result.success) return result.data;
    const [{ path, message }] = result.error.issues;
    throw this.createError(`${expected} (${[path.join("."), message].filter(Boolean).join(": ")})`);
  }

  createError(reason: string): CerlError {
    return new CerlError(`Invalid row ${this.sourceLocation}: ${reason}.`);
  }
}

export type ColumnOptions = Partial<
  Pick<DataOptions, "prompt_column" | "answer_column" | "solution_column" | "split">
> & {
  /** Reads the large trace columns even when a trace is not required. */
  withTraces?: boolean;
};

export function createReadHints(
  options: ColumnOptions,
  field: RequiredField,
  headers: string[],
): ReadHints {
  const createMatcher = (names: (string | undefined)[]): ((name: string) => boolean) => {
    const normalizedNames = new Set(names.map((name) => name && normalizeName(name)));
    return (name) => normalizedNames.has(normalizeName(name));
  };
  const customColumns = [options.prompt_column, options.answer_column, options.solution_column];
  const excluded = field === "trace" || options.withTraces ? EXTRA_TRACE_COLUMNS : TRACE_COLUMNS;
  return {
    split: options.split ?? "train",
    isHeaderName: createMatcher([...headers, ...customColumns]),
    isAnswerColumn: createMatcher(options.answer_column ? [options.answer_column] : ANSWER_COLUMNS),
    isExcluded: (name) => excluded.test(name) && !customColumns.includes(name),
  };
}
