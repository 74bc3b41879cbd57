/** Conversion between rows and problems. */
import { z } from "zod";
import type { DataOptions } from "../options/data.js";
import { toolsSchema } from "../options/library.js";
import { parseTaggedRounds } from "../rewards/thoughts.js";
import type { DemonstrationRound, Problem, VerifierName } from "../rewards/types.js";
import { parseGrid } from "../rewards/verifiers/grid.js";
import { END_THINK, THINK } from "../rollout/tags.js";
import { messagesSchema, toolCallsSchema } from "../tokenizer/messages.js";
import {
  extractFinalAnswer,
  formatFinalState,
  formatInstruction,
  getAnswerCell,
  normalizeAnswer,
  parseAnswer,
  readVerifier,
} from "./answers.js";
import { isInlineChoice, readChoices } from "./choices.js";
import { ANSWER_COLUMNS, Cells, COMPLETION_COLUMNS, SOLUTION_COLUMNS } from "./columns.js";
import { splitSolution } from "./demonstrations.js";
import {
  addInstructions,
  appendToQuestion,
  type Prompt,
  readMessages,
  readPrompt,
} from "./prompts.js";
import type { Row, SourceRow } from "./types.js";

export type LoadOptions = DataOptions & { seed: number };

/** The fields of a row that can be parsed before its file's verifier is inferred. */
export interface ParsedRow {
  cells: Cells;
  row: Row;
  prompt: Prompt;
  answer: string | undefined;
  /** Defined if `options.verifier` or the row determines the verifier. */
  verifier: VerifierName | undefined;
  solution: string | undefined;
  /** The complete assistant reply, in fine-tuning datasets. */
  reply: string | undefined;
}

/** TRL's math datasets store the bare answer in `solution`: one line of at most this length. */
const MAX_BARE_LENGTH = 80;

const textSchema = z.union([z.string(), z.number().transform(String)]);
export const roundsSchema = z.array(
  z.object({
    thought: textSchema,
    state: textSchema,
    tool_calls: toolCallsSchema.optional(),
    response: messagesSchema.optional(),
  }),
);

function getString(value: unknown): string | undefined {
  return typeof value === "string" ? value : undefined;
}

function isBareAnswer(value: unknown): boolean {
  if (typeof value !== "string") return true;
  const isShort = value.length <= MAX_BARE_LENGTH && !/\n|[a-z]{2} [a-z]+ /.test(value.trim());
  return isShort || parseGrid(value) !== undefined;
}

export function parseRow(source: SourceRow, options: LoadOptions): ParsedRow {
  const cells = new Cells(source);
  const prompt = readPrompt(cells, options.prompt_column);
  const completion = cells.get(...COMPLETION_COLUMNS);
  const replies = Array.isArray(completion) ? readMessages(completion, cells) : undefined;
  const reply = prompt.reply ?? replies?.at(-1)?.content ?? getString(completion);

  const cellValue = getAnswerCell(cells, options);
  const solutionCell = options.solution_column
    ? cells.getByPath(options.solution_column)
    : (cells.get(...SOLUTION_COLUMNS) ?? getString(cells.getByPath("extra_info.answer")));
  const hasAnswerColumn = options.answer_column ?? ANSWER_COLUMNS.some((name) => cells.has(name));
  const isSolutionAnswer =
    cellValue === undefined && !hasAnswerColumn && isBareAnswer(solutionCell);
  const solutionText = isSolutionAnswer ? undefined : getString(solutionCell);
  const cellText = getString(cellValue) ?? "";
  const hasAnswerMarker = !/^\W*boxed/.test(cellText) && extractFinalAnswer(cellText) !== undefined;
  const solution = solutionText ?? (hasAnswerMarker ? cellText : undefined);
  const rawAnswer = isSolutionAnswer ? solutionCell : cellValue;
  const fallbackText = options.answer_column ? undefined : (solution ?? reply);
  let answer =
    parseAnswer(rawAnswer) ?? ((fallbackText && extractFinalAnswer(fallbackText)) || undefined);

  let verifier = options.verifier === "auto" ? readVerifier(cells) : options.verifier;
  const question = prompt.messages.findLast(({ role }) => role === "user")?.content ?? "";
  const isInline = answer !== undefined && isInlineChoice(question, answer);
  const choices = isInline ? undefined : readChoices(cells, question, rawAnswer, options.seed);
  if (choices) {
    prompt.messages = appendToQuestion(prompt.messages, choices.text);
    prompt.isQuestion = true;
    answer = choices.answer;
  }
  if (choices || isInline) verifier ??= "choice";
  if (parseGrid(answer)) verifier ??= "grid";
  return { cells, row: source.row, prompt, answer, verifier, solution, reply };
}

