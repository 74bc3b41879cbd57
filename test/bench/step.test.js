import test from "ava";
import { createFixedStep } from "../../dist/lib/bench/fixed-step.js";
import { benchStep } from "../../dist/lib/bench/step.js";
import { formatStep } from "../../dist/lib/bench/tables.js";
import { openEngine, readBuffer } from "../support/engine.js";
import { createTinyModelOptions, LIMITS } from "./model-options.js";

const SIZES = {
  prompts: 2,
  prompt_tokens: 20,
  thoughts: 3,
  thought_tokens: 25,
  states: 2,
  state_tokens: 6,
  continuation_tokens: 15,
};
const TRAINED_TOKENS = 6 * 25 + 12 * 6;

test.serial("every length is fixed, although the model often samples a stop token", async (t) => {
  const benchmark = await benchStep({ ...(await createTinyModelOptions(t)), ...LIMITS, ...SIZES });
  const [reference, defaultStep] = benchmark.results;
  t.like(reference, { tokens: TRAINED_TOKENS + (12 + 12) * 15, trained_tokens: TRAINED_TOKENS });
  t.like(defaultStep, { tokens: TRAINED_TOKENS + (12 + 6) * 15, trained_tokens: TRAINED_TOKENS });
  for (const { time } of benchmark.results) {
    const phaseSeconds = Object.values(time);
    t.true(phaseSeconds.every((seconds) => seconds >= 0));
    t.true([time.decode, time.prefill, time.erasure, time.update].every((seconds) => seconds > 0));
  }
  t.regex(formatStep(benchmark), /reference step +default step\ndecode/);
});

test.serial("without sharing the same step computes more rows", async (t) => {
  const modelOptions = await createTinyModelOptions(t, { tags: false });
  const measureStep = async (share) =>
    (await benchStep({ ...modelOptions, ...LIMITS, ...SIZES, kind: "reference", share }))
      .results[0];
  const [tree, flat] = [await measureStep(true), await measureStep(false)];
  t.is(flat.tokens, tree.tokens);
  t.true(tree.packed_tokens <= 2 * 20 + 6 * 27 + 12 * 5);
  t.is(flat.packed_tokens, 12 * (20 + 27 + 5));
});

test.serial("a GRPO step of fixed lengths updates the weights", async (t) => {
  const engine = await openEngine(t);
  const lengths = { thought: 12, state: 4 };
  const options = { method: "grpo", num_generations: 4, beta: 0 };
  const before = await readBuffer(engine, "weights");
  const step = createFixedStep(engine, {
    prompts: 2,
    promptTokens: 9,
    branch: lengths,
    last: lengths,
    options,
  });
  t.like(await step(), { sampledTokens: 8 * 16, metrics: { trained_tokens: 8 * 16 } });
  t.notDeepEqual(await readBuffer(engine, "weights"), before);
});

test.serial("invalid step sizes throw", async (t) => {
  const modelOptions = { ...(await createTinyModelOptions(t)), ...LIMITS };
  await t.throwsAsync(benchStep({ ...modelOptions, state_tokens: 9, continuation_tokens: 8 }), {
    message: /continuation_tokens must be at least 9/,
  });
  await t.throwsAsync(benchStep({ ...modelOptions, prompts: 4096, thoughts: 1024, states: 1024 }), {
    message: /Reduce its sizes/,
  });
});
