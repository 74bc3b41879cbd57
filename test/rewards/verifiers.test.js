import test from "ava";
import * as fc from "fast-check";
import { Algebra } from "../../dist/lib/rewards/verifiers/algebra.js";
import { verifyAnswer } from "../../dist/lib/rewards/verifiers/verify.js";

const r = String.raw;
const algebra = new Algebra();

function gradeText(verifier, completion, answer) {
  return verifyAnswer({ verifier, completion, answer }, () => algebra);
}

/** Returns the [completion, answer] `pairs` whose score is not `expected`. */
function findMismatches(verifier, expected, pairs) {
  return pairs.filter((pair) => gradeText(verifier, ...pair).score !== expected);
}

const pairWithAnswer = (completions, answer) => completions.map((text) => [text, answer]);

function addBoxedVariants(pairs) {
  return pairs.flatMap(([completion, answer]) => [
    [completion, answer],
    [`So we get $\\boxed{${completion}}$.`, answer],
  ]);
}

function addReversedPairs(pairs) {
  return addBoxedVariants(pairs.flatMap((pair) => [pair, pair.toReversed()]));
}

test("an answer inside a thought is ignored", (t) => {
  const incorrect = [
    r`<think>\boxed{8}</think> 5`,
    r`\boxed{8}</think> 5`,
    r`<think>so \boxed{8}`,
    r`<think>a</think> 8 <think>\boxed{8}`,
    r`<think>\boxed{8}</think>`,
    r`<think>a</think>\boxed{8}<think>b</think> 5`,
  ];
  for (const verifier of ["math", "exact"]) {
    t.deepEqual(findMismatches(verifier, 0, pairWithAnswer(incorrect, "8")), []);
    t.is(gradeText(verifier, r`<think>\boxed{5}</think> 8`, "8").score, 1);
  }
});

test("different values score 0, however small the difference", (t) => {
  const pairs = [
    ["2^{-70}", "2^{-71}"],
    ["2^-70", "2^-71"],
    ["2^{-300}", "0"],
    ["(3,4,9)", "(1,2,9)"],
    ["(1,2)", "(2,1)"],
    ["(1,2]", "(1,2)"],
    ["(1,2)", "1,2"],
    ["±5", "5"],
    [r`\pm 5`, "5"],
    ["-5", "5"],
    ["9007199254740993", "9007199254740992"],
    ["2^{2008}-2", "2^{2008}"],
    ["10^{-30}x", "10^{-31}x"],
    [r`10^{-50}\sqrt{2}`, r`10^{-50}\sqrt{3}`],
    [r`\pi`, "3.14159265358979"],
    ["0.333", r`\frac13`],
    ["A or B", "A"],
    ["5 or 6", "6"],
    ["1 2", "12"],
    ["1,2", "12"],
    ["1,2", "1,2,3"],
    ["|x|", "x"],
    ["x=5", "y=5"],
    ["x+y=0", "0"],
    ["x>3", r`x \ge 3`],
    ["x>3", "x<3"],
    ["y=2x+3", "y=2x-3"],
    [r`\frac{1}{0}`, r`\frac{2}{0}`],
    [r`\infty`, r`-\infty`],
    ["52_8", "52_9"],
    ["52_8", "42"],
    ["1+2i", "1-2i"],
    ["2x", "2"],
    [r`2\pi`, "2"],
    [r`2\mathrm{i}`, "2"],
    ["5 million", "5"],
    [r`5\text{ million}`, "5"],
    [r`\text{east}`, r`\text{seat}`],
    [r`4:30\text{ a.m.}`, r`4:30\text{ p.m.}`],
    [r`\begin{pmatrix}1&2\\3&4\end{pmatrix}`, r`\begin{pmatrix}1&3\\2&4\end{pmatrix}`],
  ];
  t.deepEqual(findMismatches("math", 0, addReversedPairs(pairs)), []);
});

