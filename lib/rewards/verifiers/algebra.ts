/**
 * Numeric equality of expressions. Compute Engine's comparisons use an absolute tolerance, under
 * which 2^-70 equals 2^-71, so only its parser and arithmetic are used.
 */
import { createRequire } from "node:module";
import type * as Library from "@cortex-js/compute-engine";
import { FUNCTION_NAMES } from "./latex.js";

type Expression = ReturnType<Library.ComputeEngine["number"]>;

const MAX_EXPRESSION_LENGTH = 600;
const MAX_BRACKET_DEPTH = 12;
const MAX_BAR_COUNT = 8;
const PRECISION_DIGITS = 60;
const REAL_TOLERANCE = 1e-40;
/** Complex numbers are computed in double precision. */
const COMPLEX_TOLERANCE = 1e-12;
/** The sign of every variable at each sample point. */
const POINT_SIGNS = [1, 1, -1];
const SAMPLE_DENOMINATOR = 101;

const GREEK_LETTERS = "alpha|beta|gamma|delta|theta|lambda|mu|phi|varphi|omega|rho|sigma|tau";
const VARIABLE_PATTERN = new RegExp(
  String.raw`(?:\\(?:${GREEK_LETTERS})(?![a-z])|(?<!\\[a-zA-Z]*)[a-zA-Z])(?:_\{\w+\})?`,
  "g",
);
const CONSTANTS = new Set(["e", "i"]);
/** Allowlist: the engine also evaluates programs, so only arithmetic is passed to it. */
const ARITHMETIC_PATTERN = new RegExp(
  String.raw`^(?:[\w .+\-/^!|()[\]{}]|\\(?:${FUNCTION_NAMES}|${GREEK_LETTERS}|frac|binom|cdot|div|[lr]floor|[lr]ceil)(?![a-zA-Z]))+$`,
);

/** Also rejects unbalanced brackets and bars, on which the parser backtracks exponentially. */
export function isArithmetic(text: string): boolean {
  if (text.length > MAX_EXPRESSION_LENGTH || !ARITHMETIC_PATTERN.test(text)) return false;
  let depth = 0;
  for (const character of text) {
    if ("([{".includes(character)) depth++;
    if (")]}".includes(character)) depth--;
    if (depth < 0 || depth > MAX_BRACKET_DEPTH) return false;
  }
  return depth === 0 && text.split("|").length <= MAX_BAR_COUNT + 1;
}

function findVariables(...texts: string[]): string[] {
  const names = new Set(texts.flatMap((text) => text.match(VARIABLE_PATTERN) ?? []));
  return [...names.difference(CONSTANTS)];
}

/** Substitutes a distinct fraction for each variable, so the engine never parses an identifier. */
function substituteVariables(text: string, variables: string[], pointIndex: number): string {
  return text.replace(VARIABLE_PATTERN, (name) => {
    const index = variables.indexOf(name);
    if (index < 0) return name;
    const numerator = 3 ** (pointIndex + 3) * (index + 2) + 7 * (index + pointIndex) ** 3 + 5;
    return `{(\\frac{${POINT_SIGNS[pointIndex] * numerator}}{${SAMPLE_DENOMINATOR}})}`;
  });
}

export class Algebra {
  readonly #engine: Library.ComputeEngine;

  /** Loads the engine, which takes a few tenths of a second. */
  constructor() {
    const library: typeof Library = createRequire(import.meta.url)("@cortex-js/compute-engine");
    this.#engine = new library.ComputeEngine();
    this.#engine.precision = PRECISION_DIGITS;
  }

  /** True if `left` and `right` are equal at every sample point. */
  areEqual(left: string, right: string): boolean {
    const variables = findVariables(left, right);
    const signs = variables.length === 0 ? [1] : POINT_SIGNS;
    return signs.every((sign, pointIndex) => {
      const values = [left, right].map((tex) => this.#evaluate(tex, variables, pointIndex));
      const isOutsideDomain = sign < 0 && values.some((value) => value.N().im !== 0);
      return isOutsideDomain || this.#areClose(values[0], values[1]);
    });
  }

  /** True if `left` is a constant multiple of `right`, and neither is a constant. */
  areProportional(left: string, right: string): boolean {
    if (findVariables(left).length === 0 || findVariables(right).length === 0) return false;
    const variables = findVariables(left, right);
    const [first, ...ratios] = POINT_SIGNS.map((_, pointIndex) =>
      this.#evaluate(`\\frac{${left}}{${right}}`, variables, pointIndex),
    );
    return !first.isSame(0) && ratios.every((ratio) => this.#areClose(first, ratio));
  }

  #evaluate(text: string, variables: string[], pointIndex: number): Expression {
    try {
      return this.#engine.parse(substituteVariables(text, variables, pointIndex)).evaluate();
    } catch {
      // An unparsable completion is an incorrect answer, not a fatal error.
      return this.#engine.NaN;
    }
  }

  #areClose(left: Expression, right: Expression): boolean {
    const isExactFraction = (value: Expression): boolean =>
      /^-?\d+(e\+?\d+)?(\/\d+(e\+?\d+)?)?$/.test(value.toString());
    if (isExactFraction(left) && isExactFraction(right)) return left.isSame(right);
    const [first, second] = [left.N(), right.N()];
    if (!first.isFinite || !second.isFinite) return false;
    const difference = first.sub(second);
    const error = (second.isSame(0) || first.isSame(0) ? difference : difference.div(second)).N();
    const tolerance = first.im === 0 && second.im === 0 ? REAL_TOLERANCE : COMPLEX_TOLERANCE;
    return Math.hypot(error.re, error.im) <= tolerance;
  }
}
