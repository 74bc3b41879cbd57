import type { VerificationResult } from "../types.js";
import { FUNCTION_NAMES, normalizeLatex } from "./latex.js";
import { findBoxedAnswer, findMarkedAnswer, MAX_ANSWER_LENGTH, NO_ANSWER } from "./marked.js";
import { type LazyAlgebra, MathComparator } from "./math-equality.js";
import { hasUnitMismatch } from "./units.js";

const NON_PROSE_PATTERN = new RegExp(
  String.raw`\\(?:text\w*|mbox|mathrm|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+|(?<![a-z])(?:${FUNCTION_NAMES})(?![a-z])|(?<=\S )(?:and|or)(?= \S)`,
  "g",
);
const CLAUSE_BREAK = / \((?![-\d]+,)|,? (?:because|since|which|as)\b|, (?:that|when|and) /;
const PROSE = /[a-z]{3}|\b(?:is|so|we|it|be|of|to|in|at|he|no)\b|\b[AI] [a-z]|[^\s\d]:|[.?!] \S/i;

/** A `$` before a digit is a currency sign, unless the text up to the next `$` has no words. */
const FORMULA = String.raw`\$\$[^$]+\$\$|\\\[.+?\\\]|\\\(.+?\\\)|(?<!\\)\$(?![^$]*(?<![\\a-z{])[a-z]{2,} )[^$\n]*[^$\s\\]\$(?!\d)`;
const DIGITS = String.raw`(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+`;
const NUMBER = String.raw`(?:(?<![\w)])[-−]|± ?|\\pm ?)?\$?(?:\d*\\[dt]?frac\{\d+\}\{\d+\}|(?:\d+ )?\d+/\d+|(?<![\^\d])(?:${DIGITS})(?:e[-+]?\d+|\^\{?-?\d+\}?|:\d\d)?)(?: ?%| (?:thousand|[mb]illion))?`;
const TUPLE_ITEM = String.raw`-?[\d.\\][^\s,()[\]]*`;
const TUPLE = String.raw`[([]${TUPLE_ITEM}(?:, ?${TUPLE_ITEM})+[)\]]`;
const UNDELIMITED_FORMULA = String.raw`-?\d*(?:\\(?:[dt]?frac|sqrt|pi)|sqrt\(|[√π])[^\s$,]*`;
const VALUE = `(?:${FORMULA}|${TUPLE}|${UNDELIMITED_FORMULA}|${NUMBER})`;
/** Matches "5 or 6" as one answer with two values, so multiple answers score 0. */
const VALUE_ALTERNATIVES = new RegExp(`${VALUE}(?:,? or (?:maybe )?${VALUE})*`, "gs");

export function hasProse(text: string): boolean {
  return PROSE.test(text.replace(NON_PROSE_PATTERN, "#"));
}

function isSingleFormula(text: string): boolean {
  return !hasProse(text) && !/\n/.test(text.replace(/^(?:\\\[|\$\$)[^$]*(?:\\\]|\$\$)$/, ""));
}

function findValues(text: string): string[] {
  return text.match(VALUE_ALTERNATIVES) ?? [];
}

function extractMarkedValue(answerText: string): string {
  const sentence = answerText.split(/(?<=[^.])\. /, 1)[0];
  if (isSingleFormula(sentence) || /^not\b/i.test(sentence)) return sentence;
  const [clause] = sentence.split(CLAUSE_BREAK, 1);
  const result =
    clause.split(/ is (?!not)|=(?=[^$]*$)/).findLast((part) => /\d/.test(part)) ?? clause;
  return findValues(result)[0] ?? sentence;
}

/** In priority order: the last box, a marked answer, the entire formula, the last value. */
function extractMath(completion: string): string | undefined {
  const boxedAnswer = findBoxedAnswer(completion);
  if (boxedAnswer !== undefined) return boxedAnswer;
  const markedAnswer = findMarkedAnswer(completion);
  const tail = completion.trim().slice(-MAX_ANSWER_LENGTH);
  const findUnmarkedAnswer = () => (isSingleFormula(tail) ? tail : findValues(tail).at(-1));
  const candidate = markedAnswer ? extractMarkedValue(markedAnswer) : findUnmarkedAnswer();
  const value = candidate?.replace(/\.$|\\boxed\{\s*\}/g, "");
  return value && /[\p{L}\p{N}∞]/u.test(value) ? value : undefined;
}

export function verifyMath(
  completion: string,
  answer: string,
  loadAlgebra: LazyAlgebra,
): VerificationResult {
  const trimmedText = completion.trim();
  if (trimmedText === "") return NO_ANSWER;
  if (trimmedText === answer) return { correct: true, extracted: trimmedText };
  const expected = normalizeLatex(answer.slice(0, MAX_ANSWER_LENGTH));
  const isShort = trimmedText.length <= MAX_ANSWER_LENGTH && !trimmedText.includes("\n");
  const candidate = extractMath(trimmedText);
  if (isShort && hasProse(trimmedText)) {
    const isMatch = normalizeLatex(trimmedText).toLowerCase() === expected.toLowerCase();
    if (isMatch) return { correct: true, extracted: candidate ?? trimmedText };
  }
  if (!candidate) return NO_ANSWER;
  if (Math.max(candidate.length, answer.length) >= MAX_ANSWER_LENGTH) {
    return { correct: candidate === answer, extracted: candidate.slice(0, MAX_ANSWER_LENGTH) };
  }
  if (hasUnitMismatch(candidate, answer)) return { correct: false, extracted: candidate };
  const correct = new MathComparator(loadAlgebra).areEqual(normalizeLatex(candidate), expected);
  return { correct, extracted: candidate };
}
