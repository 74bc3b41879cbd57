import { CerlError } from "../common/errors.js";
import type { ExecutionContext } from "../common/progress.js";
import {
  getAnswerCell,
  isChoiceAnswer,
  isMathAnswer,
  normalizeAnswer,
  parseAnswer,
  readVerifier,
} from "../data/answers.js";
import { Cells, COMPLETION_COLUMNS, createReadHints } from "../data/columns.js";
import { findFiles, formatList } from "../data/files/find.js";
import { readRows } from "../data/files/read.js";
import { readMessages, readPrompt } from "../data/prompts.js";
import type { SourceRow } from "../data/types.js";
import type { DataOptions, GradeOptions } from "../options/data.js";
import { type GraderOptions, hasCustomReward, openGrader } from "../rewards/grader.js";
import type { Grade, Problem, VerifierName } from "../rewards/types.js";
import { parseGrid } from "../rewards/verifiers/grid.js";

export type GradeFileOptions = Pick<DataOptions, "data"> &
  Partial<DataOptions> &
  GradeOptions &
  GraderOptions;

export interface GradedRow {
  /** Whether the score is 1; null when there is no score. */
  correct: boolean | null;
  extracted: string | null;
  score: number | null;
  timed_out: boolean;
  origin: string;
}

interface Sample {
  problem: Problem;
  completion: string;
}

const UNSCORED_GRADE: Grade = { score: null, extracted: null, timedOut: false };

/** No prompt is generated here, so the verifier can be inferred per row from `answer`. */
function inferVerifier(answer: string): VerifierName {
  if (parseGrid(answer)) return "grid";
  if (isChoiceAnswer(answer)) return "choice";
  return isMathAnswer(answer) ? "math" : "exact";
}

function readCompletion(cells: Cells, columnName: string | undefined): string {
  const name = columnName ?? COMPLETION_COLUMNS.find((candidate) => cells.has(candidate));
  const value = name === undefined ? undefined : cells.getByPath(name);
  if (value === undefined && !(name && cells.has(name.split(".")[0]))) {
    const columnList = formatList(cells.names);
    throw cells.createError(`no completion column among ${columnList}. Set --completion-column`);
  }
  return readMessages(value, cells)?.at(-1)?.content ?? String(value ?? "");
}

function readSample(sourceRow: SourceRow, options: GradeFileOptions): Sample {
  const cells = new Cells(sourceRow);
  const completion = readCompletion(cells, options.completion_column);
  const fallbackAnswer = options.answer_column ? undefined : cells.get("solution");
  const answer = parseAnswer(getAnswerCell(cells, options) ?? fallbackAnswer);
  const requestedVerifier = options.verifier === "auto" ? undefined : options.verifier;
  const verifier = requestedVerifier ?? readVerifier(cells) ?? inferVerifier(answer ?? "");
  const problem: Problem = {
    ...sourceRow,
    messages: hasCustomReward(options) ? readPrompt(cells, options.prompt_column).messages : [],
    verifier,
    answer: answer && normalizeAnswer(verifier, answer, cells),
  };
  return { problem, completion };
}

async function readSamples(
  options: GradeFileOptions,
  executionContext: ExecutionContext,
): Promise<Sample[]> {
  const { data, subset, completion_column: columnName } = options;
  const hints = createReadHints(options, "answer", columnName ? [columnName] : COMPLETION_COLUMNS);
  const samples: Sample[] = [];
  for (const file of await findFiles({ data, subset, split: hints.split }, executionContext)) {
    for await (const sourceRow of readRows(file, hints, executionContext.signal)) {
      if (samples.push(readSample(sourceRow, options)) === options.limit) return samples;
    }
  }
  if (samples.length === 0) throw new CerlError(`${data} has no rows.`);
  return samples;
}

/** Returns one result per row, in order. Rows without an answer are unscored, with a warning. */
export async function gradeFile(
  options: GradeFileOptions,
  executionContext: ExecutionContext = {},
): Promise<GradedRow[]> {
  const samples = await readSamples(options, executionContext);
  const isGradable = (problem: Problem): boolean => hasCustomReward(options) || !!problem.answer;
  const unansweredSamples = samples.filter(({ problem }) => !isGradable(problem));
  if (unansweredSamples.length === samples.length) {
    const { sourceLocation, row } = samples[0].problem;
    throw new CerlError(
      `Cannot grade ${sourceLocation}: no row has an answer in columns ${formatList(Object.keys(row))}. ` +
        "Set --answer-column or --reward.",
    );
  }
  const warnRows = (issue: string, affected: readonly Sample[]): void => {
    if (affected.length === 0) return;
    const list = formatList(affected.map(({ problem }) => problem.sourceLocation));
    executionContext.onNotice?.(`${affected.length} of ${samples.length} rows ${issue}: ${list}.`);
  };
  warnRows("have no answer", unansweredSamples);

  await using grader = await openGrader(options, executionContext.signal);
  let doneCount = 0;
  const gradeSample = async ({ problem, completion }: Sample): Promise<GradedRow> => {
    const grade = isGradable(problem) ? await grader.grade(problem, completion) : UNSCORED_GRADE;
    executionContext.onProgress?.({ stage: "grade", done: ++doneCount, total: samples.length });
    const { score, extracted, timedOut } = grade;
    const correct = score === null ? null : score === 1;
    return { correct, extracted, score, timed_out: timedOut, origin: problem.sourceLocation };
  };
  const rows = await Promise.all(samples.map(gradeSample));
  const timedOutSamples = samples.filter((_, index) => rows[index].timed_out);
  warnRows("timed out", timedOutSamples);
  return rows;
}
