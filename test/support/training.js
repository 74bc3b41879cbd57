import { createPolicyLoss } from "../../dist/lib/algorithms/objective.js";
import { packSequences } from "../../dist/lib/engine/pack.js";
import { runPass, scoreReference } from "../../dist/lib/engine/passes.js";
import { parseOptions } from "../../dist/lib/options/parse.js";
import { lossOptions, optimizerOptions } from "../../dist/lib/options/train.js";
import { PolicyTrainer } from "../../dist/lib/train/policy-trainer.js";
import { readBuffer } from "./engine.js";

/** Defaults to a supervised sequence in which every id is a target. */
export function createSequence(context, ids, overrides = {}) {
  const logprobs = ids.map(() => 0);
  return {
    context,
    ids,
    logprobs,
    supervised: true,
    temperature: 1,
    weight: 1,
    advantage: 1,
    ...overrides,
  };
}

/** Returns the pass result and the unclipped gradient, and clears the gradient. */
export async function computeGradient(
  engine,
  sequences,
  { maxRowCount = 4096, share, ...lossSpec } = {},
) {
  const batches = packSequences(
    sequences,
    { microBatchRows: maxRowCount, maxPassRows: maxRowCount },
    share,
  );
  if (lossSpec.beta) await scoreReference(engine, batches);
  const defaults = { epsilonLow: 0.2, epsilonHigh: 0.2, beta: 0 };
  const result = await runPass(engine, sequences, batches, "gradient", {
    ...defaults,
    ...lossSpec,
  });
  const gradient = await readBuffer(engine, "gradient");
  await engine.clearGradients();
  return { ...result, gradient, batches };
}

export function createTrainer(engine, { temperature = 1, ...options } = {}) {
  const parsed = parseOptions({ ...lossOptions, ...optimizerOptions }, { beta: 0, ...options });
  return new PolicyTrainer(engine, { ...parsed, temperature, loss: createPolicyLoss(parsed) });
}

export function createSample(context, ids, overrides = {}) {
  const logprobs = ids.map(() => 0);
  return {
    kind: "state",
    group: "",
    context,
    ids,
    logprobs,
    supervised: true,
    reward: null,
    advantage: 1,
    ...overrides,
  };
}
