import { CerlError } from "../common/errors.js";
import { type ExecutionContext, emitWarning, suppressWarnings } from "../common/progress.js";
import { Random } from "../common/random.js";
import type { Problem, RewardFunction, VerifierName } from "../rewards/types.js";
import { isChoiceAnswer, isMathAnswer } from "./answers.js";
import { type Cells, type ColumnOptions, createReadHints, HEADER_COLUMNS } from "./columns.js";
import { findFiles, formatList } from "./files/find.js";
import { readRows } from "./files/read.js";
import { generateProblems, TASK_PREFIX } from "./generated.js";
import { createProblem, type LoadOptions, type ParsedRow, parseRow } from "./problem.js";
import { readPrompt } from "./prompts.js";
import type { EnvironmentFactory, RequiredField, SourceRow } from "./types.js";

export { type LoadOptions, serializeProblem } from "./problem.js";

interface LoadContext extends ExecutionContext {
  /** Creates one episode per row. If the environment has `score`, rows require no answer. */
  environment?: EnvironmentFactory;
}

export interface TaskContext extends LoadContext {
  /** Replaces the built-in verifiers. */
  rewardFunction?: RewardFunction;
}

/** Number of leading rows from which a file's verifier is inferred, regardless of `limit`. */
const INFERENCE_ROW_COUNT = 200;

const FIELD_MESSAGES: Readonly<Record<RequiredField, { label: string; hint: string }>> = {
  prompt: { label: "prompt", hint: "Specify --prompt-column" },
  answer: { label: "answer", hint: "Specify --answer-column or --reward" },
  rounds: { label: "rounds or solution", hint: "Specify --solution-column, or run `cerl prepare`" },
  trace: { label: "reasoning trace (text with </think>)", hint: "Specify --solution-column" },
};

/** Infers one verifier per file, so that a prompt's instruction does not leak its answer type. */
function inferVerifier(rows: readonly ParsedRow[]): VerifierName {
  const answers = rows.flatMap(({ answer, verifier }) => (verifier || !answer ? [] : [answer]));
  if (answers.length > 0 && answers.every(isChoiceAnswer)) return "choice";
  return answers.filter(isMathAnswer).length * 2 >= answers.length ? "math" : "exact";
}

function checkNamedColumns(rows: readonly ParsedRow[], options: LoadOptions): void {
  for (const name of [options.prompt_column, options.answer_column, options.solution_column]) {
    if (name === undefined || rows.length === 0) continue;
    if (rows.some(({ cells }) => cells.has(name) || cells.getByPath(name) !== undefined)) continue;
    const [{ cells }] = rows;
    throw cells.createError(`no column "${name}". Available columns: ${formatList(cells.names)}`);
  }
}

async function* readProblems(
  rows: AsyncIterable<SourceRow>,
  options: LoadOptions,
): AsyncGenerator<{ problem: Problem; cells: Cells }> {
  const buffer: ParsedRow[] = [];
  let verifier: VerifierName | undefined;
  function* flushBuffer(): Generator<{ problem: Problem; cells: Cells }> {
    if (verifier === undefined) checkNamedColumns(buffer, options);
    verifier ??= inferVerifier(buffer);
    for (const parsedRow of buffer.splice(0)) {
      yield { problem: createProblem(parsedRow, verifier, options), cells: parsedRow.cells };
    }
  }
  for await (const row of rows) {
    buffer.push(parseRow(row, options));
    if (verifier || buffer.length === INFERENCE_ROW_COUNT) yield* flushBuffer();
  }
  yield* flushBuffer();
}

/** Hashes only the prompt, so the split is independent of the options and duplicates share it. */
function isHeldOut(cells: Cells, column: string | undefined, fraction: number): boolean {
  const { messages, ids } = readPrompt(cells, column);
  return new Random(0, "holdout", JSON.stringify(ids ?? messages)).nextFloat() < fraction;
}

function findMissingField(problem: Problem, field: RequiredField): RequiredField | undefined {
  if (problem.messages.length === 0 && !problem.promptIds) return "prompt";
  return field === "prompt" || problem[field] !== undefined ? undefined : field;
}

function createMissingError(cells: Cells, field: RequiredField, suffix: string): CerlError {
  const { label, hint } = FIELD_MESSAGES[field];
  const columnsText = `Available columns: ${formatList(cells.names)}`;
  return cells.createError(`no ${label}${suffix}. ${columnsText}. ${hint}`);
}

