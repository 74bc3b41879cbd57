import test from "ava";
import * as fc from "fast-check";
import { MASKED, NO_PARTIAL, PAGE_TOKENS } from "../../dist/lib/addon/types.js";
import { extendContext, getTokenIds } from "../../dist/lib/engine/context.js";
import { EngineCore } from "../../dist/lib/engine/engine-core.js";
import { parseModelOutput } from "../../dist/lib/engine/model-runner.js";
import { Scheduler } from "../../dist/lib/engine/scheduler.js";
import { createContext, createRandomIds, createRequest } from "../support/engine.js";

const VOCAB_SIZE = 3;

function hashIds(ids, salt = 0) {
  return ids.reduce((sum, id) => (Math.imul(sum, 31) + id + 1) >>> 0, salt) >>> 3;
}

function sampleToken(history, seed, offset) {
  return hashIds([...history, offset], seed) % VOCAB_SIZE;
}

function splitRecords(words, size) {
  return Array.from({ length: words.length / size }, (_, index) =>
    words.slice(index * size, (index + 1) * size),
  );
}

/** A slot stores its token and a hash of its context, so invalid KV changes a sample or throws. */
class FakeModelRunner {
  slots = new Map();
  hidden = new Map();

  interrupt() {}

  async executeModel({ batch }) {
    const rows = batch.tokens.length;
    const samples = splitRecords(batch.samples, 6);
    const tokens = [...batch.tokens];
    const live = tokens.map(() => true);
    const results = [];
    for (let step = 0; step < batch.steps; step++) {
      const getSlot = (row) => batch.slots[step * rows + row];
      const order = [...tokens.keys()].filter((row) => live[row]);
      for (const row of order) this.slots.set(getSlot(row), { token: tokens[row] });
      order.sort((first, second) => batch.positions[first] - batch.positions[second]);
      for (const row of order) {
        const history = this.#attend(batch, row, batch.positions[row] + step, getSlot(row));
        this.hidden.set(Math.floor(getSlot(row) / PAGE_TOKENS), history);
      }
      for (const [index, [seed, , offset]] of samples.entries()) {
        const page =
          step === 0 ? batch.samplePages[index] : Math.floor(getSlot(index) / PAGE_TOKENS);
        const masked = step > 0 && !live[index];
        const token = masked
          ? MASKED
          : sampleToken(this.hidden.get(page), seed >>> 0, offset + step);
        results.push(token, 0);
        tokens[index] = token;
        live[index] &&=
          !batch.stopTokenIds.includes(token) && batch.slots[(step + 1) * rows + index] >= 0;
      }
      if (live.filter((entry) => !entry).length >= batch.maxMasked) break;
    }
    return parseModelOutput(Int32Array.from(results).buffer, samples.length);
  }

  #attend(batch, row, position, rowSlot) {
    const runs = splitRecords(batch.runs, 3);
    const merged = [...batch.merges.slice(batch.mergeStarts[row], batch.mergeStarts[row + 1])];
    const seen = [];
    for (const [firstRow, rows, firstRun, runCount, partial] of splitRecords(batch.items, 5)) {
      if (row < firstRow || row >= firstRow + rows) continue;
      const counted =
        partial === NO_PARTIAL ? merged.length === 0 : merged.includes(partial + row - firstRow);
      if (!counted) throw new Error("an item's result is lost");
      for (const [page, length, start] of runs.slice(firstRun, firstRun + runCount)) {
        for (let index = 0; index < length && start + index <= position; index++) {
          if (seen[start + index]) throw new Error("a key is read twice");
          seen[start + index] = this.slots.get(page * PAGE_TOKENS + index);
        }
      }
    }
    if (seen[position] !== this.slots.get(rowSlot)) throw new Error("a row does not see itself");
    let running = 0;
    return Array.from(seen, (key, index) => {
      running = (Math.imul(running, 31) + key.token + 1) >>> 0;
      if (index === position) key.context = running;
      if (key.context !== running) throw new Error("a key was computed in another context");
      return key.token;
    });
  }
}

function createScheduler(limits) {
  const attention = { itemRows: 3, items: 8, minSharedTokens: 20, maxUnsplitPages: 8 };
  const defaults = { pages: 64, maxIdlePages: 64, maxNumBatchedTokens: 24, maxNumSeqs: 6 };
  return new Scheduler({ ...defaults, contextLength: 400, attention, ...limits });
}

async function runSteps(scheduler, runner, steps = Infinity) {
  for (let count = 0; count < steps && scheduler.hasUnfinishedRequests; count++) {
    const step = scheduler.schedule();
    if (step) scheduler.updateFromOutput(step, await runner.executeModel(step));
    await Promise.resolve();
  }
}

function computeExpectedIds({ context, forced, seed, maxTokens, stopTokenIds }) {
  const ids = [...forced];
  for (let offset = 0; offset < maxTokens; offset++) {
    ids.push(sampleToken([...getTokenIds(context), ...ids], seed.low, offset));
    if (stopTokenIds.includes(ids.at(-1))) break;
  }
  return ids;
}

