import test from "ava";
import { computeMaxBranchRound } from "../../dist/lib/algorithms/cerl.js";
import { computeMean } from "../../dist/lib/algorithms/hsco.js";
import { createObjective } from "../../dist/lib/algorithms/registry.js";
import { encodeDemonstration } from "../../dist/lib/algorithms/sft.js";
import { deriveSeed } from "../../dist/lib/common/random.js";
import { getTokenIds } from "../../dist/lib/engine/context.js";
import { packSequences } from "../../dist/lib/engine/pack.js";
import { parseTrainOptions } from "../../dist/lib/options/train.js";
import { createPrompt, getThinkTagIds } from "../../dist/lib/rollout/prompt.js";
import { RoundSampler } from "../../dist/lib/rollout/sampler.js";
import { createRoundSettings } from "../../dist/lib/rollout/settings.js";
import { computeLearningRate } from "../../dist/lib/train/schedule.js";
import { createFakeEngine, openWithTemplate } from "../api/models.js";
import { assertClose } from "../support/numbers.js";
import { createScriptedSampler } from "../support/scripted.js";
import { createSequence } from "../support/training.js";

const grader = { grade: async (_, text) => ({ score: +(text === "right"), timedOut: false }) };
const replyInOneRound = (context) => (context.endsWith("<think>") ? "h1 </think>" : "right <eos>");

function createOptions(overrides) {
  return parseTrainOptions({ model: "m", data: "d", output_dir: "o", ...overrides });
}

/** Runs the objective that `options.method` selects at step 1, where CERL branches at round 1. */
async function runObjective({ sampler }, options) {
  const objective = createObjective(options);
  const task = { problem: {}, sampler, grader, seed: deriveSeed(0), groupId: "g" };
  const group = await objective.sampleGroup({ ...task, step: 1, progress: 0 });
  return { ...group, samples: objective.computeAdvantages(group) };
}

/** Formats each sample as `context | ids`, with masked ids in brackets. */
function formatSamples({ decodeText }, samples) {
  return Promise.all(
    samples.map(async ({ context, ids, logprobs }) => {
      const words = (await decodeText(ids)).split(" ");
      const formatted = words.map((word, index) => (logprobs[index] === null ? `[${word}]` : word));
      return `${await decodeText(getTokenIds(context))} | ${formatted.join(" ")}`;
    }),
  );
}

test("CERL trains thoughts in x and states in x + H, with erased-path rewards", async (t) => {
  const thoughts = ["h1 </think>", "<eos>"];
  const states = ["a <think>", "b <think>", "<think>", "right <eos>"];
  // State a leads to a correct answer, b does not, and the empty state requires a longer thought.
  const scripted = await createScriptedSampler((context) => {
    if (context === "x <think>") return thoughts.shift() ?? "h3 h3 h3 </think>";
    if (context === "x <think> h1 </think>") return states.shift();
    if (context.endsWith("<think>")) return "h2 </think>";
    return context.startsWith("x b") ? "wrong <eos>" : "right <eos>";
  });
  const { samples } = await runObjective(scripted, createOptions({ num_generations: 2 }));
  t.deepEqual(await formatSamples(scripted, samples), [
    "x | [<think>] h1 </think>",
    "x <think> h1 </think> | a <think>",
    "x <think> h1 </think> | b <think>",
    "x <think> h1 </think> | <think>",
    "x <think> h1 </think> | right <eos>",
    "x | [<think>] <eos>",
  ]);
  const rewards = samples.map(({ reward }) => reward);
  assertClose(t, rewards, [0.7, 0.975, 0, 0.85, 0.975, 0], 1e-12);
  const groupIds = samples.map(({ group }) => group);
  t.deepEqual(groupIds, ["g", "g/0", "g/0", "g/0", "g/0", "g"]);
  const full = scripted.calls.filter((call) => /h1 <\/think>.* <think>$/.test(call));
  t.deepEqual(full, ["x <think> h1 </think> a <think>"]);
});

test("acc_full and acc_erased give every state equal weight", async (t) => {
  const computeAccuracies = async (overrides) => {
    const states = ["a <think>", "b <think>", "c <think>", "wrong <eos>"];
    // On the erased path only state a leads to a correct answer. The last state ends the rollout.
    const getReply = (context) => {
      if (context === "x <think>") return "h1 </think>";
      if (context === "x <think> h1 </think>") return states.shift();
      if (context.endsWith("<think>")) return "h2 </think>";
      return /h1|^x a/.test(context) ? "right <eos>" : "wrong <eos>";
    };
    const scripted = await createScriptedSampler(getReply, (encodeText) => ({
      skipStates: [encodeText(";")],
    }));
    const options = createOptions({ num_generations: 1, ...overrides });
    const { metricValues } = await runObjective(scripted, options);
    return [computeMean(metricValues.acc_full), computeMean(metricValues.acc_erased)];
  };
  t.deepEqual(await computeAccuracies({}), [3 / 4, 1 / 4]);
  t.deepEqual(await computeAccuracies({ monitor_continuations: 2, num_continuations: 4 }), [
    3 / 4,
    1 / 4,
  ]);
  t.deepEqual(await computeAccuracies({ postponement_reference: "shortest" }), [null, 1 / 4]);
});