test("a missing answer does not match 0", (t) => {
  for (const completion of ["", " ", r`\boxed{}`, "I do not know.", "####", r`\boxed{0`]) {
    t.deepEqual(gradeText("math", completion, "0"), { score: 0, extracted: null, timedOut: false });
  }
});

test("equivalent notations of a value score 1", (t) => {
  const pairs = [
    ["$12,500.", "12500"],
    [r`\$32,\!348`, "32348"],
    ["23{,}000", "23 000"],
    [r`\dfrac{3}{4}`, "0.75"],
    [r`\frac34`, "3/4"],
    [r`-\frac 1 2`, r`\frac{-1}{2}`],
    [r`1\frac{4}{5}`, "1.8"],
    ["1 1/2", "1.5"],
    [r`\text{8}`, "8"],
    [r`\textbf{(8)}`, "8"],
    ["025", "25"],
    ["１２", "12"],
    ["27.0", "27"],
    [".5", "0.50"],
    ["−3", "-3"],
    ["1e3", "1000"],
    [r`2\times 10^{-3}`, "0.002"],
    ["1.8 million", "1,800,000"],
    [r`0.\overline{3}`, "1/3"],
    [r`90^\circ`, "90"],
    [r`15\mbox{ cm}^2`, "15"],
    ["18 dollars", "18"],
    [r`50\%`, "50"],
    ["50%", "0.5"],
    ["x=5", "5"],
    ["2^{10}", "1024"],
    ["2^{-70}", r`\frac{1}{2^{70}}`],
    [r`3\sqrt{13}`, r`\sqrt{117}`],
    [r`\frac{1}{\sqrt2}`, "sqrt(2)/2"],
    [r`\sqrt{3+2\sqrt{2}}`, r`1+\sqrt2`],
    [r`\sqrt[3]{8}`, "2"],
    [r`\frac{\pi}{2}`, "π/2"],
    [r`\frac{\ln 8}{\ln 2}`, "3"],
    [r`\log_2 8`, "3"],
    [r`\binom{5}{2}`, "10"],
    ["6-5i", "-5i+6"],
    [r`\frac{1+i\sqrt3}{2}`, r`\frac12+\frac{\sqrt{3}}{2}i`],
    ["(x+1)^2", "x^2+2x+1"],
    ["a(b+c)", "ac+ab"],
    ["2^{n+1}", r`2\cdot 2^n`],
    [r`\cot x`, r`\frac{\cos x}{\sin x}`],
    [r`\sin 2\theta`, r`2\sin\theta\cos\theta`],
    ["y=2x+3", "2x-y+3=0"],
    [r`\left( 3, \frac{\pi}{2} \right)`, r`(3,\pi/2)`],
    ["1,-2", "-2 and 1"],
    ["x=1, x=2", "2,1"],
    ["100,200", "100, 200"],
    [r`\{1\pm\sqrt{5},-2\}`, r`-2, 1-\sqrt5, 1+\sqrt5`],
    ["±5", "-5, 5"],
    [r`(-\infty,2)\cup(3,\infty)`, r`(3,+\infty) \cup (-\infty, 2)`],
    [r`x \in [-2,7]`, r`-2 \le x \leq 7`],
    ["x>3", r`(3,\infty)`],
    [r`\begin{pmatrix} 1/5 \\ -2 \end{pmatrix}`, r`\begin{bmatrix}0.2\\-2\end{bmatrix}`],
    [r`\begin{pmatrix} 1 \\ 2 \end{pmatrix}`, "(1,2)"],
    ["52_8", "52_{8}"],
    [r`\text{(C)}`, "C"],
    [r`\text{Evelyn}`, "evelyn"],
  ];
  t.deepEqual(findMismatches("math", 1, addReversedPairs(pairs)), []);
});