const pick = fc.nat(1000);
const action = fc.oneof(
  {
    weight: 5,
    arbitrary: fc.record({
      kind: fc.constant("fork"),
      pick,
      seed: fc.nat(2),
      forced: fc.nat(20),
      maxTokens: fc.integer({ min: 1, max: 40 }),
      stops: fc.boolean(),
      cut: fc.nat(3),
      priority: fc.nat(2),
    }),
  },
  {
    weight: 2,
    arbitrary: fc.record({
      kind: fc.constant("prompt"),
      pick,
      length: fc.integer({ min: 1, max: 50 }),
      seed: fc.nat(1),
    }),
  },
  { weight: 4, arbitrary: fc.record({ kind: fc.constant("run"), steps: fc.nat(12) }) },
  fc.record({ kind: fc.constantFrom("erase", "erase", "abort", "preempt"), pick }),
);

test("random forks, erasures, aborts and preemptions sample correctly and leak no page", async (t) => {
  const totals = { samples: 0, preemptions: 0 };
  const property = fc.property(
    fc.array(action, { minLength: 15, maxLength: 50 }),
    fc.record({ pages: fc.integer({ min: 18, max: 40 }), maxIdlePages: fc.nat(30) }),
    async (actions, limits) => {
      const scheduler = createScheduler(limits);
      const runner = new FakeModelRunner();
      const contexts = [createContext(createRandomIds(19, 0, VOCAB_SIZE))];
      const aborts = [];
      const checks = [];
      const addContext = (context) => context.length < 100 && contexts.push(context);
      for (const entry of actions) {
        const context = contexts[entry.pick % contexts.length];
        if (entry.kind === "prompt")
          addContext(
            extendContext(
              entry.pick % 2 ? context : createContext(),
              createRandomIds(entry.length, entry.seed, VOCAB_SIZE),
            ),
          );
        if (entry.kind === "run") await runSteps(scheduler, runner, entry.steps);
        if (entry.kind === "erase") scheduler.tree.erase(context);
        if (entry.kind === "abort") aborts[entry.pick % aborts.length]?.abort("aborted");
        if (entry.kind === "preempt") scheduler.preemptAll();
        if (entry.kind !== "fork") continue;
        aborts.push(new AbortController());
        const getCachedTokenIds = ({ ids }) =>
          entry.cut === 3 ? [...ids, 0] : ids.slice(0, ids.length - entry.cut);
        const sampleRequest = createRequest(context, {
          ...entry,
          forced: createRandomIds(entry.forced, 1, VOCAB_SIZE),
          stopTokenIds: entry.stops ? [0] : [],
          getCachedTokenIds,
          signal: aborts.at(-1).signal,
        });
        const checkSample = (sample) => {
          totals.samples++;
          addContext(extendContext(context, getCachedTokenIds(sample)));
          return String(sample.ids) === String(computeExpectedIds(sampleRequest));
        };
        checks.push(
          scheduler.addRequest(sampleRequest).then(checkSample, (error) => error === "aborted"),
        );
      }
      await runSteps(scheduler, runner);
      totals.preemptions += scheduler.counts.preemptions;
      const accounted = scheduler.tree.availablePageCount === limits.pages;
      scheduler.tree.clear();
      return (
        (await Promise.all(checks)).every(Boolean) && accounted && scheduler.tree.pool.used === 0
      );
    },
  );
  await fc.assert(property, { seed: 1, numRuns: 300 });
  t.true(totals.samples > 500 && totals.preemptions > 50, JSON.stringify(totals));
});

test("the fake runner throws on KV that was computed in another context", async (t) => {
  const scheduler = createScheduler();
  const runner = new FakeModelRunner();
  const context = createContext([1, 2, 0, 1]);
  scheduler.addRequest(createRequest(context));
  await runSteps(scheduler, runner);
  runner.slots.get(1).token = 0;
  scheduler.addRequest(createRequest(context));
  await t.throwsAsync(runSteps(scheduler, runner), { message: /another context/ });
});

test("a shared segment is computed once, and read once for all the rows under it", async (t) => {
  const scheduler = createScheduler({
    maxNumBatchedTokens: 200,
    attention: { itemRows: 8, items: 1, minSharedTokens: 20, maxUnsplitPages: 8 },
  });
  const runner = new FakeModelRunner();
  const prompt = createRandomIds(64, 1, VOCAB_SIZE);
  for (const seed of [0, 1, 2, 3])
    scheduler.addRequest(createRequest(createContext([...prompt]), { seed }));
  await runSteps(scheduler, runner, 1);
  t.is(scheduler.counts.prefillTokens, 64);
  const items = splitRecords(scheduler.schedule().batch.items, 5);
  const shapes = items.map(([, rows, , runs]) => [rows, runs]);
  t.deepEqual(shapes, [[4, 4], ...Array(4).fill([1, 1])]);
});

test("prompts with a common prefix share it up to a page boundary", async (t) => {
  const scheduler = createScheduler();
  const runner = new FakeModelRunner();
  const common = createRandomIds(40, 1, VOCAB_SIZE);
  for (const last of [0, 1]) {
    scheduler.addRequest(createRequest(createContext([...common, last]), { maxTokens: 1 }));
    await runSteps(scheduler, runner);
  }
  t.is(scheduler.counts.prefillTokens, 41 + 9);
});

test("the step loop ends a request without maxTokens at the context length", async (t) => {
  const scheduler = createScheduler({ contextLength: 30 });
  const core = new EngineCore(scheduler, new FakeModelRunner(), "fake");
  const { ids, finish } = await core.addRequest(
    createRequest(createContext([1, 2]), { maxTokens: Infinity }),
  );
  t.deepEqual([ids.length, finish], [28, "context"]);
});
