import test from "ava";
import { runProtocol } from "../../dist/lib/eval/protocol.js";
import { createRoundSettings } from "../../dist/lib/rollout/settings.js";
import { createTinyModel, openEngine } from "../support/engine.js";
import { createScriptedSampler } from "../support/scripted.js";

const OPTIONS = { seed: 0, num_samples: 1, branch_round: 1, margin: 0.05, audits: true };

function createProblems(prompts) {
  const commonFields = { messages: [], verifier: "exact", row: {} };
  return prompts.map((promptIds, index) => ({
    ...commonFields,
    sourceLocation: `test:${index + 1}`,
    promptIds,
  }));
}

function createGrader(score) {
  return {
    grade: async (_, text) => ({ score: await score(text), extracted: null, timedOut: false }),
  };
}

async function runEvaluation({ engine, settings }, problems, grader, options) {
  const samples = [];
  const onSample = (sample) => void samples.push(sample);
  const merged = { ...OPTIONS, ...options };
  const evaluation = await runProtocol(engine, problems, grader, settings, merged, { onSample });
  return { evaluation, samples };
}

/** `script` maps each context to its continuation. Any other context throws. */
async function runScript(script, prompts, options = {}, settings = {}) {
  const getContinuation = (context) => script[context] ?? throwUnscripted(context);
  const { sampler, encodeText, calls } = await createScriptedSampler(getContinuation, settings);
  const engine = { ...sampler.engine, clearCache: async () => {} };
  const grader = createGrader((text) => +text.endsWith("right"));
  const problems = createProblems(prompts.map(encodeText));
  const fixture = { engine, settings: sampler.settings };
  return { calls, ...(await runEvaluation(fixture, problems, grader, options)) };
}

function throwUnscripted(context) {
  throw new Error(`Unexpected context: ${context}`);
}

/** The script of a final round with thought h2 and state `answer`. */
function scriptAnswer(context, answer) {
  return {
    [`${context} <think>`]: "h2 </think>",
    [`${context} <think> h2 </think>`]: `${answer} <eos>`,
  };
}

function scriptRound(context, state) {
  return {
    [`${context} <think>`]: "h1 </think>",
    [`${context} <think> h1 </think>`]: `${state} <think>`,
  };
}

test("path contexts are x H A, x A, the empty state and another problem's state", async (t) => {
  const script = {
    ...scriptRound("x", "a"),
    ...scriptAnswer("x <think> h1 </think> a", "right"),
    ...scriptAnswer("x a", "wrong"),
    ...scriptAnswer("x ;", "wrong"),
    ...scriptAnswer("x b", "right"),
    ...scriptRound("c", "b"),
    ...scriptAnswer("c <think> h1 </think> b", "right"),
    ...scriptAnswer("c b", "right"),
    ...scriptAnswer("c ;", "wrong"),
    ...scriptAnswer("c a", "wrong"),
  };
  const settings = (encodeText) => ({ skipStates: [encodeText(";"), [], []] });
  const { samples, calls, evaluation } = await runScript(script, ["x", "c"], {}, settings);
  t.deepEqual([...new Set(calls)].sort(), Object.keys(script).sort());
  t.is(calls.filter((call) => call === "x <think>").length, 1, "all paths share one thought");
  const getScores = ({ full, erased, skip, swapped }) =>
    [full, erased, skip, swapped].map(({ score }) => score);
  t.deepEqual(samples.map(getScores), [
    [1, 0, 0, 1],
    [1, 1, 0, 0],
  ]);
  t.like(samples[0], {
    prompt: "x",
    branch: { round: 1, thought: "h1", state: "a", skip_state: ";" },
    erased: { rounds: [{ thought: "h2", state: "wrong" }] },
  });
  t.like(evaluation, { asg: { value: 0.5 }, msg: { value: 0.5 } });
});

test("a later branch follows an erased prefix, and skips only that round", async (t) => {
  const script = {
    ...scriptRound("x", "a"),
    ...scriptRound("x a", "b"),
    ...scriptAnswer("x a <think> h1 </think> b", "right"),
    ...scriptAnswer("x a b", "right"),
    ...scriptAnswer("x a ;", "wrong"),
  };
  const settings = (encodeText) => ({ skipStates: [[], encodeText(";"), []] });
  const options = { branch_round: 2, audits: false };
  const { samples, calls } = await runScript(script, ["x"], options, settings);
  t.deepEqual(calls.toSorted(), Object.keys(script).toSorted());
  t.like(samples[0], { prefix: [{ thought: "h1", state: "a" }], branch: { round: 2, state: "b" } });
});

