import test from "ava";
import { deriveSeed } from "../../dist/lib/common/random.js";
import { extendContext, getTokenIds } from "../../dist/lib/engine/context.js";
import { scoreSequences } from "../../dist/lib/engine/passes.js";
import { createPrompt } from "../../dist/lib/rollout/prompt.js";
import { RoundSampler } from "../../dist/lib/rollout/sampler.js";
import { commit, getSpans } from "../../dist/lib/rollout/trace.js";
import {
  createContext,
  createRandomIds,
  createRequest,
  createTinyModel,
  openEngine,
  WORDS,
} from "../support/engine.js";
import { assertClose, computeMaxDifference } from "../support/numbers.js";
import { createSample, createTrainer } from "../support/training.js";

const TOLERANCE = 1e-4;
const TEMPERATURE = 0.8;

/** A large vocabulary makes tags rare, so spans reach their limits and cross page boundaries. */
async function createSampler(t, limits) {
  const words = [...WORDS, ...Array.from({ length: 400 }, (_, index) => `x${index}`)];
  const engine = await openEngine(t, await createTinyModel({ words }));
  const sampling = { temperature: TEMPERATURE, topK: 0, topP: 1 };
  const prompt = await createPrompt(engine.model, createRandomIds(21, 1));
  return new RoundSampler(engine, { sampling, skipStates: [], ...limits }, prompt);
}

async function assertMatchesUncachedPass(t, engine, context, { actions, logprobs }) {
  const [expected] = await scoreSequences(
    engine,
    [{ context: createContext(context), ids: actions }],
    TEMPERATURE,
  );
  const isSampled = (_, index) => logprobs[index] !== null;
  assertClose(t, logprobs.filter(isSampled), expected.filter(isSampled), TOLERANCE);
}

for (const erase of [true, false]) {
  const contextName = erase ? "x and the states" : "the full path";
  test.serial(
    `with erase ${erase}, each round matches an uncached pass over ${contextName}`,
    async (t) => {
      const sampler = await createSampler(t, {
        maxThoughtTokens: 19,
        maxStateTokens: 7,
        maxRounds: 5,
      });
      const traces = await Promise.all(
        [0, 1, 2].map((seed) => sampler.follow(sampler.start(erase), deriveSeed(seed))),
      );
      t.true(traces.some((trace) => trace.rounds.length === 5));
      for (const { rounds } of traces) {
        let retained = getTokenIds(sampler.prompt.context);
        for (const { thought, state } of rounds.filter((round) => round.state)) {
          await assertMatchesUncachedPass(t, sampler.engine, retained, thought);
          await assertMatchesUncachedPass(t, sampler.engine, [...retained, ...thought.ids], state);
          retained = [...retained, ...(erase ? [] : thought.ids), ...state.ids];
        }
      }
    },
  );
}

test.serial("erasing twice leaves a forked full-path sibling unchanged", async (t) => {
  const sampler = await createSampler(t, {
    maxThoughtTokens: 30,
    maxStateTokens: 18,
    maxRounds: 3,
  });
  const start = sampler.start(false);
  const { state } = await sampler.sampleRound(start, deriveSeed(1));
  const sampleFullPath = () => sampler.follow(commit(start, state), deriveSeed(2));
  const sequential = getSpans((await sampleFullPath()).rounds);
  const [erased, concurrent] = await Promise.all([
    sampler.follow(commit({ ...start, erase: true }, state), deriveSeed(2)),
    sampleFullPath(),
  ]);
  const getLogprobs = (spans) =>
    spans.flatMap((span) => span.logprobs).filter((logprob) => logprob !== null);
  t.deepEqual(
    getSpans(concurrent.rounds).map((span) => span.ids),
    sequential.map((span) => span.ids),
  );
  assertClose(t, getLogprobs(getSpans(concurrent.rounds)), getLogprobs(sequential), TOLERANCE);
  t.true(
    computeMaxDifference(
      getLogprobs(getSpans(erased.rounds)).slice(0, 5),
      getLogprobs(sequential).slice(0, 5),
    ) > 0.01,
  );
});

