import { cp, readFile } from "node:fs/promises";
import { join } from "node:path";
import test from "ava";
import { openModel } from "../../dist/lib/models/open.js";
import { createTempDirectory } from "../support/cli.js";
import { assertClose } from "../support/numbers.js";
import { readLog, runTraining } from "./runs.js";

// Never regenerate this fixture: it tests compatibility with existing runs.
const FIXTURE = "test/fixtures/run-v1";

test("a stored run of format 1 opens as a model and resumes", async (t) => {
  const root = await createTempDirectory(t);
  await cp(FIXTURE, root, { recursive: true });
  const { options } = JSON.parse(await readFile(join(root, "run", "run.json"), "utf8"));
  for (const key of ["model", "data", "output_dir"]) options[key] = join(root, options[key]);
  t.is((await openModel(join(options.output_dir, "checkpoint-2"))).architecture.layers, 1);

  const { trainedSteps, warnings } = await runTraining(options, { rewardFunction: undefined });
  t.deepEqual(trainedSteps, [3, 4, 5, 6]);
  t.notRegex(warnings, /Since the last start|corrupt|missing lines/);
  const readLosses = async (directory, name) =>
    (await readLog(directory, name)).map(({ loss }) => loss);
  const expected = await readLosses({ output_dir: root }, "unbroken-metrics.jsonl");
  assertClose(t, await readLosses(options, "metrics.jsonl"), expected, 1e-4, "losses");
});