test("a rollout that ends before the chosen round branches at its last", async (t) => {
  const script = { ...scriptAnswer("x", "right"), ...scriptAnswer("x ;", "wrong") };
  const settings = (encodeText) => ({ skipStates: [encodeText(";"), [], []] });
  const { evaluation, samples } = await runScript(script, ["x"], { branch_round: 3 }, settings);
  t.is(samples[0].branch.round, 1);
  t.like(evaluation, {
    acc_erased: { value: 1 },
    msg: { value: 1 },
    finished_at_branch: { value: 1 },
    verdict: "undecided",
  });
});

test("MSG is null if the branch is in the last allowed round", async (t) => {
  const { evaluation } = await runScript(scriptAnswer("x", "right"), ["x"], {}, { maxRounds: 1 });
  t.like(evaluation, { acc_erased: { value: 1 }, msg: { value: null } });
});

test("branch_round greater than max_rounds throws", async (t) => {
  await t.throwsAsync(runScript({}, ["x"], { branch_round: 4 }), { message: /at most 3 rounds/ });
});

const SAMPLING = { temperature: 1, top_k: 0, top_p: 1, max_thought_tokens: 4, max_state_tokens: 6 };
const PROBLEMS = createProblems(Array.from({ length: 40 }, (_, i) => [i % 4, (i >> 2) % 4]));
const PARITY = createGrader((text) => text.length % 2);

/** A small vocabulary makes tags frequent. With `attention` 0, only the last token matters. */
async function openTinyEngine(t, attention, config) {
  const model = await createTinyModel({
    config,
    words: ["a", "bb", "c", "dd", "e", "ff", "g"],
    deviation: (name, [, inputs]) =>
      (name.includes("o_proj") ? attention : name.includes("lm_head") ? 0.4 : 1.2) /
      Math.sqrt(inputs),
  });
  const engine = await openEngine(t, model, { optimizer: false });
  return { engine, settings: await createRoundSettings(model, SAMPLING, "always") };
}

test("without attention HTDR is 0, although the noise floor is positive", async (t) => {
  const evaluateWithAttention = async (attention) => {
    const fixture = await openTinyEngine(t, attention);
    return (await runEvaluation(fixture, PROBLEMS, PARITY, { num_samples: 16 })).evaluation;
  };
  const noAttention = await evaluateWithAttention(0);
  t.deepEqual(noAttention.htdr, { value: 0, low: 0, high: 0 });
  t.is(noAttention.purification.value, 0);
  t.true(noAttention.htdr_noise_floor.value > 0);
  t.is(noAttention.htdr_independent.value, noAttention.htdr_noise_floor.value);
  t.true((await evaluateWithAttention(3)).htdr.value > 0, "with attention, HTDR is positive");
});

test("results are independent of grader latency, and all pages are freed", async (t) => {
  const fixture = await openTinyEngine(t, 3);
  const delayed = createGrader(async (text) => {
    await new Promise((resolve) => setTimeout(resolve, text.length % 7));
    return text.length % 2;
  });
  const first = await runEvaluation(fixture, PROBLEMS, PARITY, { num_samples: 4 });
  t.deepEqual(await runEvaluation(fixture, PROBLEMS, delayed, { num_samples: 4 }), first);
  const reseeded = await runEvaluation(fixture, PROBLEMS, delayed, { num_samples: 4, seed: 1 });
  t.notDeepEqual(reseeded, first);
  t.true(new Set(first.samples.slice(0, 4).map(({ branch }) => branch.thought)).size > 1);
  t.is(fixture.engine.stats.usedPages, 0);
});

test("a full path that exceeds the context length is excluded and counted", async (t) => {
  const fixture = await openTinyEngine(t, 3, { max_position_embeddings: 16 });
  const { evaluation, samples } = await runEvaluation(fixture, PROBLEMS, PARITY, {
    num_samples: 4,
  });
  const overflowCount = samples.filter(({ full }) => full.finish === "context").length;
  t.true(overflowCount > 0);
  const pairs = 160 - overflowCount;
  t.like(evaluation.counts, { samples: 160, outgrew_context: overflowCount, pairs });
});
