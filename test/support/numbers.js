/** Returns NaN if the lengths differ or are 0, or if any value is not a number. */
export function computeMaxDifference(actual, expected) {
  if (actual.length !== expected.length || actual.length === 0) return Number.NaN;
  let max = 0;
  for (let index = 0; index < actual.length; index++) {
    const difference = (actual[index] ?? Number.NaN) - (expected[index] ?? Number.NaN);
    max = Math.max(max, Math.abs(difference));
  }
  return max;
}

export function assertClose(t, actual, expected, tolerance, label = "values") {
  const difference = computeMaxDifference(actual, expected);
  t.true(
    difference <= tolerance,
    `${label} differ by ${difference}, exceeding the tolerance ${tolerance}`,
  );
}

export function computeCosine(first, second) {
  const computeDotProduct = (left, right) =>
    left.reduce((sum, value, index) => sum + value * right[index], 0);
  return (
    computeDotProduct(first, second) /
    Math.sqrt(computeDotProduct(first, first) * computeDotProduct(second, second))
  );
}

export function computeLogSoftmax(logits) {
  const max = Math.max(...logits);
  const total = logits.reduce((sum, logit) => sum + Math.exp(logit - max), 0);
  return Array.from(logits, (logit) => logit - max - Math.log(total));
}
