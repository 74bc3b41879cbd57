import { EventEmitter, once } from "node:events";
import { join } from "node:path";
import { setImmediate } from "node:timers/promises";
import test from "ava";
import { Engine } from "../../dist/lib/engine/engine.js";
import { NativeModelRunner } from "../../dist/lib/engine/model-runner.js";
import { advantages, generate, loadModel, loadTrainer } from "../../dist/lib/index.js";
import { expectedError } from "../models/directories.js";
import { createTempDirectory } from "../support/cli.js";
import { assertClose } from "../support/numbers.js";
import { ENGINE, loadTiny, saveTinyModel } from "./models.js";

const LIMITS = { max_thought_tokens: 4, max_state_tokens: 3, max_rounds: 2 };
const getSegmentIds = ({ segments }) => segments.map(({ ids }) => ids);

test("a seeded call matches cerl generate, and unseeded calls differ", async (t) => {
  const model = await loadTiny(t, LIMITS);
  const options = { model: model.name, ...ENGINE, ...LIMITS, prompt: "w1 w2", seed: 5 };
  const [printed] = await Array.fromAsync(generate(options));
  const [first, second] = await Promise.all([model.generate("w1 w2"), model.generate("w1 w2")]);
  const seeded = await model.generate("w1 w2", { seed: 5 });
  t.deepEqual([getSegmentIds(seeded), seeded.text], [getSegmentIds(printed), printed.text]);
  t.notDeepEqual(getSegmentIds(first), getSegmentIds(second));
});

test("concurrent calls are interleaved and match sequential calls", async (t) => {
  const model = await loadTiny(t);
  const order = [];
  const readStream = async (seed) => {
    for await (const { type, reply } of model.stream("w1", { seed })) {
      order.push(type === "done" ? type : seed);
      if (reply) return getSegmentIds(reply);
    }
  };
  const concurrent = await Promise.all([0, 1, 2, 3].map(readStream));
  t.is(new Set(order.slice(0, order.indexOf("done"))).size, 4);
  for (const seed of [0, 3]) t.deepEqual(await readStream(seed), concurrent[seed]);
});

test("a later turn's log-probabilities match a forward pass over the erased history", async (t) => {
  const chat = (await loadTiny(t)).conversation();
  const first = await chat.send("w1 w2");
  const initialChat = chat.fork();
  const [thought] = (await chat.send("w3")).segments;
  const { logprobs } = await initialChat.score("w3", thought.ids.slice(0, -1));
  assertClose(t, logprobs.slice(1), thought.logprobs.slice(1, -1), 1e-4);
  const states = first.segments.filter(({ kind }) => kind === "state").flatMap(({ ids }) => ids);
  t.deepEqual(initialChat.ids.slice(0, -1), [...first.prompt_ids, ...states]);
});

test("scores differ between the full and erased contexts", async (t) => {
  const full = (await loadTiny(t)).conversation({ erase: "none" });
  await full.send("w1 w2");
  const erased = full.fork();
  erased.erase();
  const scores = await Promise.all([full, erased].map((chat) => chat.score("w3", "w4 w5")));
  t.deepEqual(scores[0].ids, [4, 5]);
  t.true(Math.abs(scores[0].logprob - scores[1].logprob) > 0.01);
});

test("advantages are standardized, and a null reward has a null advantage", (t) => {
  t.deepEqual(advantages([0.35, 0.35]), [0, 0]);
  const [high, missing, low] = advantages([1, null, 0]);
  assertClose(t, [high, low], [1, -1], 1e-3);
  t.is(missing, null);
  t.throws(() => advantages([1, Number.NaN]), expectedError(/NaN/));
});

test("a custom loop trains on examples and rewards, and saves a loadable model", async (t) => {
  const options = { ...ENGINE, ...LIMITS, learning_rate: 0.02, beta: 0 };
  const trainer = await loadTrainer({ model: await saveTinyModel(t), ...options });
  t.teardown(() => trainer.close());
  const examples = ["w7", "w8"].map((state) => ({
    prompt: "w1",
    rounds: [{ thought: "w2", state }],
  }));
  for (let step = 0; step < 50; step++) await trainer.step(examples);

  const meanRewards = [];
  for (let step = 0; step < 12; step++) {
    const rollouts = await trainer.rollout("w1", 32);
    const rewards = rollouts.map(({ answer }) => Number(answer === "w7"));
    meanRewards.push(rewards.reduce((sum, reward) => sum + reward) / rewards.length);
    const batch = advantages(rewards).map((advantage, i) => ({ ...rollouts[i], advantage }));
    const metrics = await trainer.step(batch, { learning_rate: 0.003 });
    if (step === 0) t.true(metrics.logprob_gap < 1e-4);
  }
  t.true(meanRewards[0] < 0.75 && meanRewards.at(-1) > 0.9, String(meanRewards));

  const directory = join(await createTempDirectory(t), "saved");
  await trainer.save(directory);
  const saved = await loadModel({ model: directory, ...ENGINE });
  t.teardown(() => saved.close());
  t.deepEqual(await saved.score("w1", "w2 w7"), await trainer.score("w1", "w2 w7"));
  await t.throwsAsync(trainer.save(directory), expectedError(/already contains a model/));
});

