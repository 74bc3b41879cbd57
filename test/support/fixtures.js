import { packSequences } from "../../dist/lib/engine/pack.js";
import { runPass } from "../../dist/lib/engine/passes.js";
import { openModel } from "../../dist/lib/models/open.js";
import { readSafetensors } from "../../dist/lib/models/safetensors.js";
import { createContext, readTensorValues } from "./engine.js";
import { computeLogSoftmax } from "./numbers.js";
import { createSequence } from "./training.js";

/** The mean next-token cross-entropy, and each tensor's actual and expected gradient. */
export async function computeGradients(engine, { expected, ids }) {
  const sequences = [
    createSequence(createContext([ids[0]]), ids.slice(1), { weight: 1 / (ids.length - 1) }),
  ];
  const batches = packSequences(sequences, engine.plan);
  const lossSpec = { epsilonLow: 0, epsilonHigh: 0, beta: 0 };
  const { loss } = await runPass(engine, sequences, batches, "gradient", lossSpec);
  const pairs = await Array.fromAsync(engine.getTensors("gradient"), async ([name, tensor]) => ({
    name,
    actual: await readTensorValues(tensor),
    expected: await readTensorValues(expected.get(`gradient.${name}`)),
  }));
  return { loss, pairs };
}

/** Opens a fixture's model, with PyTorch's token ids, log-probabilities and other outputs. */
export async function openFixture(directory) {
  const expected = await readSafetensors(`${directory}/expected.safetensors`);
  const ids = [...(await readTensorValues(expected.get("ids")))];
  const logits = await readTensorValues(expected.get("logits"));
  const size = logits.length / ids.length;
  const logprobs = ids.map((_, row) =>
    computeLogSoftmax(logits.slice(row * size, (row + 1) * size)),
  );
  return { model: await openModel(directory), expected, ids, logprobs };
}
