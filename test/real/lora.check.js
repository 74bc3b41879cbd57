import { join } from "node:path";
import test from "ava";
import { scoreSequences } from "../../dist/lib/engine/passes.js";
import { train } from "../../dist/lib/index.js";
import { openModel } from "../../dist/lib/models/open.js";
import { getThinkTagIds } from "../../dist/lib/rollout/prompt.js";
import { createTempDirectory, runPython, saveModel, writeLines } from "../support/cli.js";
import { createContext, createTinyModel, openEngine } from "../support/engine.js";
import { assertClose, computeMaxDifference } from "../support/numbers.js";

const PEER = join(import.meta.dirname, "lora-peer.py");
const ROW = { prompt: "w1 w2", answer: "w4", rounds: [{ thought: "w3", state: "w4" }] };

test("PEFT loads cerl's adapters, new tags included, and reproduces its log-probabilities", async (t) => {
  const root = await createTempDirectory(t);
  const data = await writeLines(join(root, "rows.jsonl"), [ROW]);
  const untied = await saveModel(join(root, "untied"), await createTinyModel({ tags: false }));
  const cases = [
    { model: "test/fixtures/reference/llama", lora_target_modules: "k_proj,down_proj" },
    { model: untied, lora_alpha: 2.5 },
    { model: "HuggingFaceTB/SmolLM2-135M-Instruct", learning_rate: 0.001 },
  ];
  const actual = [];
  for (const [index, options] of cases.entries()) {
    const { checkpoint: directory } = await train({
      method: "sft",
      data,
      output_dir: join(root, `run-${index}`),
      device: "cpu",
      threads: 1,
      batch_size: 1,
      max_steps: 2,
      lora_r: 4,
      learning_rate: 0.01,
      ...options,
    });
    const model = await openModel(directory);
    const { think, endThink } = getThinkTagIds(model);
    const ids = [5, 6, think, 7, 8, endThink, 9, 10];
    const engine = await openEngine(t, model, { optimizer: false, memory_gb: 2 });
    const [logprobs] = await scoreSequences(engine, [
      { context: createContext([ids[0]]), ids: ids.slice(1) },
    ]);
    actual.push({ directory, ids, logprobs });
  }
  const expected = await runPython(
    PEER,
    actual.map(({ directory, ids }) => ({ directory, ids })),
  );
  for (const [index, { adapted, base }] of expected.entries()) {
    assertClose(t, actual[index].logprobs, adapted, 5e-4, cases[index].model);
    t.true(computeMaxDifference(actual[index].logprobs, base) > 0.02);
  }
});
