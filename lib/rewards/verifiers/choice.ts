import type { VerificationResult } from "../types.js";
import { findAnswer, MAX_ANSWER_LENGTH, NO_ANSWER, stripFonts } from "./marked.js";

/** Matches a capital used as a label, not the article in "A bird" or the pronoun in "I think". */
const LEADING_LABEL =
  /^(?:option |choice )?(?:\(([A-Za-z])\)|([A-Z])(?=$|[).:,;/\]]| [-–(&]| (?:or|and|is|because|since|as)\b))/;
const NEXT_LABEL = /^[).\]]? ?(?:[,/&;] ?|(?:or|and|maybe) )+\(?([A-Z])(?=$|[).:,;/\]]| or | and )/;
const ALTERNATIVE_LABEL = /\b(?:or|and) \(([A-Z])\)/g;
const BRACKETED_LABEL = /(?<!\w)\(([A-Z])\)|\b(?:[Oo]ption|[Cc]hoice) ([A-Z])\b/g;

/** Returns the uppercase letter if `text` is only a label: `B`, `(B)`, `b.` */
export function parseLabel(text: string): string | undefined {
  return /^[([]?([A-Za-z])[)\]]?\.?$/.exec(text.trim())?.[1].toUpperCase();
}

function findLabels(answerText: string): string[] {
  const text = stripFonts(answerText.slice(-MAX_ANSWER_LENGTH))
    .replace(/\\[()[\] ]|[*$]/g, "")
    .trim();
  const label = parseLabel(text);
  if (label) return [label];
  const bracketedLabels = [...text.matchAll(BRACKETED_LABEL)].map((match) => match[1] ?? match[2]);
  const leadingMatch = LEADING_LABEL.exec(text);
  if (!leadingMatch) return bracketedLabels;
  const labels = [(leadingMatch[1] ?? leadingMatch[2]).toUpperCase()];
  const nextMatch = NEXT_LABEL.exec(text.slice(leadingMatch[0].length));
  if (nextMatch) labels.push(nextMatch[1]);
  for (const match of text.matchAll(ALTERNATIVE_LABEL)) labels.push(match[1]);
  for (const match of text.matchAll(/\n\(?([A-Z])(?:[).]|$)/gm)) labels.push(match[1]);
  return labels;
}

/** Compares choice labels. A `completion` with several labels is incorrect. */
export function verifyChoice(completion: string, answer: string): VerificationResult {
  const answerText = findAnswer(completion);
  const trailingLabel = parseLabel(completion.trimEnd().split("\n\n").at(-1) ?? "");
  const labels = new Set(findLabels(answerText ?? trailingLabel ?? completion));
  if (labels.size === 0) return NO_ANSWER;
  const extracted = [...labels].join(", ");
  return { correct: extracted === parseLabel(answer), extracted };
}
