import { once } from "node:events";
import { cp } from "node:fs/promises";
import { join, relative } from "node:path";
import test from "ava";
import { evaluate } from "../../dist/lib/index.js";
import { ROWS, readLog, runTraining, setUpTraining } from "../resume/runs.js";
import { writeLines } from "../support/cli.js";

const ALL_ROWS = ROWS.flatMap((row) =>
  ["a", "b", "c", "d"].map((word) => ({ ...row, prompt: `${row.prompt} ${word}` })),
);

/** Trains one step using relative paths. `listPrompts` evaluates the checkpoint. */
async function trainOneStep(t, changes) {
  const { root, options } = await setUpTraining(t, { method: "sft", max_steps: 1, ...changes });
  await writeLines(options.data, ALL_ROWS);
  const paths = { data: relative("", options.data), output_dir: relative("", options.output_dir) };
  const { checkpoint: model } = await runTraining({ ...options, ...paths });
  let evaluationCount = 0;
  const listPrompts = async (overrides, executionContext) => {
    const output_dir = join(root, `eval-${evaluationCount++}`);
    const { data, device, threads, memory_gb } = options;
    const defaults = { model, data, device, threads, memory_gb, output_dir };
    await evaluate({ ...defaults, ...overrides }, executionContext);
    return (await readLog({ output_dir }, "samples.jsonl")).map(({ prompt }) => prompt);
  };
  return { root, options, listPrompts };
}

test.serial("evaluation inherits holdout and instruction from the training run", async (t) => {
  const dataOptions = { holdout: 0.3, instruction: '{"key": "answer"} looks like a secret' };
  const { root, options, listPrompts } = await trainOneStep(t, dataOptions);
  const heldOut = await listPrompts(dataOptions);
  t.true(heldOut.length > 0 && heldOut.length < ALL_ROWS.length);
  t.deepEqual(await listPrompts({}), heldOut);
  t.notDeepEqual(await listPrompts({ instruction: "" }), heldOut);
  t.is((await listPrompts({ split: "train" })).length, ALL_ROWS.length - heldOut.length);

  const movedDirectory = join(root, "moved");
  await cp(options.output_dir, join(movedDirectory, "run"), { recursive: true });
  const data = join(movedDirectory, "rows.jsonl");
  await cp(options.data, data);
  t.deepEqual(
    await listPrompts({ data, model: join(movedDirectory, "run", "checkpoint-1") }),
    heldOut,
  );
  t.is((await listPrompts({ data })).length, ALL_ROWS.length, "a different file has no holdout");
});

test.serial("evaluating on training rows warns, with or without onNotice", async (t) => {
  const { listPrompts } = await trainOneStep(t, {});
  const warnings = [];
  await listPrompts({}, { onNotice: (message) => warnings.push(message) });
  t.regex(warnings.join(), /evaluating on training rows/);
  const [[warning]] = await Promise.all([once(process, "warning"), listPrompts({})]);
  t.like(warning, { name: "CerlWarning", message: warnings[0] });
});
