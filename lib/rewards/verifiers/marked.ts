/** Extracts an explicitly marked answer: in `\boxed{}`, after `####` or after "Answer:". */
import type { VerificationResult } from "../types.js";

export const NO_ANSWER: VerificationResult = { correct: false, extracted: null };

/** Maximum input length of the patterns, in characters, which bounds their backtracking. */
export const MAX_ANSWER_LENGTH = 2000;

interface Box {
  start: number;
  end: number;
  content: string;
}

const BOX_PATTERN = /\\(?:boxed|fbox|framebox)(?:\s*\{| ([^\s${}]+))/g;
const BOX_SEPARATOR = /^(?:[\s$,;]|\\[()[\], ]|\\q?quad|\\text\{|\}|\band\b|\bor\b)*$/;
const ANSWER_MARKER =
  /^####(?= *[^\sA-Za-z*#])|^A:|<answer>|\banswer(?: to \w+ (?:question|problem))?[*_]*(?: (?:is|would be|will be)\b[*_]*:?| ?[:=])/gim;

/** Returns the index of the brace that matches the one at `openIndex`, or -1. */
export function findClosingBrace(text: string, openIndex: number): number {
  let depth = 0;
  for (let index = openIndex; index < text.length; index++) {
    if (text[index] === "\\") index++;
    else if (text[index] === "{") depth++;
    else if (text[index] === "}" && --depth === 0) return index;
  }
  return -1;
}

/** Returns the outermost boxes in order. An unclosed box has empty `content` and is the last. */
export function findBoxes(text: string): Box[] {
  const boxes: Box[] = [];
  const pattern = new RegExp(BOX_PATTERN);
  for (let match = pattern.exec(text); match; match = pattern.exec(text)) {
    const matchEnd = pattern.lastIndex;
    if (match[1] !== undefined) {
      boxes.push({ start: match.index, end: matchEnd, content: match[1] });
      continue;
    }
    const end = findClosingBrace(text, matchEnd - 1);
    pattern.lastIndex = end < 0 ? text.length : end + 1;
    const content = end < 0 ? "" : text.slice(matchEnd, end).trim();
    // Skip an empty box, which comes from a model that echoes its instruction.
    if (end < 0 || content) boxes.push({ start: match.index, end: pattern.lastIndex, content });
  }
  return boxes;
}

/** Returns the last box's content. Adjacent boxes are joined, so multiple answers score 0. */
export function findBoxedAnswer(text: string): string | undefined {
  const boxes = findBoxes(text);
  if (boxes.length === 0) return undefined;
  let startIndex = boxes.length - 1;
  while (startIndex > 0) {
    const separator = text.slice(boxes[startIndex - 1].end, boxes[startIndex].start);
    if (separator.length > MAX_ANSWER_LENGTH || !BOX_SEPARATOR.test(separator)) break;
    startIndex--;
  }
  return [...new Set(boxes.slice(startIndex).map((box) => box.content))].join(", ");
}

/** Returns the rest of the line after the last marker, or the next line if that is empty. */
export function findMarkedAnswer(text: string): string | undefined {
  const tail = text.slice(-MAX_ANSWER_LENGTH);
  const marker = [...tail.matchAll(ANSWER_MARKER)].at(-1);
  if (!marker) return undefined;
  const suffix = tail.slice(marker.index + marker[0].length).replace(/^\*\*(?=\s)/, "");
  const displayMathMatch = /^\s*(\\\[.*?\\\]|\$\$.*?\$\$)/s.exec(suffix);
  const [line] = suffix.trimStart().split(/\n|<\/answer>/, 1);
  return displayMathMatch?.[1] ?? line.trim();
}

export function findAnswer(text: string): string | undefined {
  return findBoxedAnswer(text) ?? findMarkedAnswer(text);
}

/** Replaces each font command with its argument. */
export function stripFonts(text: string): string {
  const fontPattern = /\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it)|mbox|boxed)\s*\{([^{}]*)\}/;
  let result = text;
  while (fontPattern.test(result)) result = result.replace(new RegExp(fontPattern, "g"), "$1");
  return result;
}
