/** Compares the units of two answers, which `normalizeLatex` removes. */

const PREFIXES = Object.entries({ m: "milli", c: "centi", k: "kilo", "": "" });
const METRIC_UNITS = Object.entries({ m: "met(?:er|re)", g: "gram", l: "lit(?:er|re)" });

/** One pattern per unit. An unlisted word, such as "apples", is ignored. */
const UNIT_PATTERNS = [
  ...PREFIXES.flatMap(([prefixSymbol, prefixName]) =>
    METRIC_UNITS.map(([symbol, name]) => `${prefixSymbol}${symbol}|${prefixName}${name}s?`),
  ),
  "in|inch|inches",
  "ft|foot|feet",
  "yds?|yards?",
  "mi|miles?",
  "oz|ounces?",
  "lbs?|pounds?",
  "s|secs?|seconds?",
  "mins?|minutes?",
  "h|hrs?|hours?",
  "days?",
  "weeks?",
  "months?",
  "years?",
  "cents?",
  "dollars?",
].map((spellings) => new RegExp(`^(?:${spellings})$`, "i"));

/** Matches only a single word after the value, so "miles per hour" is not parsed as hours. */
const LAST_WORD = /[\d}](?:[ ~]|\\[ ,;]|\\(?:text|textrm|mathrm|mbox) ?\{){1,4}([a-z]+)[ .}$]*$/i;

function findUnit(answer: string): RegExp | undefined {
  const word = LAST_WORD.exec(answer)?.[1] ?? "";
  return UNIT_PATTERNS.find((unit) => unit.test(word));
}

export function hasUnitMismatch(actual: string, expected: string): boolean {
  const [actualUnit, expectedUnit] = [findUnit(actual), findUnit(expected)];
  return actualUnit !== undefined && expectedUnit !== undefined && actualUnit !== expectedUnit;
}
