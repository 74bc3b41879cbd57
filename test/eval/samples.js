import { MetricAccumulator } from "../../dist/lib/eval/evaluation.js";

export function createResult(score, overrides = {}) {
  return {
    rounds: [{ thought: "later", state: "answer" }],
    thought_tokens: 1,
    state_tokens: 1,
    finish: "stop",
    score,
    extracted: null,
    timed_out: false,
    ...overrides,
  };
}

/** Creates a samples.jsonl record with the given full, erased and skip scores. */
export function createSample(problem, [full, erased, skip = 0], { branch, ...overrides } = {}) {
  return {
    problem,
    sample: 0,
    origin: `test.jsonl:${problem + 1}`,
    prompt: `question ${problem}`,
    answer: "answer",
    prefix: [],
    branch: {
      thought: "thought",
      state: "state",
      round: 1,
      thought_tokens: 10,
      state_tokens: 4,
      state_ngrams: 1,
      shared_ngrams: 0,
      skip_state: "",
      ...branch,
    },
    full: createResult(full),
    erased: createResult(erased),
    skip: createResult(skip),
    ...overrides,
  };
}

export function computeEvaluation(samples, options = {}) {
  const accumulator = new MetricAccumulator();
  for (const sample of samples) accumulator.add(sample);
  return accumulator.computeEvaluation({ seed: 0, margin: 0.05, branch_round: 1, ...options });
}

/** Each row of scores is one problem. */
export function summarizeScores(rows, options) {
  const samples = rows.map((scores, problem) => createSample(problem, scores));
  return computeEvaluation(samples, options);
}

export const repeatRow = (count, row) => Array(count).fill(row);
