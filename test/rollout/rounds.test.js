import test from "ava";
import { deriveSeed } from "../../dist/lib/common/random.js";
import { getTokenIds } from "../../dist/lib/engine/context.js";
import { createPrompt } from "../../dist/lib/rollout/prompt.js";
import { decodeAnswer } from "../../dist/lib/rollout/trace.js";
import { createScriptedSampler } from "../support/scripted.js";

async function runScript(replies, { erase = true, settings, model } = {}) {
  const scripted = await createScriptedSampler(() => replies.shift(), settings, model);
  const trace = await scripted.sampler.follow(scripted.sampler.start(erase), deriveSeed(0));
  return { ...scripted, ...trace, answer: await decodeAnswer(scripted.model, trace) };
}

const createTwoRoundScript = () => ["h1 </think>", "a b <think>", "h2 </think>", "right <eos>"];

test("on the erased path a thought follows only x and the states", async (t) => {
  const { calls, answer, erased } = await runScript(createTwoRoundScript());
  t.deepEqual(calls, [
    "x <think>",
    "x <think> h1 </think>",
    "x a b <think>",
    "x a b <think> h2 </think>",
  ]);
  t.is(answer, "right");
  t.is(erased.length, 2);
});

test("the full path retains thoughts", async (t) => {
  const { calls, erased } = await runScript(createTwoRoundScript(), { erase: false });
  t.is(calls[3], "x <think> h1 </think> a b <think> h2 </think>");
  t.is(erased.length, 0);
});

test("the token that ends a state is its last action, and only a stop token is in its ids", async (t) => {
  const { rounds, decodeText } = await runScript(createTwoRoundScript());
  const [first, last] = rounds.map((round) => round.state);
  t.deepEqual(await Promise.all([first.ids, first.actions, last.ids].map(decodeText)), [
    "a b",
    "a b <think>",
    "right <eos>",
  ]);
  t.deepEqual([first.logprobs, first.tokens, last.tokens], [[-1, -1, -1], 2, 1]);
  t.deepEqual(rounds[0].thought.logprobs, [null, -1, -1]);
});

test("a token limit excludes tags and forces the next tag, which is not trained", async (t) => {
  const longReplies = ["h1 h1 h1 h1 h1 </think>", "a a a a a <eos>", "h2 </think>", "right <eos>"];
  const { rounds, calls } = await runScript(longReplies);
  t.is(calls[1], "x <think> h1 h1 h1 h1 </think>");
  t.is(calls[2], "x a a a a <think>");
  t.deepEqual(rounds[0].thought.logprobs, [null, -1, -1, -1, -1, null]);
  t.deepEqual([rounds[0].thought.tokens, rounds[0].state.tokens], [4, 4]);
});

test("a stop in a thought, an unexpected tag or the round limit yields no answer", async (t) => {
  const cases = [
    [["right <eos>"], "malformed"],
    [["h1 <think>"], "malformed"],
    [["h1 </think>", "right </think>"], "malformed"],
    [Array(3).fill(["h1 </think>", "right <think>"]).flat(), "rounds"],
  ];
  for (const [replies, finish] of cases)
    t.like(await runScript(replies), { finish, answer: undefined });
});

test("a model without tags samples a single state", async (t) => {
  const { calls, answer, rounds } = await runScript(["right <eos>"], { model: { tags: false } });
  t.deepEqual([calls, answer, rounds[0].thought], [["x"], "right", undefined]);
});

test("the scaffold forces a state prefix after a truncated thought, or an answer prefix", async (t) => {
  const settings = (encodeText) => ({
    maxRounds: 2,
    scaffold: { statePrefixIds: encodeText("notes"), answerPrefixIds: encodeText("answer") },
  });
  const { calls, finish } = await runScript(
    ["h1 h1 h1 h1", "a <eos>", "h2 h2 h2 h2", "right <eos>"],
    {
      settings,
    },
  );
  t.is(calls[3], "x notes a <think> h2 h2 h2 h2 </think> answer");
  t.is(finish, "stop");
});

test("a prefix that finishes early branches at its last round", async (t) => {
  const replies = createTwoRoundScript();
  const { sampler, decodeText } = await createScriptedSampler(() => replies.shift());
  const { path, rounds } = await sampler.samplePrefix(3, deriveSeed(0));
  t.deepEqual(
    [path.round, await decodeText(getTokenIds(path.context)), rounds.length],
    [2, "x a b", 1],
  );
});

test("a template's trailing <think> becomes the thought prefix", async (t) => {
  const words = ["x", "<think>", "</think>", "\n"];
  const tokenizer = {
    tokenToId: (word) => words.indexOf(word),
    decode: async (ids) => ids.map((id) => words[id]).join(""),
  };
  const splitPrompt = async (ids) => {
    const prompt = await createPrompt({ tokenizer, architecture: { contextLength: 99 } }, ids);
    return [getTokenIds(prompt.context), prompt.thoughtPrefixIds];
  };
  t.deepEqual(await splitPrompt([0, 1, 3]), [[0], [1, 3]]);
  t.deepEqual(await splitPrompt([0, 1, 3, 2]), [[0, 1, 3, 2], [1]]);
});
