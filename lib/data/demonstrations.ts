/** Splits a solution into rounds: each step becomes a thought, and its result the state. */
import type { DemonstrationRound } from "../rewards/types.js";
import { findBoxes, MAX_ANSWER_LENGTH } from "../rewards/verifiers/marked.js";
import { FINAL_LINE } from "./answers.js";

/** A solution step, with its result if one can be extracted. */
interface Step {
  text: string;
  result: string | undefined;
}

/** Longer solutions are not split, which bounds the patterns' backtracking. */
const MAX_SOLUTION_LENGTH = 20_000;
const MAX_STATE_LENGTH = 160;
/** The leading clauses of a state are removed when it exceeds this many characters. */
const TRIM_LENGTH = 90;
const MIN_PROSE_STEP_LENGTH = 120;
const MAX_PROSE_ROUNDS = 4;

const ANNOTATION = /<<[^<>]*>>/g;
const NUMBER_PATTERN = String.raw`[$€£]?\.?\d[\d,.]*%?`;
const OPERATOR_PATTERN = /[+*×÷]|(?<=[\d\s)])[/x–−-](?=[\s\d$(.])/;
const CALCULATION = new RegExp(
  String.raw`[\d%)] ?(?:${OPERATOR_PATTERN.source}) ?\(?${NUMBER_PATTERN}\)? ?= ?(?=${NUMBER_PATTERN}(?![\w/]))`,
  "g",
);
const CLAUSE_DELIMITER_PATTERN = /[,:;.] (?:so |and |then |which )?| (?:so|because|since|then) /gi;
const CONNECTIVE_PATTERN =
  /^(?:so|thus|then|therefore|hence|and|next|first|finally|now|(?:that |this )?means|meaning)\b(?: that)?,? /i;

function formatSentence(text: string): string {
  const strippedText = text
    .replace(/\s+/g, " ")
    .trim()
    .replace(CONNECTIVE_PATTERN, "")
    .replace(/[.,;: ]+$/, "");
  return `${strippedText.charAt(0).toUpperCase()}${strippedText.slice(1)}.`;
}

/** Rewrites "He buys 3 * 4 = 12 eggs" as "He buys 12 eggs". */
function stripCalculation(textBeforeResult: string, textFromResult: string): string {
  const clauseStart = [...textBeforeResult.matchAll(CLAUSE_DELIMITER_PATTERN)]
    .map((match) => match.index + match[0].length)
    .findLast((startOffset) => OPERATOR_PATTERN.test(textBeforeResult.slice(startOffset)));
  const clause = textBeforeResult.slice(clauseStart ?? 0);
  const operatorIndex = clause.search(OPERATOR_PATTERN);
  if (operatorIndex < 0) return formatSentence(textBeforeResult + textFromResult);
  const leftText = clause.slice(0, operatorIndex);
  const operand = [...leftText.matchAll(new RegExp(`[([]*${NUMBER_PATTERN}`, "g"))].at(-1);
  const equalsIndex = textBeforeResult.lastIndexOf("=");
  if (!operand || equalsIndex < 0) return formatSentence(textBeforeResult + textFromResult);
  const prefix = textBeforeResult.slice(0, clauseStart ?? 0);
  const subject = leftText.slice(0, operand.index);
  const result = textBeforeResult.slice(equalsIndex + 1).trimStart() + textFromResult;
  const resultNumber = /^[\d,.]*\d/.exec(textFromResult)?.[0];
  const causalMatch = / (?:because|since) $/.exec(prefix);
  if (causalMatch && resultNumber && prefix.includes(resultNumber))
    return formatSentence(prefix.slice(0, causalMatch.index));
  const fullText = prefix + subject + result;
  const hasSubject = subject.trim().includes(" ");
  return formatSentence(fullText.length > TRIM_LENGTH && hasSubject ? subject + result : fullText);
}

function parseArithmeticStep(line: string): Step {
  const text = line.replace(ANNOTATION, "").trim();
  if (line.length > MAX_ANSWER_LENGTH) return { text, result: undefined };
  const lastMatch = [...line.matchAll(ANNOTATION)].at(-1) ?? [...line.matchAll(CALCULATION)].at(-1);
  if (!lastMatch) return { text, result: undefined };
  const end = lastMatch.index + lastMatch[0].length;
  const result = stripCalculation(line.slice(0, end).replace(ANNOTATION, ""), line.slice(end));
  return { text, result };
}

const FORMULA_PATTERN =
  /\\begin\{(align|eqnarray|equation|gather)\*?\}(.*?)\\end\{\1\*?\}|\$\$(.*?)\$\$|\\\[(.*?)\\\]|\\\((.*?)\\\)|(?<!\\)\$((?:\\.|[^$\\])+)\$/gs;

/** Rewrites "a = b = c" as "a = c". */
function extractConclusion(formula: string): string | undefined {
  const lines = /\\begin/.test(formula) ? [formula] : formula.replaceAll("&", "").split("\\\\");
  const startIndex = lines.findLastIndex((line) => /^\s*[^\s=][^=]*=/.test(line));
  if (startIndex < 0) return undefined;
  const equationChain = lines.slice(startIndex).join(" ");
  const sides = equationChain.split(/=(?![^{]*\})/);
  if (sides.length < 2) return undefined;
  const equation = `${sides[0].trim()} = ${sides[sides.length - 1].trim()}`;
  const strippedText = equation.replace(/\s+/g, " ").replace(/[.,; ]+$/, "");
  const isBalanced = strippedText.split("{").length === strippedText.split("}").length;
  return isBalanced && strippedText.length <= MAX_STATE_LENGTH
    ? `So far: $${strippedText}$.`
    : undefined;
}

/** Splits at sentence ends outside formulas. Each step but the last ends with an equation. */
function splitProseSteps(solution: string): Step[] {
  const formulas = [...solution.matchAll(FORMULA_PATTERN)];
  const minLength = Math.max(MIN_PROSE_STEP_LENGTH, solution.length / MAX_PROSE_ROUNDS);
  const steps: Step[] = [];
  let start = 0;
  formulas.forEach((formula, index) => {
    const formulaEnd = formula.index + formula[0].length;
    const body = formula.slice(2).find((group) => group !== undefined) ?? "";
    const prose = solution.slice(formulaEnd, formulas[index + 1]?.index);
    const sentenceEndOffset = /\.\s*$/.test(body) ? 0 : prose.search(/(?<=\.)\s|\n/);
    const result = extractConclusion(body);
    if (sentenceEndOffset < 0 || result === undefined || formulaEnd - start < minLength) return;
    if (body.includes("\\boxed")) return;
    steps.push({ text: solution.slice(start, formulaEnd + sentenceEndOffset).trim(), result });
    start = formulaEnd + sentenceEndOffset;
  });
  return [...steps, { text: solution.slice(start).trim(), result: undefined }];
}

/** Some datasets concatenate several solutions. Returns the first one that boxes `answer`. */
function extractFirstSolution(solution: string, answer: string): string {
  const stripTex = (text: string) => text.replace(/\\[a-z]+|[\s{}()]/g, "").replace(/^0+/, "");
  const box = findBoxes(solution).find(({ content }) => stripTex(content) === stripTex(answer));
  if (!box) return solution;
  const lineEnd = solution.slice(box.end).search(/\n(?!\s{0,8}(?:\\end|\\\]|\$\$))/);
  return lineEnd < 0 ? solution : solution.slice(0, box.end + lineEnd);
}

/** A step without a result is merged into the next. The last state is `finalState`. */
export function splitSolution(
  solution: string,
  answer: string,
  finalState: string,
): DemonstrationRound[] | undefined {
  const text = extractFirstSolution(solution.trim().slice(0, 2 * MAX_SOLUTION_LENGTH), answer);
  if (text.length > MAX_SOLUTION_LENGTH) return undefined;
  const isArithmetic = FINAL_LINE.test(text) || !/\\[a-z[(]|\$[^\d\s]/.test(text);
  const steps = isArithmetic
    ? text.replace(FINAL_LINE, "").split("\n").map(parseArithmeticStep)
    : splitProseSteps(text.replace(/\[asy\].*?\[\/asy\]/gs, ""));
  const nonEmptySteps = steps.filter((step) => step.text !== "");
  const rounds: DemonstrationRound[] = [];
  let thoughtLines: string[] = [];
  nonEmptySteps.forEach((step, index) => {
    thoughtLines.push(step.text);
    const state = index === nonEmptySteps.length - 1 ? finalState : step.result;
    if (state === undefined) return;
    rounds.push({ thought: thoughtLines.join("\n"), state });
    thoughtLines = [];
  });
  return rounds.length > 0 ? rounds : undefined;
}