test("the answer is extracted from prose", (t) => {
  const pairs = [
    ["She has 3, then 4.\n#### 7", "7"],
    ["#### Step 2\nShe pays $3 for each and $1,200 in all.", "1200"],
    ["The answer is 18, since 9 * 2 makes it.", "18"],
    ["The answer is 9 * 2 = 18 eggs.", "18"],
    ["**Answer:** 18\n\nThat took 2 steps.", "18"],
    ["Final answer:\n\\[\n\\frac{1}{2}\n\\]", "0.5"],
    [r`It follows that the length is $2\sqrt{3}$.`, r`\sqrt{12}`],
    ["So the point is (3, 4).", "(3,4)"],
    ["The answer is 2^-70 exactly.", "2^{-70}"],
    ["It drops to -4 degrees.", "-4"],
    ["They are on pages 3-4", "4"],
    ["16 - 3 = 13", "13"],
    ["The answer to this question is the coefficient of $x^2$ is 15.", "15"],
    ["<answer>42</answer>", "42"],
    [r`First \boxed{3}, which is wrong. Rather, \boxed{\frac{1}{2}}`, "0.5"],
    [r`\boxed{7}. I put my final answer in \boxed{}.`, "7"],
    [r`\boxed{1.5} or \boxed{\frac32}`, "3/2"],
  ];
  t.deepEqual(findMismatches("math", 1, pairs), []);
});

test("multiple guesses, or a substring of a larger value, score 0", (t) => {
  const pairs = [
    [r`\boxed{5} or \boxed{6}`, "6"],
    ["The answer is 5 or 6, I think.", "5"],
    ["It is either 5 or 6", "6"],
    ["So the point is (3, 4, 9).", "9"],
    ["The answer is (3, 4, 9) here.", "3"],
    ["The roots are ±5.", "5"],
    [r`The roots are \pm 5.`, "5"],
    [r`The length is 2\sqrt{3} units.`, "3"],
    [r`The answer is 2\sqrt{3} units.`, "2"],
    ["Half of it is 1/2.", "2"],
    ["The answer is not 5.", "5"],
    ["3\n4", "34"],
  ];
  t.deepEqual(findMismatches("math", 0, pairs), []);
});

test("rational numbers are compared without loading Algebra", (t) => {
  const loadAlgebra = () => t.fail("Algebra was loaded");
  const expectedScores = { "$1,200.": 1, "\\frac{2400}{2}": 1, "1,201": 0 };
  for (const [completion, score] of Object.entries(expectedScores)) {
    t.is(verifyAnswer({ verifier: "math", completion, answer: "1200" }, loadAlgebra).score, score);
  }
});

test("fractions are equal if and only if their cross products are", async (t) => {
  const integer = fc.bigInt({ min: 1n, max: 10n ** 30n });
  const property = fc.property(integer, integer, integer, (dividend, divisor, factor) => {
    const formatFraction = (shift) => r`\frac{${dividend * factor + shift}}{${divisor * factor}}`;
    const getScore = (text) => gradeText("math", text, `${dividend}/${divisor}`).score;
    return getScore(formatFraction(0n)) === 1 && getScore(formatFraction(1n)) === 0;
  });
  await t.notThrowsAsync(fc.assert(property, { seed: 1 }));
});

test("verifiers return 0 or 1 for arbitrary text", async (t) => {
  const fragments = r`\boxed{ \frac \sqrt { } ( ) [ ] \{ \} , = < \pm \cup ^ _ % $ \ 0 2 x . / - ! | " Answer:`;
  const text = fc
    .array(fc.constantFrom(" ", "\n", ...fragments.split(" ")), { maxLength: 12 })
    .map((parts) => parts.join(""));
  const verifier = fc.constantFrom("math", "math", "math", "choice", "exact", "grid");
  const property = fc.property(verifier, text, text, (name, completion, answer) =>
    [0, 1].includes(gradeText(name, completion, answer).score),
  );
  await t.notThrowsAsync(fc.assert(property, { seed: 1, numRuns: 3000 }));
});

test("unbalanced brackets score 0 without loading Algebra", (t) => {
  const loadAlgebra = () => t.fail("Algebra was loaded");
  for (const completion of ["(", "{", "|"].map((bracket) => `${bracket.repeat(200)}8`)) {
    t.is(verifyAnswer({ verifier: "math", completion, answer: "8" }, loadAlgebra).score, 0);
  }
});

