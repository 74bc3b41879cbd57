interface Rational {
  numerator: bigint;
  denominator: bigint;
}

const DECIMAL = /^(\d{1,3}(?:,\d{3})+|\d*)(?:\.(\d*))?(?:[eE]([+-]?\d{1,3}))?$/;
const REPEATING_DECIMAL = /^(-?)(\d*)\.(\d*)\\overline\{(\d+)\}$/;
const FRACTION = /^(\d*)\\frac\{([^{}]+)\}\{([^{}]+)\}$|^()([^/]+)\/([^/]+)$/;

function parseDecimal(text: string): Rational | undefined {
  const isNegative = text.startsWith("-");
  const match = DECIMAL.exec(text.replace(/^[+-]/, ""));
  if (!match) return undefined;
  const [, integerPart, fractionDigits = "", exponent = "0"] = match;
  const digits = integerPart.replaceAll(",", "") + fractionDigits;
  if (digits === "" || /^0\d*,/.test(integerPart)) return undefined;
  const power = Number(exponent) - fractionDigits.length;
  return {
    numerator: (isNegative ? -1n : 1n) * BigInt(digits) * 10n ** BigInt(Math.max(power, 0)),
    denominator: 10n ** BigInt(Math.max(-power, 0)),
  };
}

/** `0.1\overline{6}` is (16 - 1) / 90. */
function parseRepeatingDecimal(text: string): Rational | undefined {
  const match = REPEATING_DECIMAL.exec(text);
  if (!match) return undefined;
  const [, sign, integerPart, fixedDigits, period] = match;
  const numerator = BigInt(integerPart + fixedDigits + period) - BigInt(integerPart + fixedDigits);
  const denominator = BigInt("9".repeat(period.length) + "0".repeat(fixedDigits.length));
  return { numerator: sign ? -numerator : numerator, denominator };
}

/** Parses a decimal, a fraction or a mixed number. `text` must contain no spaces. */
export function parseRational(text: string): Rational | undefined {
  const decimal = parseDecimal(text) ?? parseRepeatingDecimal(text);
  if (decimal) return decimal;
  const match = FRACTION.exec(text.replace(/^[+-]/, ""));
  if (!match) return undefined;
  const dividend = parseDecimal(match[2] ?? match[5]);
  const divisor = parseDecimal(match[3] ?? match[6]);
  if (!dividend || !divisor || divisor.numerator === 0n) return undefined;
  const denominator = dividend.denominator * divisor.numerator;
  const numerator = BigInt(match[1] ?? "") * denominator + dividend.numerator * divisor.denominator;
  return { numerator: text.startsWith("-") ? -numerator : numerator, denominator };
}

export function areRationalsEqual(left: Rational, right: Rational): boolean {
  return left.numerator * right.denominator === right.numerator * left.denominator;
}
