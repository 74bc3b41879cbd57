/** Multiple-choice rows: MMLU, MMLU-Pro, ARC and GPQA. */
import { isObject } from "../common/json.js";
import { Random } from "../common/random.js";
import { parseLabel } from "../rewards/verifiers/choice.js";
import type { Cells } from "./columns.js";

const LETTERS = [..."ABCDEFGHIJKLMNOPQRSTUVWXYZ"];
const COLUMN_PREFIXES = ["", "option", "choice"];
const MIN_CHOICE_COUNT = 4;

export interface Choices {
  /** The labeled options, one per line. */
  text: string;
  /** The correct letter, if the row has an answer. */
  answer: string | undefined;
}

interface ChoiceList {
  texts: string[];
  /** Each option's identifier in the row, unless that is its letter: a 0-based index or a label. */
  keys: string[];
}

function readIndexedColumns(cells: Cells, getName: (index: number) => string): string[] {
  const texts: string[] = [];
  for (const index of LETTERS.keys()) {
    if (!cells.has(getName(index))) break;
    texts.push(String(cells.get(getName(index)) ?? "").trim());
  }
  return texts.slice(0, texts.findLastIndex((text) => text !== "") + 1);
}

function readOptions(cells: Cells, answer: unknown): ChoiceList | undefined {
  const value = cells.getParsed("choices", "options");
  const trimTexts = (list: unknown[]): string[] => list.map((text) => String(text).trim());
  if (Array.isArray(value)) return { texts: trimTexts(value), keys: trimTexts([...value.keys()]) };
  if (isObject(value) && Array.isArray(value.text) && Array.isArray(value.label)) {
    return { texts: trimTexts(value.text), keys: trimTexts(value.label) };
  }
  if (isObject(value) && LETTERS[0] in value) {
    const letters = LETTERS.filter((letter) => letter in value);
    return { texts: trimTexts(letters.map((letter) => value[letter])), keys: [] };
  }
  for (const prefix of COLUMN_PREFIXES) {
    const columns = readIndexedColumns(cells, (index) => prefix + LETTERS[index]);
    // Unless one of these conditions holds, columns a, b and c are more likely operands.
    const areChoices = prefix || columns.length >= MIN_CHOICE_COUNT || parseLabel(String(answer));
    if (columns.length > 1 && areChoices) return { texts: columns, keys: [] };
  }
  return undefined;
}

function findAnswerIndex({ texts, keys }: ChoiceList, answer: unknown, cells: Cells): number {
  const value = String(answer).trim();
  const keyIndex = keys.indexOf(value);
  const textIndex = texts.indexOf(value);
  const letterIndex = LETTERS.slice(0, texts.length).indexOf(parseLabel(value) ?? "");
  if (letterIndex >= 0) return letterIndex;
  if (typeof answer === "string" && keyIndex >= 0 && textIndex >= 0 && keyIndex !== textIndex) {
    throw cells.createError(`answer "${value}" is both a choice and an index. Specify a letter`);
  }
  if (keyIndex >= 0 || textIndex >= 0) return keyIndex >= 0 ? keyIndex : textIndex;
  throw cells.createError(`answer "${value}" is none of ${texts.length} choices. Use a letter`);
}

function formatChoices(texts: string[], cells: Cells): string {
  if (texts.length > LETTERS.length) {
    throw cells.createError(`expected at most ${LETTERS.length} choices, got ${texts.length}`);
  }
  return texts.map((text, index) => `(${LETTERS[index]}) ${text}`).join("\n");
}

/** GPQA lists the correct answer first, so its choices are shuffled by `seed` and `question`. */
export function readChoices(
  cells: Cells,
  question: string,
  answer: unknown,
  seed: number,
): Choices | undefined {
  const distractors = readIndexedColumns(cells, (index) => `incorrect_answer_${index + 1}`);
  if (distractors.length > 0 && answer !== undefined) {
    const texts = [String(answer).trim(), ...distractors];
    const permutation = new Random(seed, "choices", question).toShuffled([...texts.keys()]);
    const shuffledTexts = permutation.map((index) => texts[index]);
    return { text: formatChoices(shuffledTexts, cells), answer: LETTERS[permutation.indexOf(0)] };
  }
  const options = readOptions(cells, answer);
  if (!options || options.texts.length < 2) return undefined;
  const text = formatChoices(options.texts, cells);
  if (answer === undefined) return { text, answer };
  return { text, answer: LETTERS[findAnswerIndex(options, answer, cells)] };
}

/** True if `question` lists options inline, as in BIG-Bench Hard, and `answer` is one's label. */
export function isInlineChoice(question: string, answer: string): boolean {
  const label = parseLabel(answer);
  if (label === undefined) return false;
  const hasLabel = (letter: string) => new RegExp(`(?:^|\\s)\\(?${letter}[).:]`).test(question);
  return ["A", "B", label].every(hasLabel);
}
