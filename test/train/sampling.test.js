import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import test from "ava";
import { readLog, runTraining, setUpTraining } from "../resume/runs.js";

test("generation_config.json does not affect sampling or training", async (t) => {
  const { root, options } = await setUpTraining(t, { max_steps: 1 });
  await runTraining(options);

  const path = join(options.model, "generation_config.json");
  const sampling = { temperature: 0.1, top_k: 1, top_p: 0.1, repetition_penalty: 2 };
  await writeFile(path, JSON.stringify({ ...JSON.parse(await readFile(path)), ...sampling }));
  const secondRun = { ...options, output_dir: join(root, "again") };
  await runTraining(secondRun);
  for (const name of ["rollouts.jsonl", "metrics.jsonl"]) {
    t.deepEqual(await readLog(secondRun, name), await readLog(options, name));
  }
});