function readTrace(parsedRow: ParsedRow, column: string | undefined): Problem["trace"] {
  const cells = column ? [parsedRow.solution] : [parsedRow.reply, ...Object.values(parsedRow.row)];
  for (const cell of cells) {
    const firstValue: unknown = Array.isArray(cell) ? cell[0] : cell;
    const isTagged = typeof firstValue === "string" && firstValue.includes(END_THINK);
    const isPrompt = parsedRow.prompt.messages.some(({ content }) => content === firstValue);
    const rounds = isTagged && !isPrompt ? parseTaggedRounds(firstValue) : undefined;
    if (rounds?.length === 1) return { thought: rounds[0].thought, reply: rounds[0].state };
  }
  const thought = getString(parsedRow.cells.get("reasoning_content", "reasoning", "thinking"));
  const reply = parsedRow.reply ?? parsedRow.solution;
  return thought && reply ? { thought: thought.trim(), reply: reply.trim() } : undefined;
}

function readRounds(parsedRow: ParsedRow, problem: Problem): DemonstrationRound[] | undefined {
  const { cells, solution, reply } = parsedRow;
  const value = cells.getParsed("rounds");
  if (value !== undefined) {
    const rounds = cells.parse(roundsSchema, value, "rounds must be a list of {thought, state}");
    return rounds.length > 0 ? rounds : undefined;
  }
  const content = solution ?? reply;
  if (content === undefined) return undefined;
  if (content.includes(END_THINK) || content.includes(THINK)) return parseTaggedRounds(content);
  const { answer, verifier } = problem;
  const isSolution = solution !== undefined || extractFinalAnswer(content) !== undefined;
  if (!isSolution) return [{ thought: "", state: content.trim() }];
  if (answer === undefined) return undefined;
  return splitSolution(content, answer, formatFinalState(verifier, answer));
}

function readErasedRoundCount(cells: Cells, rounds: number): number | undefined {
  const value = cells.get("erased_rounds");
  if (value === undefined) return undefined;
  const countSchema = z.coerce.number().int().min(0).lt(rounds);
  return cells.parse(countSchema, value, `erased_rounds must be an integer in [0, ${rounds - 1}]`);
}

/** `defaultVerifier` applies if `parsed.verifier` is undefined. */
export function createProblem(
  parsedRow: ParsedRow,
  defaultVerifier: VerifierName,
  options: LoadOptions,
): Problem {
  const { cells, prompt, row } = parsedRow;
  const verifier = parsedRow.verifier ?? defaultVerifier;
  const answer =
    parsedRow.answer === undefined ? undefined : normalizeAnswer(verifier, parsedRow.answer, cells);
  const instruction = prompt.isQuestion && answer ? formatInstruction(verifier, answer) : "";
  const messages = addInstructions(prompt.messages, instruction, options);
  const problem: Problem = { sourceLocation: cells.sourceLocation, messages, verifier, row };
  if (prompt.ids) problem.promptIds = prompt.ids;
  if (answer !== undefined) problem.answer = answer;
  const rounds = readRounds(parsedRow, problem);
  if (rounds) problem.rounds = rounds;
  const tools = rounds?.some((round) => round.tool_calls) ? cells.getParsed("tools") : undefined;
  if (tools) problem.tools = cells.parse(toolsSchema, tools, "tools must be [{name, ...}]");
  const erasedRoundCount = rounds && readErasedRoundCount(cells, rounds.length);
  if (erasedRoundCount !== undefined) problem.erasedRounds = erasedRoundCount;
  const trace = readTrace(parsedRow, options.solution_column);
  if (trace) problem.trace = trace;
  return problem;
}

/** Returns a JSON row that deserializes to `problem`, without duplicating the instruction. */
export function serializeProblem(problem: Problem): Record<string, unknown> {
  const { messages, promptIds, answer, verifier, rounds, erasedRounds, trace } = problem;
  const row = {
    ...(promptIds ? { prompt_ids: promptIds } : { messages }),
    answer,
    verifier,
    tools: problem.tools ?? problem.environment?.tools,
    rounds,
    erased_rounds: erasedRounds,
    trace: trace && THINK + trace.thought + END_THINK + trace.reply,
  };
  return Object.fromEntries(Object.entries(row).filter(([, value]) => value !== undefined));
}
