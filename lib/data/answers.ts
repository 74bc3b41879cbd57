/** Extracts a row's reference answer and selects its verifier. */
import { VERIFIER_NAMES } from "../options/data.js";
import { extractLastState } from "../rewards/thoughts.js";
import type { VerifierName } from "../rewards/types.js";
import { parseLabel } from "../rewards/verifiers/choice.js";
import { formatGrid, parseGrid } from "../rewards/verifiers/grid.js";
import { findBoxedAnswer, MAX_ANSWER_LENGTH } from "../rewards/verifiers/marked.js";
import { hasProse } from "../rewards/verifiers/math.js";
import { ANSWER_COLUMNS, type Cells, type ColumnOptions, isBlank } from "./columns.js";

/** Matches the last line of a GSM8K solution, in both published formats. */
export const FINAL_LINE = /(?:####|\nA:) *([^\n#]+)$/;
const NUMBER_WITH_UNIT = /^[-+$€£]*\d[\d.,/]* ?(?:[a-zA-Z/]+\.?)?$/;
/** The placeholder in every cell of the public ZebraLogic dataset. */
const CELL_PLACEHOLDER = "___";

export const INSTRUCTIONS: Readonly<Record<VerifierName, string>> = {
  math: "Put your final answer in \\boxed{}.",
  choice: 'End with "Answer: " and the letter of your choice.',
  exact: 'End with "Answer: " and your answer.',
  grid: "End with the solution as JSON, in this form:",
};

export function formatInstruction(verifier: VerifierName, answer: string): string {
  const grid = verifier === "grid" ? parseGrid(answer) : undefined;
  if (!grid) return INSTRUCTIONS[verifier];
  const rows = grid.rows.map((row) =>
    row.map((cell, column) => (column ? CELL_PLACEHOLDER : cell)),
  );
  return `${INSTRUCTIONS.grid}\n${formatGrid({ header: grid.header, rows })}`;
}

/** Formats `answer` as a last state that follows the instruction of `verifier`. */
export function formatFinalState(verifier: VerifierName, answer: string): string {
  if (verifier === "math") return `The answer is \\boxed{${answer}}.`;
  const grid = verifier === "grid" ? parseGrid(answer) : undefined;
  return grid ? formatGrid(grid) : `Answer: ${answer}`;
}

/** Returns the marked final answer of `solution`, if any. */
export function extractFinalAnswer(solution: string): string | undefined {
  const lastState = extractLastState(solution).trim();
  return (
    FINAL_LINE.exec(lastState.slice(-MAX_ANSWER_LENGTH))?.[1].trim() ?? findBoxedAnswer(lastState)
  );
}

/** verl stores the answer in `reward_model.ground_truth`. */
export function getAnswerCell(cells: Cells, options: ColumnOptions): unknown {
  if (options.answer_column !== undefined) return cells.getByPath(options.answer_column);
  const column = ANSWER_COLUMNS.find((name) => cells.has(name) && cells.get(name) !== undefined);
  // A blank answer must not fall back to `label`, which may have another meaning.
  if (column === "label" && ANSWER_COLUMNS.some((name) => name !== column && cells.has(name))) {
    return undefined;
  }
  return cells.getByPath("reward_model.ground_truth") ?? (column && cells.get(column));
}

export function parseAnswer(value: unknown): string | undefined {
  if (isBlank(value) || Number.isNaN(value)) return undefined;
  if (Array.isArray(value) && value.length <= 1) return parseAnswer(value[0]);
  const grid = parseGrid(value);
  if (grid) return grid.rows.flat().includes(CELL_PLACEHOLDER) ? undefined : JSON.stringify(grid);
  if (typeof value === "object") return JSON.stringify(value);
  const text = String(value).trim();
  return (extractFinalAnswer(text) ?? text) || undefined;
}

export function isMathAnswer(answer: string): boolean {
  if (answer.length > MAX_ANSWER_LENGTH) return false;
  if (/\\[a-zA-Z]|\^/.test(answer) || NUMBER_WITH_UNIT.test(answer.normalize("NFKC"))) return true;
  return !hasProse(answer) && /[\d+\-/=π∞]|^[a-z]$/.test(answer);
}

/** Returns the value of the row's `verifier` column, if any. */
export function readVerifier(cells: Cells): VerifierName | undefined {
  const value = cells.get("verifier");
  if (value === undefined) return undefined;
  const name = VERIFIER_NAMES.find((candidate) => candidate === String(value).trim().toLowerCase());
  if (name) return name;
  throw cells.createError(`verifier must be one of ${VERIFIER_NAMES.join(", ")}, got "${value}"`);
}

/** Converts `answer` to the format of `verifier`. Throws if no completion could match it. */
export function normalizeAnswer(verifier: VerifierName, answer: string, cells: Cells): string {
  const preview = JSON.stringify(answer.slice(0, 40));
  if (verifier === "grid" && !parseGrid(answer)) {
    throw cells.createError(`the grid verifier requires an answer {header, rows}, got ${preview}`);
  }
  const normalizedAnswer = verifier === "choice" ? parseLabel(answer) : answer;
  if (normalizedAnswer !== undefined) return normalizedAnswer;
  throw cells.createError(`the choice verifier requires a letter as the answer, got ${preview}`);
}

export function isChoiceAnswer(answer: string): boolean {
  return /^\(?[A-Z]\)?$/.test(answer);
}