/**
 * Yields the problems of `options.data` in order. Throws on a malformed row. Skips a row without
 * `field` with a warning, but throws if `field` is "prompt", where outputs map 1:1 to rows.
 */
export async function* streamProblems(
  options: LoadOptions & ColumnOptions,
  field: RequiredField,
  executionContext: ExecutionContext,
): AsyncGenerator<Problem> {
  const { data, subset, limit, holdout, split = "train" } = options;
  if (data.startsWith(TASK_PREFIX)) return yield* generateProblems(options, split, field);
  if (holdout && split !== "train" && split !== "test") {
    throw new CerlError(
      `holdout partitions the train split of ${data}, so split cannot be "${split}". ` +
        "Omit split, or replace holdout with --eval-data.",
    );
  }
  const fileSplit = holdout ? "train" : split;
  const hints = createReadHints({ ...options, split: fileSplit }, field, HEADER_COLUMNS);

  let rowCount = 0;
  const skippedRows = new Map<RequiredField, { firstRow: Cells; locations: string[] }>();
  for (const file of await findFiles({ data, subset, split: hints.split }, executionContext)) {
    const rows = readRows(file, hints, executionContext.signal);
    for await (const { problem, cells } of readProblems(rows, options)) {
      const isTest = split === "test";
      if (holdout && isHeldOut(cells, options.prompt_column, holdout) !== isTest) continue;
      const missingField = findMissingField(problem, field);
      if (missingField === undefined) {
        yield problem;
        if (++rowCount === limit) break;
        continue;
      }
      if (field === "prompt") throw createMissingError(cells, missingField, "");
      const { locations } = skippedRows.getOrInsert(missingField, {
        firstRow: cells,
        locations: [],
      });
      locations.push(problem.sourceLocation);
    }
    if (rowCount === limit) break;
  }

  for (const [missingField, { firstRow, locations }] of skippedRows) {
    if (rowCount === 0)
      throw createMissingError(firstRow, missingField, ", and no other row is usable");
    const countText = locations.length === 1 ? "1 row" : `${locations.length} rows`;
    const { label } = FIELD_MESSAGES[missingField];
    emitWarning(
      executionContext,
      `Skipped ${countText} with no ${label}: ${formatList(locations)}.`,
    );
  }
  if (rowCount > 0) return;
  throw new CerlError(`${data} has no rows${holdout ? ` in the holdout's ${split} split` : ""}.`);
}

/** Collects the output of `streamProblems`, and attaches an environment to each problem if set. */
export async function loadProblems(
  options: LoadOptions & ColumnOptions,
  field: RequiredField,
  { environment, ...executionContext }: LoadContext = {},
): Promise<Problem[]> {
  const problems: Problem[] = [];
  const requiredField = environment && field === "answer" ? "prompt" : field;
  for await (const problem of streamProblems(options, requiredField, executionContext)) {
    problems.push(environment ? { ...problem, environment: environment(problem.row) } : problem);
  }
  return problems;
}

/** True if `options.data` has test files that are disjoint from its training files. */
export async function hasTestSplit(
  options: LoadOptions,
  executionContext: ExecutionContext,
): Promise<boolean> {
  const { data, subset, split = "train" } = options;
  if (data.startsWith(TASK_PREFIX)) return true;
  const context = suppressWarnings(executionContext);
  const trainFiles = await findFiles({ data, subset, split }, context);
  const testFiles = await findFiles({ data, subset, split: "test" }, context).catch(
    () => trainFiles,
  );
  return !testFiles.some(({ path }) => trainFiles.some((file) => file.path === path));
}

/** Returns the load options of a run's test set. `subset` and `holdout` apply only to `data`. */
export function getTestSource(
  options: Pick<LoadOptions, "data" | "subset" | "holdout"> & {
    eval_data?: string;
    eval_split?: string;
    eval_limit?: number;
  },
): Pick<LoadOptions, "data" | "subset" | "holdout" | "split" | "limit"> {
  const { data, subset, holdout, eval_data, eval_split = "test", eval_limit } = options;
  const selection = { split: eval_split, limit: eval_limit };
  if (eval_data === undefined) return { data, subset, holdout, ...selection };
  return { data: eval_data, subset: undefined, holdout: undefined, ...selection };
}
