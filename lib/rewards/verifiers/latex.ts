/** Normalizes equivalent notations of a mathematical answer to one canonical form. */
import { stripFonts } from "./marked.js";

export const FUNCTION_NAMES = "sqrt|arc(?:sin|cos|tan)|(?:sin|cos|tan)h?|cot|sec|csc|log|ln|exp|pi";

const SYMBOLS: Readonly<Record<string, string>> = {
  "−": "-",
  "–": "-",
  "×": "\\cdot ",
  "·": "\\cdot ",
  "÷": "/",
  π: "\\pi ",
  "√": "\\sqrt ",
  "∞": "\\infty ",
  "±": "\\pm ",
  "∪": "\\cup ",
  "≤": "\\le ",
  "≥": "\\ge ",
  "²": "^2",
  "³": "^3",
  "⁴": "^4",
  "⅓": "\\frac{1}{3}",
  "⅔": "\\frac{2}{3}",
  "½": "\\frac{1}{2}",
  "¼": "\\frac{1}{4}",
  "¾": "\\frac{3}{4}",
};

const FULL_WIDTH_CHARACTER = /[\uff01-\uff5e]/;

const EXPONENTS: Readonly<Record<string, string>> = {
  hundred: "e2",
  thousand: "e3",
  million: "e6",
  billion: "e9",
  trillion: "e12",
};

type Rule = readonly [pattern: RegExp, replacement: string];

const ARGUMENT = String.raw`\{(?:[^{}]|\{[^{}]*\})*\}|\\[a-z]+|[^\s{}\\]`;

const FORMATTING_RULES: readonly Rule[] = [
  [/\\\\(?:\[\d+[a-z]+\])?/g, " @ "],
  [/^\s*\*\*|\*\*(?=\.?\s*$)/g, ""],
  [/\\?[$€£¥]|\\[()[\]]|\\(?:left|right|[bB]igg?[lr]?)(?![a-z])\.?|\\displaystyle/g, ""],
  [/\\[hv]?phantom\s*(?:\{[^{}]*\}|.)/g, ""],
  [/(?<=\d)(?:,\\!\s*|\{,\}|\\,)(?=\d{3})/g, ""],
  [/\\[!,;: ]|\\q?quad|~|\s+/g, " "],
  [/\^\s*(?:\\circ|\{\s*\\circ\s*\})|°|\\degree/g, " "],
  [/(?<![ap]\.m)[.,;\s]+$|^\s+/g, ""],
];

const TEXT_UNIT =
  /(?<=[\w})])\s*\\(?:text|textrm|mathrm|mbox)\s*\{(?!\s*(?:[ei]|[ap]\.?m\.?|million|billion|thousand)\s*\})[A-Za-z ./]+\}(?:\^\{?\d\}?)?$/;
const PLAIN_UNIT = new RegExp(
  String.raw`^([-+]?[\d.,/]+(?:e\d+)?)(?: (?!(?:${FUNCTION_NAMES}|or|and|[ap]m|squared|cubed)\b)[A-Za-z/]{2,}(?:\^\d)?)+$`,
);

const NOTATION_RULES: readonly Rule[] = [
  [PLAIN_UNIT, "$1"],
  [/,? +(?:and|or) +/g, ", "],
  [/\\?%| percent$/g, "%"],
  [new RegExp(String.raw`(?<![\\a-z])(${FUNCTION_NAMES})(?![a-z])`, "g"), "\\$1 "],
  [/\\[dtc]frac/g, "\\frac"],
  [/\\[dt]binom/g, "\\binom"],
  [/\*\*/g, "^"],
  [/\\times|\*/g, "\\cdot "],
  [/\\leq(?:slant)?|<=/g, "\\le "],
  [/\\geq(?:slant)?|>=/g, "\\ge "],
  [/\\lt\b/g, "<"],
  [/\\gt\b/g, ">"],
  [/\\approx|≈/g, "="],
  [/\+ ?\\infty(?= ?[)\]]|$)/g, "\\infty"],
  [/\\mathbb\s*\{?R\}?$/g, "(-\\infty,\\infty)"],
  [/\\(begin|end)\{[pb]matrix\}/g, "\\$1{matrix}"],
  [new RegExp(String.raw`\\frac\s*(${ARGUMENT})\s*(${ARGUMENT})`, "g"), "\\frac{$1}{$2}"],
  [/\{\{([^{}]*)\}\}/g, "{$1}"],
  [/\\sqrt\s*\(([^()]*)\)/g, "\\sqrt{$1}"],
  [/\\sqrt\s*(\d+|[a-z])/g, "\\sqrt{$1}"],
  [/\^\(([^()]*)\)/g, "^{$1}"],
  [/([_^])\s*(-?\d+|[a-z])/g, "$1{$2}"],
  [/^(-?\d+) (\d+)\/(\d+)$/, "$1\\frac{$2}{$3}"],
  [/(?<=^\d{1,3}(?: \d{3})*) (?=\d{3}(?: \d{3})*$)/g, ""],
  [/(?<=\d) +(?=\d)|, /g, ";"],
  [/(?<!\\[a-zA-Z]+) | (?![a-zA-Z])/g, ""],
];

function applyRules(rules: readonly Rule[], text: string): string {
  return rules.reduce((result, rule) => result.replace(...rule), text);
}

/**
 * Removes delimiters, fonts, units and spaces. In the result, `@` ends a matrix row and `;` is a
 * comma that cannot be a thousands separator.
 */
export function normalizeLatex(text: string): string {
  const asciiText = text.replace(/[^ -~]/g, (symbol) =>
    FULL_WIDTH_CHARACTER.test(symbol) ? symbol.normalize("NFKC") : (SYMBOLS[symbol] ?? symbol),
  );
  const strippedText = stripFonts(applyRules(FORMATTING_RULES, asciiText).replace(TEXT_UNIT, ""))
    .replace(/ +/g, " ")
    .trim()
    .replace(/(?<=\d) ?([a-z]{7,8})\b/, (match, word: string) => EXPONENTS[word] ?? match);
  return applyRules(NOTATION_RULES, strippedText);
}

/** Splits `text` at the matches of `separator` (a sticky pattern) at bracket depth 0. */
export function splitTopLevel(text: string, separator: RegExp): string[] {
  const parts: string[] = [];
  let depth = 0;
  let startIndex = 0;
  for (let index = 0; index < text.length; index++) {
    if ("([{".includes(text[index])) depth++;
    if (")]}".includes(text[index])) depth--;
    separator.lastIndex = index;
    const match = depth === 0 && index >= startIndex ? separator.exec(text) : null;
    if (!match) continue;
    parts.push(text.slice(startIndex, index).trim(), ...match.slice(1));
    startIndex = separator.lastIndex;
  }
  return [...parts, text.slice(startIndex).trim()];
}
