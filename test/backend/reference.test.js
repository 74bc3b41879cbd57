import { join } from "node:path";
import test from "ava";
import { scoreSequences } from "../../dist/lib/engine/passes.js";
import { createContext, createRequest, openEngine, readTensorValues } from "../support/engine.js";
import { computeGradients, openFixture } from "../support/fixtures.js";
import { assertClose, computeCosine } from "../support/numbers.js";

function openFamilyFixture(family) {
  return openFixture(join(import.meta.dirname, `../fixtures/reference/${family}`));
}

for (const family of ["llama", "qwen2", "qwen3"]) {
  test.serial(`${family}: every normalised logit matches transformers'`, async (t) => {
    const { model, ids, logprobs } = await openFamilyFixture(family);
    const engine = await openEngine(t, model);
    const inputs = logprobs.flatMap((row, index) =>
      row.map((_, token) => ({ context: createContext(ids.slice(0, index + 1)), ids: [token] })),
    );
    assertClose(t, (await scoreSequences(engine, inputs)).flat(), logprobs.flat(), 1e-4);
  });

  test.serial(`${family}: the paged cache gives transformers' argmax token`, async (t) => {
    const { model, ids, logprobs } = await openFamilyFixture(family);
    const engine = await openEngine(t, model);
    const lengths = [1, 2, 15, 16, 17, 32, 33, 40];
    const greedy = { temperature: 0, maxTokens: 1 };
    const samples = await Promise.all(
      lengths.map((length) =>
        engine.sample(createRequest(createContext(ids.slice(0, length)), greedy)),
      ),
    );
    const maxLogprobs = lengths.map((length) => Math.max(...logprobs[length - 1]));
    t.deepEqual(
      samples.map((sample) => sample.ids[0]),
      lengths.map((length, index) => logprobs[length - 1].indexOf(maxLogprobs[index])),
    );
    const actual = samples.map((sample) => sample.logprobs[0]);
    assertClose(t, actual, maxLogprobs, 1e-4);
  });

  test.serial(`${family}: float32 gradients match PyTorch's`, async (t) => {
    const reference = await openFamilyFixture(family);
    const { loss, pairs } = await computeGradients(await openEngine(t, reference.model), reference);
    assertClose(t, [loss], await readTensorValues(reference.expected.get("loss")), 1e-4);
    const names = [...reference.expected.keys()].filter((name) => name.startsWith("gradient."));
    t.is(pairs.length, names.length);
    for (const { name, actual, expected } of pairs) assertClose(t, actual, expected, 1e-4, name);
  });

  test.serial(`${family}: bfloat16 gradients align with PyTorch's`, async (t) => {
    const reference = await openFamilyFixture(family);
    const engine = await openEngine(t, reference.model, { dtype: "bfloat16" });
    for (const { name, actual, expected } of (await computeGradients(engine, reference)).pairs) {
      t.true(
        computeCosine(actual, expected) > 0.99,
        `${name}: cosine ${computeCosine(actual, expected)}`,
      );
    }
  });
}