test.serial("sampling after an erasure is independent of the erased thought", async (t) => {
  const engine = await openEngine(t);
  const prompt = createContext(createRandomIds(13, 1));
  const state = createRandomIds(20, 2);
  const sampleAfterErasure = async (thought) => {
    await engine.clearCache();
    const thoughtContext = extendContext(prompt, thought);
    await engine.sample(
      createRequest(thoughtContext, {
        forced: state,
        maxTokens: 1,
        getCachedTokenIds: () => state,
      }),
    );
    engine.erase(thoughtContext);
    t.is(engine.stats.usedPages, 1);
    const before = engine.stats.prefillTokens;
    const sample = await engine.sample(createRequest(extendContext(prompt, state)));
    t.is(engine.stats.prefillTokens - before, state.length);
    return sample;
  };
  const erased = await sampleAfterErasure(createRandomIds(5, 3));
  t.deepEqual(erased, await sampleAfterErasure(createRandomIds(70, 4)));

  const context = extendContext(extendContext(prompt, createRandomIds(5, 3)), state);
  const retained = await engine.sample(createRequest(context));
  t.true(Math.abs(retained.logprobs[0] - erased.logprobs[0]) > 0.01);
});

test.serial("an update invalidates the KV cache", async (t) => {
  const engine = await openEngine(t);
  const context = createContext(createRandomIds(40, 1));
  const before = await engine.sample(createRequest(context));
  await createTrainer(engine).trainStep([createSample(context, createRandomIds(10, 2))], 0.05);
  const after = await engine.sample(createRequest(context));
  const reopened = await openEngine(t, { ...engine.model, tensors: engine.getTensors("weights") });
  t.deepEqual(after, await reopened.sample(createRequest(context)));
  t.notDeepEqual(after.logprobs, before.logprobs);
});

test.serial("preempted requests sample the same ids as with a large KV cache", async (t) => {
  const sampleWithPlan = async (plan) => {
    const engine = await openEngine(t, undefined, { plan });
    const samples = await Promise.all(
      [0, 1, 2, 3].map((seed) =>
        engine.sample(
          createRequest(createContext(createRandomIds(12, seed)), { seed, maxTokens: 60 }),
        ),
      ),
    );
    await engine.clearCache();
    t.is(engine.stats.usedPages, 0);
    return { engine, ids: samples.map((sample) => sample.ids) };
  };
  const smallCache = await sampleWithPlan({ pages: 10 });
  t.true(smallCache.engine.stats.preemptions > 0);
  t.deepEqual(smallCache.ids, (await sampleWithPlan({})).ids);
  const tooLong = smallCache.engine.sample(createRequest(createContext([1]), { maxTokens: 500 }));
  await t.throwsAsync(tooLong, { message: /exceed the KV cache of 160 tokens/ });
});

test.serial("shared segments, chunked prefill and split KV match an uncached pass", async (t) => {
  const engine = await openEngine(t);
  const prompt = createContext(createRandomIds(300, 1));
  const contexts = [0, 1, 2].flatMap((i) => {
    const thought = extendContext(prompt, createRandomIds(50 + i, 10 + i));
    return [0, 1, 2].map((j) => extendContext(thought, createRandomIds(7 * j, 20 + j)));
  });
  const samples = await Promise.all(
    contexts.map((context, seed) =>
      engine.sample(createRequest(context, { seed, maxTokens: 5 + 2 * seed })),
    ),
  );
  const expected = await scoreSequences(
    engine,
    samples.map(({ ids }, index) => ({ context: contexts[index], ids })),
  );
  const actual = samples.flatMap((sample) => sample.logprobs);
  assertClose(t, actual, expected.flat(), TOLERANCE);
});
