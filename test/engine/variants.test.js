import fs from "node:fs";
import { readFile } from "node:fs/promises";
import { syncBuiltinESMExports } from "node:module";
import { join } from "node:path";
import test from "ava";
import { chooseDevice, loadDevice } from "../../dist/lib/addon/load.js";
import { completeVariants } from "../../dist/lib/addon/variants.js";
import { CerlError } from "../../dist/lib/common/errors.js";
import { autotune } from "../../dist/lib/engine/autotune.js";
import { chooseVariants } from "../../dist/lib/engine/variant-selection.js";
import { runStateSchema } from "../../dist/lib/train/run-state.js";
import {
  hashOutput,
  hashUninterruptedRun,
  runTraining,
  setUpTraining,
  stopAfterStep,
} from "../resume/runs.js";
import { setEnvironment } from "../support/environment.js";
import { createRanks } from "../support/ranks.js";

const device = loadDevice("cpu");
const DEFAULTS = completeVariants(device.info);

function chooseFromSources(sources, executionContext = {}) {
  return chooseVariants({ device }, sources, executionContext);
}

async function readState({ output_dir }, step) {
  return JSON.parse(await readFile(join(output_dir, `checkpoint-${step}/run-state.json`), "utf8"));
}

test("the autotuner selects the fastest correct value if the speedup exceeds noise", async (t) => {
  const costs = { tile: [1, 0.5, 0.8, 0.9], split: [1, 0.995], order: [1, 1.2, 0.9] };
  const variants = Object.entries(costs).map(([name, list]) => ({
    name,
    values: [...list.keys()],
  }));
  const target = {
    measure: async ({ tile, split, order }) => [
      costs.tile[tile] * costs.split[split] * costs.order[order],
    ],
    isCorrect: async ({ tile }) => tile !== 1,
  };
  const tuned = await autotune(target, variants, { tile: 0, split: 0, order: 0 });
  t.deepEqual(tuned, { tile: 2, split: 0, order: 2 });
});

test.serial("the environment overrides the option, which overrides a checkpoint", async (t) => {
  const stored = { split_pages: 4, split_scale: 4 };
  t.deepEqual(await chooseFromSources({ stored }), { ...DEFAULTS, ...stored });
  t.deepEqual(await chooseFromSources({ stored, option: "default" }), DEFAULTS);
  setEnvironment(t, { CERL_SPLIT_PAGES: "16" });
  t.deepEqual(await chooseFromSources({ stored, option: "split_pages=4, tile_scale=0.5" }), {
    ...DEFAULTS,
    split_pages: 16,
    tile_scale: 0.5,
  });
});

test.serial("an invalid name or value is rejected with the valid ones", async (t) => {
  const expectError = (sources, message) =>
    t.throwsAsync(chooseFromSources(sources), { instanceOf: CerlError, message });
  await expectError({ option: "tiles=1" }, /names "tiles".*tile_scale, split_scale/);
  await expectError({ option: "split_pages" }, /split_pages in kernel_variants is "".*4, 8, 16/);
  setEnvironment(t, { CERL_TILE_SCALE: "48" });
  await expectError({}, 'CERL_TILE_SCALE is "48". Expected one of 0.25, 0.5, 1, or unset it.');
});

test("rank 0 chooses for all ranks", async (t) => {
  const choices = createRanks(2).map((ranks) =>
    chooseFromSources({ option: `split_scale=${2 + 2 * ranks.rank}` }, { ranks }),
  );
  t.deepEqual(await Promise.all(choices), Array(2).fill({ ...DEFAULTS, split_scale: 2 }));
});

test("a resumed run reuses its variants", async (t) => {
  const { options } = await setUpTraining(t, { max_steps: 2 });
  const tuned = { ...options, kernel_variants: "tile_scale=0.25,split_pages=4" };
  await stopAfterStep(t, tuned, 1);
  t.notRegex((await runTraining(options)).warnings, /round differently/);
  t.like((await readState(options, 2)).variants, { tile_scale: 0.25, split_pages: 4 });
  t.deepEqual(await hashOutput(options), await hashUninterruptedRun(tuned));
});

test("a checkpoint's positional tuning values are read as variants", async (t) => {
  const { options } = await setUpTraining(t, { max_steps: 1 });
  await runTraining(options);
  const { variants, ...state } = await readState(options, 1);
  const setup = { ...state.setup, kernels: `${state.setup.kernels}, tuning 0.5/2/16/64/32` };
  const migrated = runStateSchema.parse({ ...state, setup });
  t.deepEqual(migrated.setup, state.setup);
  t.deepEqual(migrated.variants, {
    tile_scale: 0.5,
    split_scale: 2,
    split_pages: 16,
    forward_keys: 64,
    backward_rows: 32,
  });
});

test.serial("auto fails on a machine whose GPU's back end does not load", (t) => {
  const { globSync } = fs;
  t.teardown(() => Object.assign(fs, { globSync }) && syncBuiltinESMExports());
  fs.globSync = () => ["/dev/null"];
  syncBuiltinESMExports();
  // An index that no machine has, so that loading fails on a real GPU too.
  setEnvironment(t, { CUDA_VISIBLE_DEVICES: "999" });
  t.throws(() => chooseDevice("auto"), {
    instanceOf: CerlError,
    message: /has an NVIDIA GPU.*cuda back end.*--device cpu/s,
  });
  setEnvironment(t, { CUDA_VISIBLE_DEVICES: "" });
  t.is(chooseDevice("auto").kind, "cpu");
});
