import test from "ava";
import { scoreSequences } from "../../dist/lib/engine/passes.js";
import {
  createContext,
  createRandomIds,
  createRequest,
  createTinyModel,
  openEngine,
} from "../support/engine.js";
import { assertClose } from "../support/numbers.js";

const CONTEXT = createContext(createRandomIds(5, 1));

async function scoreVocabulary(engine, temperature) {
  const inputs = Array.from({ length: engine.tokenizerSize }, (_, id) => ({
    context: CONTEXT,
    ids: [id],
  }));
  return (await scoreSequences(engine, inputs, temperature)).flat();
}

function drawSamples(engine, count, settings) {
  const drawSample = (_, seed) =>
    engine.sample(createRequest(CONTEXT, { seed, maxTokens: 1, ...settings }));
  return Promise.all(Array.from({ length: count }, drawSample));
}

function rankTokens(logprobs) {
  return [...logprobs.keys()].sort((first, second) => logprobs[second] - logprobs[first]);
}

function getDistinctIds(samples) {
  return [...new Set(samples.map((sample) => sample.ids[0]))].sort();
}

test.serial("token frequencies match their probabilities", async (t) => {
  const engine = await openEngine(t);
  const sampleCount = 1500;
  const samples = await drawSamples(engine, sampleCount, { temperature: 1.5 });
  const computeChiSquare = (logprobs) =>
    logprobs.reduce((sum, logprob, id) => {
      const expected = sampleCount * Math.exp(logprob);
      const observed = samples.filter((sample) => sample.ids[0] === id).length;
      return sum + (observed - expected) ** 2 / expected;
    }, 0);
  const criticalValue = 61.1; // p = 0.001 at 31 degrees of freedom.
  t.true(computeChiSquare(await scoreVocabulary(engine, 1.5)) < criticalValue);
  t.true(computeChiSquare(await scoreVocabulary(engine, 1)) > criticalValue);
});

test.serial("top-k then top-p filter tokens without changing log-probabilities", async (t) => {
  const engine = await openEngine(t);
  const logprobs = await scoreVocabulary(engine, 2);
  const order = rankTokens(logprobs);
  const computeTopMass = (count) =>
    order.slice(0, count).reduce((sum, id) => sum + Math.exp(logprobs[id]), 0);
  const cases = [
    [{ topK: 3 }, 3],
    [{ topP: (computeTopMass(3) + computeTopMass(4)) / 2 }, 4],
    [{ topK: 8, topP: (computeTopMass(1) + computeTopMass(2)) / 2 / computeTopMass(8) }, 2],
  ];
  for (const [settings, expectedCount] of cases) {
    const samples = await drawSamples(engine, 64, { temperature: 2, ...settings });
    t.deepEqual(getDistinctIds(samples), order.slice(0, expectedCount).sort());
    const expected = samples.map((sample) => logprobs[sample.ids[0]]);
    const actual = samples.map((sample) => sample.logprobs[0]);
    assertClose(t, actual, expected, 1e-4);
  }
});

test.serial("seeded samples are distinct, and independent of the batch", async (t) => {
  const engine = await openEngine(t);
  const ids = (await drawSamples(engine, 8, { maxTokens: 12 })).map((sample) => sample.ids);
  t.is(new Set(ids.map(String)).size, 8);
  for (const seed of [7, 2]) {
    t.deepEqual(
      (await engine.sample(createRequest(CONTEXT, { seed, maxTokens: 12 }))).ids,
      ids[seed],
    );
  }
});

test.serial("vocabulary padding is never sampled and has probability 0", async (t) => {
  const engine = await openEngine(t, await createTinyModel({ config: { vocab_size: 100 } }));
  t.is(engine.tokenizerSize, 32);
  const samples = await drawSamples(engine, 64, { temperature: 50 });
  t.true(Math.max(...getDistinctIds(samples)) < 32);
  const total = (await scoreVocabulary(engine, 1)).reduce(
    (sum, logprob) => sum + Math.exp(logprob),
    0,
  );
  assertClose(t, [total], [1], 1e-5);
});

test.serial("a stop token ends only the request that lists it", async (t) => {
  const engine = await openEngine(t);
  const { ids } = await engine.sample(createRequest(CONTEXT, { maxTokens: 12 }));
  const stopId = ids[6];
  const [stopped, unstopped] = await Promise.all([
    engine.sample(
      createRequest(CONTEXT, {
        maxTokens: 12,
        stopTokenIds: [31, stopId].filter((id) => id === stopId || !ids.includes(id)),
      }),
    ),
    engine.sample(createRequest(CONTEXT, { maxTokens: 12 })),
  ]);
  t.like(stopped, { ids: ids.slice(0, ids.indexOf(stopId) + 1), finish: "stop" });
  t.like(unstopped, { ids, finish: "length" });
});
