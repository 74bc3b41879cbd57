/** Equality of normalized answers: lists, sets, tuples, intervals, matrices and equations. */
import { type Algebra, isArithmetic } from "./algebra.js";
import { splitTopLevel } from "./latex.js";
import { areRationalsEqual, parseRational } from "./rational.js";

/** Loads `Algebra` on first use. Most comparisons do not require it. */
export type LazyAlgebra = () => Pick<Algebra, "areEqual" | "areProportional">;

const COMMA = /[,;]/y;
const UNION = /\\cup(?![a-z])/y;
const EQUALS = /=|\\in(?![a-z])/y;
const INEQUALITY_OPERATOR = /(<|>|\\le(?![a-z])|\\ge(?![a-z]))/y;
const NAME = /^(?:[a-zA-Z]|\\[a-z]+)(?:_\{\w+\})?(?:\([a-z]\))?$/;
const MATRIX = /^\\begin\{matrix\}(.*?)@?\\end\{matrix\}$/;
const RADIX_NUMBER = /^([0-9A-Z.]+)_\{(\d+)\}$/;

/** Parses the brackets and items of `(1,2]`. A column vector is treated as a tuple. */
function parseTuple(text: string): { shape: string; items: string[] } | undefined {
  const rows = MATRIX.exec(text)?.[1].split("@");
  if (rows) {
    const cells = rows.map((row) => row.split("&"));
    const isColumn = cells.every((row) => row.length === 1);
    return { shape: isColumn ? "()" : cells.map((row) => row.length).join(), items: cells.flat() };
  }
  const match = /^([([])(.*)([)\]])$/.exec(text);
  const items = match ? splitTopLevel(match[2], COMMA) : [];
  return match && items.length > 1 ? { shape: match[1] + match[3], items } : undefined;
}