/** Trains the model to end its first turn, so that every rollout calls the environment. */
async function loadEosTrainer(t) {
  const tokenLimits = { max_thought_tokens: 0, max_state_tokens: 1, max_rounds: 2, temperature: 0 };
  const options = { ...ENGINE, ...tokenLimits, learning_rate: 0.05, beta: 0 };
  const trainer = await loadTrainer({ model: await saveTinyModel(t), ...options });
  t.teardown(() => trainer.close());
  const example = { prompt: "w1", rounds: [{ thought: "", state: "" }] };
  for (let step = 0; step < 30; step++) await trainer.step([example]);
  return trainer;
}

const SELF_CALLS = {
  generate: async (trainer) => (await trainer.generate("w1")).finish_reason === "stop",
  score: async (trainer) => (await trainer.score("w1", "w2")).logprob < 0,
  rollout: async (trainer) => (await trainer.rollout("w1", 1))[0].finish === "stop",
};
for (const [name, call] of Object.entries(SELF_CALLS)) {
  test(`an environment can call trainer.${name} reentrantly`, async (t) => {
    t.timeout(60_000);
    const trainer = await loadEosTrainer(t);
    const results = [];
    const environment = {
      async respond() {
        results.push(await call(trainer));
        return [];
      },
      fork: () => environment,
    };
    await trainer.rollout("w1", 3, { environment });
    t.deepEqual(results, [true, true, true]);
  });
}

/** Awaits `gate()` before each batch. The test must be serial. */
function gateModelRunner(t, gate) {
  const { executeModel } = NativeModelRunner.prototype;
  t.teardown(() => Object.assign(NativeModelRunner.prototype, { executeModel }));
  NativeModelRunner.prototype.executeModel = async function (batch) {
    await gate();
    return executeModel.call(this, batch);
  };
}

test.serial("an external call waits for a pending environment, and close does not", async (t) => {
  t.timeout(60_000);
  const trainer = await loadEosTrainer(t);
  const respondEvents = new EventEmitter();
  const environment = {
    respond: () => new Promise(() => respondEvents.emit("respond")),
    fork: () => environment,
  };
  void trainer.rollout("w1", 1, { environment });
  await once(respondEvents, "respond");
  let batchCount = 0;
  gateModelRunner(t, () => batchCount++);
  const sample = Engine.prototype.sample;
  t.teardown(() => Object.assign(Engine.prototype, { sample }));
  Engine.prototype.sample = function (request) {
    if (request.maxTokens > 0) respondEvents.emit("sample");
    return sample.call(this, request);
  };
  const reply = trainer.generate("w1");
  await once(respondEvents, "sample");
  // An unblocked step loop executes a batch one event loop iteration after the request.
  for (let iteration = 0; iteration < 3; iteration++) await setImmediate();
  t.is(batchCount, 0);
  await Promise.allSettled([reply, trainer.close()]);
  await t.throwsAsync(trainer.generate("w1"), expectedError(/closed/));
});

test("an invalid batch or option throws an error that names it", async (t) => {
  const model = await saveTinyModel(t);
  const trainer = await loadTrainer({ model, ...ENGINE, ...LIMITS, beta: 0 });
  t.teardown(() => trainer.close());
  const cases = [
    [() => trainer.rollout("w1", 1, { temperature: 0 }), /Unknown option: temperature/],
    [() => trainer.rollout("w1", 1, { environment: { respond() {} } }), /respond and fork/],
    [() => trainer.step([], { lr: 1 }), /Unknown option: lr/],
    [() => trainer.step({ prompt: "w1" }), /The batch/],
    [() => trainer.step([{ prompt: "w1", rounds: [{ thought: "" }] }]), /Item 0.*rounds.0.state/],
    [() => trainer.step([{ advantage: 1 }]), /Item 0.*spans/],
    [() => trainer.step([{ spans: [], advantage: Number.NaN }]), /Item 0.*advantage/],
    [() => trainer.score("w1"), /text or a list/],
    [() => trainer.generate({ raw: 5 }), /text or a list/],
  ];
  for (const [call, message] of cases) await t.throwsAsync(call, expectedError(message));
});

test.serial("when an environment fails, no rollout is left running", async (t) => {
  const trainer = await loadEosTrainer(t);
  let turnCount = 0;
  const environment = {
    respond() {
      if (++turnCount === 1) throw new Error("broken");
      return turnCount <= 3 ? [{ role: "user", content: "w1" }] : [];
    },
    fork: () => environment,
  };
  let hasFailed = false;
  gateModelRunner(t, () => setImmediate().then(() => t.false(hasFailed)));
  await t.throwsAsync(trainer.rollout("w1", 3, { environment }), { message: "broken" });
  hasFailed = true;
  // The two remaining rollouts have completed both of their turns.
  t.deepEqual([turnCount, trainer.stats.active_pages], [5, 0]);
});