test("the choice verifier accepts exactly one matching label", (t) => {
  const correct = [
    "B",
    "(b)",
    "B.",
    "(B) The owl is the rightmost",
    "Not (A). The answer is (B).",
    "**Answer:** B",
    "Answer: **B**",
    "The answer is B because A fails.",
    r`\boxed{\text{(B)}}`,
    "A bird sits there, so option B fits.",
    "The first fails.\n\nB",
  ];
  const incorrect = [
    "A or B",
    "B or A",
    "Answer: B, C",
    "Answer: B/C",
    "The answer is (B) or (C).",
    "Either (A) or (B) fits.",
    r`\boxed{A} \boxed{B}`,
    "(B) one\n(C) two",
    "Because",
    "",
  ];
  t.deepEqual(findMismatches("choice", 1, pairWithAnswer(correct, "B")), []);
  t.deepEqual(findMismatches("choice", 0, pairWithAnswer(incorrect, "B")), []);
  const nonMatching = ["A or B", "A bird sits there.", "The answer is a bird."];
  t.deepEqual(findMismatches("choice", 0, pairWithAnswer(nonMatching, "A")), []);
});

test("the exact verifier ignores only case, whitespace and a trailing period", (t) => {
  const correct = [
    ["z= 7", "z= 7"],
    ["  New   york.\n", "New York"],
    ["She lies.\nAnswer: **No**", "No"],
    ["No, she lies.", "No"],
    [r`\boxed{\text{Ann}}`, "Ann"],
    ["The answer is ] ) >", "] ) >"],
  ];
  const incorrect = [
    ["f= 1 z= 7", "z= 7"],
    ["Yes or no", "Yes"],
    ["Not Ann", "Ann"],
    ["Anna", "Ann"],
    ["7.0", "7"],
  ];
  t.deepEqual(findMismatches("exact", 1, correct), []);
  t.deepEqual(findMismatches("exact", 0, incorrect), []);
});

test("a grid scores 1 only if every cell matches", (t) => {
  const answer = '{"header":["House","Name","Pet"],"rows":[["1","Eric","cat"],["2","Ann","dog"]]}';
  const houses = '{"House 2":{"Pet":"Dog","Name":"Ann"},"House 1":{"Pet":"cat","Name":"Eric"}}';
  const table =
    "| House | Pet | Name |\n|---|---|---|\n| 1 | cat | Eric |\n| 2 | dog | Ann |\nDone.";
  const list =
    '{"solution":[{"House":1,"Name":"Eric","Pet":"cat"},{"House":2,"Name":"Ann","Pet":"dog"}]}';
  for (const text of [answer, houses, `So: {"reasoning":"x","solution":${houses}}`, table, list]) {
    t.is(gradeText("grid", text, answer).score, 1, text);
    t.is(gradeText("grid", text.replace("cat", "dog"), answer).score, 0, text);
  }
  t.is(gradeText("grid", table.replace("| 2 | dog | Ann |\n", ""), answer).score, 0);
  t.is(gradeText("grid", table.replace("Done.", "| 2 | cat | Ann |"), answer).score, 0);
});

test("an omitted or equivalent unit scores 1, and a different unit scores 0", (t) => {
  const equivalent = [
    ["5", "5 cm"],
    ["5 km", "5"],
    [r`5\text{ centimetres}`, "5 cm"],
    [r`\frac{1}{2}\,\mathrm{h}`, "0.5 hours"],
    [r`5\text{ miles per hour}`, "5 mph"],
    [r`5\text{ apples}`, "5 kg"],
  ];
  const different = [
    ["5 km", "5 cm"],
    [r`5\text{ feet}`, r`5 \mbox{ inches}`],
    [r`\frac{1}{2}\,\mathrm{h}`, "0.5 minutes"],
  ];
  t.deepEqual(findMismatches("math", 1, addBoxedVariants(equivalent)), []);
  t.deepEqual(findMismatches("math", 0, addBoxedVariants(different)), []);
});
