import type { VerificationResult } from "../types.js";
import { findAnswer, MAX_ANSWER_LENGTH, NO_ANSWER, stripFonts } from "./marked.js";

const BOOLEAN_WORD = /^(yes|no|true|false)(?:[,.;:!] |$)/;

function normalizeText(text: string): string {
  const collapsedText = text.normalize("NFC").toLowerCase().replace(/\s+/g, " ").trim();
  if (collapsedText.length > MAX_ANSWER_LENGTH) return collapsedText;
  const strippedText = stripFonts(collapsedText)
    .replace(/(?<=.)\.$/, "")
    .replace(/^(\*\*|["'`$])(.+?)\.?\1$/, "$2");
  return strippedText.trim();
}

/** Compares text, ignoring case, whitespace, quotes and a trailing period. */
export function verifyExact(completion: string, answer: string): VerificationResult {
  const trimmedText = completion.trim();
  if (trimmedText === "") return NO_ANSWER;
  if (trimmedText === answer) return { correct: true, extracted: trimmedText };
  const expected = normalizeText(answer);
  if (normalizeText(trimmedText) === expected) return { correct: true, extracted: trimmedText };
  const extracted = findAnswer(trimmedText) ?? trimmedText;
  const actual = normalizeText(extracted);
  return { correct: actual === expected || BOOLEAN_WORD.exec(actual)?.[1] === expected, extracted };
}
