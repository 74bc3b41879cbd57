import test from "ava";
import { Random } from "../../dist/lib/common/random.js";
import { bootstrapRatios } from "../../dist/lib/eval/bootstrap.js";
import { computeOverlap } from "../../dist/lib/eval/metrics.js";
import { formatEvaluations } from "../../dist/lib/eval/table.js";
import {
  computeEvaluation,
  createResult,
  createSample,
  repeatRow,
  summarizeScores,
} from "./samples.js";

const UNDEFINED = { value: null, low: null, high: null };

function assertValues(t, metrics, expected) {
  const actual = Object.keys(expected).map((name) => [name, metrics[name].value]);
  t.deepEqual(Object.fromEntries(actual), expected);
}

// Columns: full, erased, skip. Correct on both paths: 4; full only: 3; erased only: 1; neither: 2.
const TABLE = [
  [1, 1, 1],
  ...repeatRow(3, [1, 1, 0]),
  [1, 0, 1],
  ...repeatRow(2, [1, 0, 0]),
  [0, 1, 0],
  ...repeatRow(2, [0, 0, 0]),
];

test("each metric has the expected value for a table of ten problems", async (t) => {
  assertValues(t, await summarizeScores(TABLE), {
    acc_full: 7 / 10,
    acc_erased: 5 / 10,
    acc_skip: 2 / 10,
    asg: 2 / 10,
    htdr: 3 / 10,
    purification: 1 / 10,
    esr: 4 / 7,
    ais: 5 / 7,
    msg: 3 / 10,
  });
});

test("each audit has the expected value for two samples", async (t) => {
  const evaluation = await computeEvaluation([
    createSample(0, [1, 1], {
      branch: { thought_tokens: 20, state_tokens: 6, state_ngrams: 3, shared_ngrams: 3 },
      full: createResult(1, { thought_tokens: 4, state_tokens: 2 }),
      erased: createResult(1, { thought_tokens: 9, state_tokens: 3 }),
      skip: createResult(0, { thought_tokens: 30, state_tokens: 7, finish: "rounds" }),
      full_independent: createResult(0),
      erased_independent: createResult(0),
      swapped: createResult(1),
    }),
    createSample(1, [1, 0], {
      erased: createResult(0, { finish: "malformed" }),
      full_independent: createResult(1),
      erased_independent: createResult(0),
      swapped: createResult(0),
    }),
  ]);
  assertValues(t, evaluation, {
    htdr: 0.5,
    htdr_independent: 1,
    htdr_noise_floor: 0.5,
    acc_swapped: 0.5,
    finished_at_branch: 0,
    thought_tokens: 15,
    state_tokens: 5,
    state_overlap: 3 / 4,
    later_thought_tokens_full: 2.5,
    later_thought_tokens_erased: 5,
    later_thought_tokens_skip: 15.5,
    later_state_tokens_full: 1.5,
    later_state_tokens_erased: 2,
    later_state_tokens_skip: 4,
    unfinished_full: 0,
    unfinished_erased: 0,
    unfinished_skip: 0.5,
    malformed_full: 0,
    malformed_erased: 0.5,
    malformed_skip: 0,
  });
});

test("overlap counts the state's 4-grams that also occur in the thought", (t) => {
  const thought = [9, 1, 2, 3, 4, 5, 9];
  t.deepEqual(computeOverlap([1, 2, 3, 4, 5, 6], thought), { state_ngrams: 3, shared_ngrams: 2 });
  t.deepEqual(computeOverlap([1, 2, 3], thought), { state_ngrams: 0, shared_ngrams: 0 });
});

test("partial credit keeps ASG equal to HTDR minus purification", async (t) => {
  const evaluation = await summarizeScores([
    [1, 0.25],
    [0.5, 0.75],
  ]);
  assertValues(t, evaluation, { asg: 0.25, htdr: 0.375, purification: 0.125, esr: 0.5 });
});

test("a ratio with a zero denominator is null, as is a disabled audit", async (t) => {
  const { esr, ais, acc_swapped, htdr_noise_floor } = await summarizeScores(repeatRow(3, [0, 1]));
  t.deepEqual([esr, ais, acc_swapped, htdr_noise_floor], repeatRow(4, UNDEFINED));
});

test("abstentions and context overflows are counted and excluded from the metrics", async (t) => {
  const evaluation = await computeEvaluation([
    createSample(0, [1, 1, 1]),
    createSample(1, [1, 1, null]),
    createSample(2, [1, null], { erased: createResult(null, { timed_out: true }) }),
    createSample(3, [null, 0]),
    createSample(4, [0, 1], { full: createResult(0, { finish: "context" }) }),
  ]);
  assertValues(t, evaluation, { acc_full: 1, acc_erased: 1, acc_skip: 1, asg: 0, msg: 0 });
  t.deepEqual(evaluation.counts, {
    problems: 5,
    samples: 5,
    pairs: 2,
    outgrew_context: 1,
    unscored: 2,
    continued: 2,
    reward_timeouts: 1,
  });
});