test("sampled token ids are trained without being decoded and re-encoded", async (t) => {
  const model = await openWithTemplate(t);
  const { think, endThink } = getThinkTagIds(model);
  const [a, b] = ["a", "b"].map((letter) => model.tokenizer.tokenToId(letter));
  t.is((await model.tokenizer.encodeText("ab")).length, 1);
  const thought = [a, b, endThink];
  const script = [thought, [a, b, think], thought, [a, b, model.stopTokenIds[0]]];
  const options = createOptions({ method: "grpo", num_generations: 1, erase: "exact" });
  const settings = await createRoundSettings(model, options, "always");
  const prompt = await createPrompt(model, [b]);
  const sampler = new RoundSampler(createFakeEngine(model, script), settings, prompt);
  const { samples } = await runObjective({ sampler }, options);

  const sequences = samples.map(({ context, ids, logprobs }) =>
    createSequence(context, ids, { logprobs }),
  );
  const [{ batch }] = packSequences(sequences, { microBatchRows: 100, maxPassRows: 100 });
  const round = [think, ...thought, a, b];
  const [first, erased] = [round, [a, b, ...round]].sort((x, y) => x[0] - y[0]);
  t.deepEqual([...batch.tokens], [b, ...first, ...erased]);
});

test("acc_skip is empty when the branch round is the last round", async (t) => {
  const options = createOptions({ monitor_continuations: 1 });
  const getSkipScores = async (maxRounds) => {
    const scripted = await createScriptedSampler(replyInOneRound, { maxRounds });
    return (await runObjective(scripted, options)).metricValues.acc_skip;
  };
  t.deepEqual(await getSkipScores(2), [1]);
  t.deepEqual(await getSkipScores(1), []);
});

test("GRPO trains each segment in its sampling context with its rollout's advantage", async (t) => {
  const answers = ["right <eos>", "wrong <eos>"];
  const scripted = await createScriptedSampler((context) => {
    if (context.endsWith("<think>")) return context.includes("a") ? "h2 </think>" : "h1 </think>";
    return context.includes("h2") ? answers.shift() : "a <think>";
  });
  const options = createOptions({ method: "grpo", num_generations: 2, erase: "exact" });
  const { samples } = await runObjective(scripted, options);
  t.deepEqual((await formatSamples(scripted, samples)).slice(2, 4), [
    "x a | [<think>] h2 </think>",
    "x a <think> h2 </think> | right <eos>",
  ]);
  const advantages = samples.map(({ advantage }) => Math.round(advantage));
  t.deepEqual(advantages, [1, 1, 1, 1, -1, -1, -1, -1]);
});

test("a demonstration is trained on both paths, and replay omits non-final states", async (t) => {
  const scripted = await createScriptedSampler(() => "");
  const rounds = [
    { thought: "h1", state: "a" },
    { thought: "h2", state: "right" },
  ];
  const problem = { sourceLocation: "p", messages: [{ role: "user", content: "x" }], rounds };
  const encodeSamples = async (row, use) =>
    formatSamples(scripted, await encodeDemonstration(scripted.model, row, use));
  const erased = ["x a | [<think>] h2 </think>", "x a <think> h2 </think> | right <eos>"];
  const full = erased.map((line) => line.replace("x a", "x <think> h1 </think> a"));
  const thought = "x | [<think>] h1 </think>";
  t.deepEqual(await encodeSamples(problem, "sft"), [
    thought,
    "x <think> h1 </think> | a <think>",
    ...erased,
    ...full,
  ]);
  t.deepEqual(await encodeSamples(problem, "replay"), [thought, ...erased, ...full]);
  t.deepEqual(await encodeSamples({ ...problem, erasedRounds: 1 }, "sft"), erased);
});

for (const method of ["cerl", "grpo"]) {
  test(`${method}: computeAdvantages is repeatable and samples nothing`, async (t) => {
    const scripted = await createScriptedSampler(replyInOneRound);
    const options = createOptions({ method });
    const { samples, ...group } = await runObjective(scripted, options);
    const callCount = scripted.calls.length;
    t.not(samples.length, 0);
    t.deepEqual(createObjective(options).computeAdvantages(group), samples);
    t.is(scripted.calls.length, callCount);
  });
}

test("the learning rate warms up, stays constant and decays over lr_decay_share", (t) => {
  const options = {
    learning_rate: 2,
    warmup_steps: 4,
    lr_decay_share: 0.4,
    lr_scheduler_type: "linear",
  };
  const computeRate = (step, overrides) =>
    computeLearningRate({ ...options, ...overrides }, step, (step - 1) / 100);
  const rates = [1, 4, 61, 81, 100].map((step) => computeRate(step));
  assertClose(t, rates, [0.5, 2, 2, 1, 0.05], 1e-12);
  assertClose(t, [computeRate(91, { lr_scheduler_type: "cosine" })], [1 - Math.SQRT1_2], 1e-12);
});

test("the maximum branch round grows from 1 to the last round", (t) => {
  const rounds = [0, 0.4, 0.7, 1, 2].map((progress) => computeMaxBranchRound(4, progress));
  t.deepEqual(rounds, [1, 2, 3, 4, 4]);
});

test("explicit options override a preset, and penalties that can invert rewards throw", (t) => {
  t.like(createOptions({ preset: "paper", num_states: 2 }), {
    num_states: 2,
    num_continuations: 4,
    replay_size: 0,
  });
  t.throws(() => createOptions({ length_penalty: 0.8 }), {
    message: /could rank below an incorrect one/,
  });
});