/** Parses the members of a list, set or union. `\pm` expands to two members. */
function parseMembers(text: string): { union: boolean; members: string[] } {
  if (parseRational(text)) return { union: false, members: [text] };
  const parts = splitTopLevel(text, UNION);
  if (parts.length > 1) return { union: true, members: parts };
  const members = splitTopLevel(text.replace(/^\\\{(.*)\\\}$/, "$1"), COMMA).flatMap((member) =>
    member.includes("\\pm")
      ? ["+", "-"].map((sign) => member.replace(/\\pm ?/, sign).replace(/(?<=^|[={(])\+/, ""))
      : [member],
  );
  return { union: false, members };
}

/** Rewrites `1<x\le 2` as `(1,2]`. Returns any other `text` unchanged. */
function convertToInterval(text: string): string {
  let parts = splitTopLevel(text, INEQUALITY_OPERATOR);
  if (parts.length === 1) return text;
  const signs = parts.filter((_, index) => index % 2 === 1);
  const descendingCount = signs.filter((sign) => sign === ">" || sign === "\\ge").length;
  if (descendingCount === signs.length) parts = parts.toReversed();
  else if (descendingCount > 0) return text;
  const isVariable = (part: string): boolean => NAME.test(part) && part !== "\\pi";
  if (signs.length === 1) {
    parts = isVariable(parts[0]) ? ["-\\infty", "<", ...parts] : [...parts, "<", "\\infty"];
  }
  const [lowerBound, lowSign, variable, highSign, high, ...extraParts] = parts;
  if (extraParts.length > 0 || !isVariable(variable)) return text;
  const isStrict = (sign: string): boolean => sign === "<" || sign === ">";
  return `${isStrict(lowSign) ? "(" : "["}${lowerBound};${high}${isStrict(highSign) ? ")" : "]"}`;
}

/** Each `#compareX` method returns undefined if it does not apply to the operands. */
export class MathComparator {
  constructor(readonly loadAlgebra: LazyAlgebra) {}

  areEqual(actual: string, expected: string): boolean {
    if (actual === "" || expected === "") return false;
    // "100,200" is a number or a list. As a list it equals "100, 200".
    if (actual.replaceAll(";", ",") === expected.replaceAll(";", ",")) return true;
    const [actualNumber, expectedNumber] = [parseRational(actual), parseRational(expected)];
    if (actualNumber && expectedNumber) return areRationalsEqual(actualNumber, expectedNumber);
    return (
      this.#compareEquations(actual, expected) ??
      this.#compareMembers(actual, expected) ??
      this.#compareTuples(convertToInterval(actual), convertToInterval(expected)) ??
      this.#comparePercentages(actual, expected) ??
      this.#compareValues(actual, expected)
    );
  }

  #compareEquations(actual: string, expected: string): boolean | undefined {
    const [left, right] = [splitTopLevel(actual, EQUALS), splitTopLevel(expected, EQUALS)];
    if (left.length === 1 && right.length === 1) return undefined;
    const isList = (sides: string[]): boolean =>
      sides.slice(0, -1).some((side) => splitTopLevel(side, COMMA).length > 1);
    if (isList(left) || isList(right)) return undefined;
    const value = left[left.length - 1];
    if (right.length === 1) {
      // "x + y = 0" is the equation of a line, whereas "x + y = 5" may state the value of a sum.
      const isLocus = value === "0" && !NAME.test(left[0]) && /(?<!\\[a-z]*)[a-z]/.test(left[0]);
      return !isLocus && this.areEqual(value, expected);
    }
    const isAssignment = NAME.test(right[0]) || parseTuple(right[0]) !== undefined;
    if (isAssignment && (left.length === 1 || left[0] === right[0])) {
      return this.areEqual(value, right[right.length - 1]);
    }
    if (left.length !== 2 || right.length !== 2) return false;
    const [first, second] = [left, right].map((sides) => `(${sides[0]})-(${sides[1]})`);
    return isArithmetic(first + second) && this.loadAlgebra().areProportional(first, second);
  }

  #compareMembers(actual: string, expected: string): boolean | undefined {
    const [left, right] = [parseMembers(actual), parseMembers(expected)];
    if (left.members[0] === actual && right.members[0] === expected) return undefined;
    if (right.members.length === 1 && left.members.length > 1) {
      // Accept several notations of the one expected value.
      return !left.union && left.members.every((member) => this.areEqual(member, right.members[0]));
    }
    if (left.members.length !== right.members.length) return false;
    const isInequality = (member: string): boolean => convertToInterval(member) !== member;
    const areInequalities = [...left.members, ...right.members].some(isInequality);
    if (left.union !== right.union && !areInequalities) return false;
    const unmatchedMembers = [...right.members];
    return left.members.every((member) => {
      const index = unmatchedMembers.findIndex((candidate) => this.areEqual(member, candidate));
      return index >= 0 && unmatchedMembers.splice(index, 1).length > 0;
    });
  }

  #compareTuples(actual: string, expected: string): boolean | undefined {
    const [left, right] = [parseTuple(actual), parseTuple(expected)];
    if (!left || !right) return left || right ? false : undefined;
    return (
      left.shape === right.shape &&
      left.items.length === right.items.length &&
      left.items.every((item, index) => this.areEqual(item.trim(), right.items[index].trim()))
    );
  }

  /** 50% equals both 50 and 0.5, because datasets use both conventions. */
  #comparePercentages(actual: string, expected: string): boolean | undefined {
    const [left, right] = [actual, expected].map((text) => text.replace(/%$/, ""));
    if (left === actual && right === expected) return undefined;
    if (this.areEqual(left, right)) return true;
    if (left !== actual && right !== expected) return false;
    const [percent, fraction] = left === actual ? [right, left] : [left, right];
    return this.areEqual(`\\frac{${percent}}{100}`, fraction);
  }

  #compareValues(actual: string, expected: string): boolean {
    const [left, right] = [actual, expected].map((text) => text.replace(/^\((\w+)\)$/, "$1"));
    if (left === right) return true;
    const [actualBase, expectedBase] = [RADIX_NUMBER.exec(left), RADIX_NUMBER.exec(right)];
    if (actualBase || expectedBase) return actualBase?.[1] === right || expectedBase?.[1] === left;
    const isWord = (text: string): boolean => /^[a-zA-Z]{3,}$|^(?:no|No|NO)$/.test(text);
    if (isWord(left) || isWord(right)) return left.toLowerCase() === right.toLowerCase();
    const [first, second] = [left, right].map((text) => text.replace(/(?<=\d),(?=\d{3}\b)/g, ""));
    if (first === second) return true;
    return (
      isArithmetic(first) && isArithmetic(second) && this.loadAlgebra().areEqual(first, second)
    );
  }
}