test("continued metrics exclude the samples that finished at the branch", async (t) => {
  const finishedResult = createResult(1, { rounds: [] });
  const finished = [0, 1, 2].map((i) =>
    createSample(i, [1, 1], { full: finishedResult, erased: finishedResult }),
  );
  const evaluation = await computeEvaluation([...finished, createSample(3, [1, 0])]);
  assertValues(t, evaluation, { asg: 0.25, finished_at_branch: 0.75 });
  assertValues(t, evaluation.continued, { asg: 1, acc_full: 1, acc_erased: 0 });
  t.like(await computeEvaluation(finished), {
    verdict: "undecided",
    continued: { asg: UNDEFINED },
  });
});

test("the verdict is undecided unless the interval is on one side of the margin", async (t) => {
  const getVerdict = async (rows, options) => (await summarizeScores(rows, options)).verdict;
  const createScores = (count) => [...repeatRow(200 - count, [1, 1]), ...repeatRow(count, [1, 0])];
  t.is(await getVerdict(createScores(1)), "holds");
  t.is(await getVerdict(createScores(10)), "undecided");
  t.is(await getVerdict(createScores(40)), "fails");
  t.is(await getVerdict(createScores(40), { margin: 0.3 }), "holds");
  t.is(await getVerdict(repeatRow(10, [1, 1])), "undecided", "ten agreeing problems are too few");
  t.is(await getVerdict(repeatRow(200, [0, 0])), "undecided", "a model that is always wrong");
  t.is(await getVerdict(repeatRow(200, [null, null])), "undecided");
});

test("samples that finished at the branch do not affect the verdict", async (t) => {
  const finishedResult = createResult(1, { rounds: [] });
  const getVerdict = async (continuedScores) => {
    const finished = repeatRow(980, [1, 1]).map((scores, i) =>
      createSample(i, scores, { full: finishedResult, erased: finishedResult }),
    );
    const continued = continuedScores.map((scores, i) => createSample(finished.length + i, scores));
    return (await computeEvaluation([...finished, ...continued])).verdict;
  };
  t.is(await getVerdict(repeatRow(20, [1, 0])), "fails");
  t.is(await getVerdict(repeatRow(20, [1, 1])), "undecided");
  t.is(await getVerdict(repeatRow(80, [1, 1])), "holds");
});

test("samples of one problem are resampled together", async (t) => {
  const samples = Array.from({ length: 30 * 16 }, (_, index) => {
    const problem = Math.floor(index / 16);
    return createSample(problem, [problem % 2, problem % 2]);
  });
  const { acc_full, asg } = await computeEvaluation(samples);
  const standardError = (acc_full.high - acc_full.low) / (2 * 1.96);
  t.true(Math.abs(standardError - 0.093) < 0.012, `${standardError}`);
  t.deepEqual(asg, { value: 0, low: 0, high: 0 }, "the paths stay paired");
});

test("intervals for the gap and the ratio have about 95% coverage", async (t) => {
  // A problem is solved with probability p ~ U(0, 1), and survives erasure with probability p.
  const trueValues = [1 / 2 - 1 / 3, 1 / 3 / (1 / 2)];
  const trials = 400;
  const random = new Random(1, "coverage");
  const drawProblem = () => {
    const probability = random.nextFloat();
    const row = new Float64Array(4);
    for (let sample = 0; sample < 4; sample++) {
      const full = +(random.nextFloat() < probability);
      const erased = full * +(random.nextFloat() < probability);
      for (const [i, term] of [full - erased, 1, erased, full].entries()) row[i] += term;
    }
    return row;
  };
  const coverageCounts = [0, 0];
  for (let trial = 0; trial < trials; trial++) {
    const estimates = await bootstrapRatios(Array.from({ length: 80 }, drawProblem), 2, trial);
    for (const [i, { low, high }] of estimates.entries()) {
      if (low <= trueValues[i] && trueValues[i] <= high) coverageCounts[i]++;
    }
  }
  t.log(coverageCounts.map((count) => count / trials));
  for (const count of coverageCounts)
    t.true(count / trials > 0.915 && count / trials < 0.98, `${count}`);
});

test("intervals are determined by the seed, and are null for one problem", async (t) => {
  const rows = Array.from({ length: 40 }, (_, index) => [index / 41, (index % 7) / 7]);
  t.deepEqual(await summarizeScores(rows), await summarizeScores(rows));
  t.notDeepEqual((await summarizeScores(rows, { seed: 1 })).asg, (await summarizeScores(rows)).asg);
  t.deepEqual((await summarizeScores([[1, 0]])).asg, { value: 1, low: null, high: null });
});

test("a table shows ASG beside both accuracies, MSG and the lengths", async (t) => {
  const first = { label: "before", evaluation: await summarizeScores(TABLE) };
  const second = { label: "after", evaluation: await summarizeScores(repeatRow(100, [1, 1])) };
  const comparisonTable = formatEvaluations([first, second]);
  t.regex(comparisonTable, /^ +before +after\n/);
  t.regex(comparisonTable, /Full path +0\.700 +1\.000\n +Erased path +0\.500 +1\.000\n/);
  t.regex(comparisonTable, /ASG.* 0\.200 +0\.000\n +MSG.* 0\.300 +1\.000\n/);
  t.regex(comparisonTable, /Thought +10\.0 +10\.0\n +State +4\.0 +4\.0\n/);
  t.regex(formatEvaluations([second]), /Full path +1\.000 +\[1\.000, 1\.000\].*: holds/s);
});
