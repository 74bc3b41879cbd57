// Checks that a run resumed after SIGKILL writes the same checkpoint as an uninterrupted run.
import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { parseArgs } from "node:util";
import { getCheckpointPath } from "../lib/train/checkpoint.js";
import { ROOT } from "./paths.js";
import { runMain } from "./run-main.js";

const STEP_COUNT = 24;
const SAVE_STEPS = 4;
const POLL_INTERVAL_MS = 5;
const COMPARED_FILES = ["model.safetensors", "first-moment.bin", "second-moment.bin"];

function startTraining(configPath: string, directory: string, env = process.env): ChildProcess {
  const stepArgs = [`--max-steps=${STEP_COUNT}`, `--save-steps=${SAVE_STEPS}`];
  const args = ["--config", configPath, "--output-dir", directory, "--save-total-limit=99"];
  const cliPath = join(ROOT, "dist/lib/cli/main.js");
  return spawn(process.execPath, [cliPath, "train", ...args, ...stepArgs], {
    env,
    stdio: "inherit",
  });
}

async function waitForSuccess(child: ChildProcess): Promise<void> {
  const [exitCode, signal] = await once(child, "exit");
  if (exitCode !== 0)
    throw new Error(`cerl train ended with ${signal ?? `exit code ${exitCode}`}.`);
}

async function checkResume(configPath: string, outputDirectory: string): Promise<void> {
  const expectedDirectory = join(outputDirectory, "uninterrupted");
  const resumedDirectory = join(outputDirectory, "resumed");
  await waitForSuccess(startTraining(configPath, expectedDirectory));

  const child = startTraining(configPath, resumedDirectory);
  const exitPromise = once(child, "exit");
  while (child.exitCode === null && !existsSync(getCheckpointPath(resumedDirectory, SAVE_STEPS))) {
    await setTimeout(POLL_INTERVAL_MS);
  }
  child.kill("SIGKILL");
  await exitPromise;
  if (child.exitCode !== null || existsSync(getCheckpointPath(resumedDirectory, STEP_COUNT))) {
    throw new Error("The second run ended before the kill.");
  }
  // With an empty cache, the kernel variants can only come from the checkpoint.
  const env = { ...process.env, XDG_CACHE_HOME: join(outputDirectory, "cache") };
  await waitForSuccess(startTraining(configPath, resumedDirectory, env));

  const readCheckpointFile = (directory: string, step: number, name: string) =>
    readFileSync(join(getCheckpointPath(directory, step), name));
  for (const name of COMPARED_FILES) {
    const bytes = readCheckpointFile(expectedDirectory, STEP_COUNT, name);
    if (bytes.equals(readCheckpointFile(expectedDirectory, SAVE_STEPS, name))) {
      throw new Error(`${name} did not change after step ${SAVE_STEPS}, so nothing was compared.`);
    }
    if (!bytes.equals(readCheckpointFile(resumedDirectory, STEP_COUNT, name))) {
      throw new Error(`${name} differs between ${expectedDirectory} and ${resumedDirectory}.`);
    }
  }
  console.log(`The resumed run's checkpoint at step ${STEP_COUNT} is identical.`);
}

await runMain(async () => {
  const [configPath, outputDirectory] = parseArgs({ allowPositionals: true }).positionals;
  if (!outputDirectory) throw new Error("Expected a config file and an output directory.");
  await checkResume(configPath, outputDirectory);
});
