import { readdir, writeFile } from "node:fs/promises";
import { join, resolve } from "node:path";
import test from "ava";
import { readConfigFile } from "../../dist/lib/cli/config-file.js";
import { describeFields } from "../../dist/lib/cli/flags.js";
import { loadProblems } from "../../dist/lib/data/load.js";
import { GIB } from "../../dist/lib/engine/memory-plan.js";
import { SHAPES } from "../../dist/lib/models/shapes.js";
import { ARM_NAMES, compareOptions } from "../../dist/lib/options/compare.js";
import { parseOptions } from "../../dist/lib/options/parse.js";
import { createTempDirectory, runCerl } from "../support/cli.js";

const PATH_TOKENS = 32_768;
const CPU_RECIPE = "smollm2-cpu.yaml";
const RECIPES = {
  "qwen3-1.7b-full.yaml": { ranks: 1, offload: "none", trainedCount: 1_720_574_976 },
  "qwen3-8b-lora.yaml": { ranks: 1, offload: "none", trainedCount: 87_293_952 },
  "qwen3-8b-paper.yaml": { ranks: 8, offload: "all", trainedCount: 8_190_735_360 },
};

async function runDryRun(directory, flags) {
  const { stdout, stderr } = await runCerl(directory, "train --dry-run --json", flags);
  if (!stdout) throw new Error(stderr);
  return JSON.parse(stdout);
}

test("the recipes directory contains only the tested recipes", async (t) => {
  t.deepEqual(await readdir("recipes"), [...Object.keys(RECIPES), CPU_RECIPE]);
});

async function readRecipe(file) {
  const keys = new Set(Object.keys(compareOptions));
  const fields = describeFields(compareOptions);
  const rawOptions = await readConfigFile(resolve("recipes", file), fields, keys);
  return parseOptions(compareOptions, { output_dir: "out", ...rawOptions });
}

test(`${CPU_RECIPE} has every arm, and its problems have max_rounds rounds`, async (t) => {
  const options = await readRecipe(CPU_RECIPE);
  t.deepEqual(options.arms.split(","), [...ARM_NAMES]);
  const problems = await loadProblems({ ...options, limit: 50 }, "rounds");
  t.true(problems.every(({ rounds }) => rounds.length === options.max_rounds));
});

for (const [file, { ranks, offload, trainedCount: trainableParameterCount }] of Object.entries(
  RECIPES,
)) {
  test.serial(`${file} is a valid comparison, and a 32k-token path fits in 80 GB`, async (t) => {
    const path = resolve("recipes", file);
    const options = await readRecipe(file);
    const rounds = options.max_rounds * (options.max_thought_tokens + options.max_state_tokens);
    t.true(rounds <= PATH_TOKENS - 1000);

    const directory = await createTempDirectory(t);
    const config = SHAPES[options.model.replace("Qwen/", "")];
    await writeFile(join(directory, "config.json"), JSON.stringify(config));
    const flags = ["--config", path, "--model", directory, "--card", "h100", "--ranks", `${ranks}`];
    const { memory, trained_parameters } = await runDryRun(directory, flags);
    t.is(trained_parameters, trainableParameterCount);
    t.is(memory.offload, offload);
    t.true(memory.fixed_bytes + memory.pool_bytes <= 76 * GIB);
    t.true(memory.max_trained_path >= PATH_TOKENS);
    t.true(memory.kv_cache_tokens >= PATH_TOKENS);
    t.deepEqual(await readdir(directory), ["config.json"]);
  });
}

test.serial("ranks shard only the optimizer's 12 bytes per parameter", async (t) => {
  const directory = await createTempDirectory(t);
  const flags = "--model Qwen3-1.7B --card h100 --ranks";
  const oneRank = await runDryRun(directory, `${flags} 1`);
  const fourRanks = await runDryRun(directory, `${flags} 4`);
  const savedBytes = oneRank.memory.fixed_bytes - fourRanks.memory.fixed_bytes;
  t.is(savedBytes, (12 * oneRank.parameters * 3) / 4);
});

test.serial("--card fails without --dry-run, or if the model exceeds GPU memory", async (t) => {
  const directory = await createTempDirectory(t);
  t.regex(
    (await runCerl(directory, "train --model Qwen3-8B --card h100")).stderr,
    /Pass --dry-run/,
  );
  const outOfMemoryResult = await runCerl(
    directory,
    "train --dry-run --model Qwen3-8B --card rtx4090",
  );
  t.is(outOfMemoryResult.code, 1);
  t.regex(outOfMemoryResult.stderr, /leaving too little of the 21.0 GiB.*adapter/s);
});
