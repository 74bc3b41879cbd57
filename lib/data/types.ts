import type { Problem } from "../rewards/types.js";
import type { Environment } from "../rollout/environment.js";

/** Creates the initial environment of a row's episode. */
export type EnvironmentFactory = (row: Problem["row"]) => Environment;

/** The field that a row must have to be loaded. */
export type RequiredField = "prompt" | "answer" | "rounds" | "trace";

export type Row = Readonly<Record<string, unknown>>;

export interface SourceRow {
  /** The file and line, such as `train.jsonl:12`. */
  sourceLocation: string;
  row: Row;
}

export interface DataFile {
  path: string;
  /** The path relative to the dataset directory, for error messages. */
  name: string;
}

/** The split and columns that the caller requires from a file reader. */
export interface ReadHints {
  split: string;
  /** True if a cell with the text `name` identifies the header row of a CSV file. */
  isHeaderName(name: string): boolean;
  isAnswerColumn(name: string): boolean;
  /** True for a large column that the caller does not use. */
  isExcluded(name: string): boolean;
}
