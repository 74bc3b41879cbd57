// The offline bundle's entry point: the tests, the main job and the benchmarks, within a time limit.
// Output is written incrementally, so completed steps' results persist if the machine shuts down.
import fs from "node:fs";
import { join, resolve } from "node:path";
import { Command, InvalidArgumentError, Option } from "commander";
import type { MachineLimits } from "../lib/bench/roofline.js";
import { createNodeCommand, listSteps, type Step } from "./offline-steps.js";
import { formatSummary, readResult } from "./offline-summary.js";
import { type ProcessStatus, runWithTimeout } from "./timed-process.js";

/** 600 seconds, minus the time to unpack the bundle and to copy the results. */
const DEFAULT_SECONDS = 570;
const MAX_TIMEOUT_SECONDS = 86_400;
/** A stage's timeout is this multiple of its proportional part of `--seconds`. */
const MAX_OVERRUN_FACTOR = 2;

interface Settings {
  device: "cuda" | "cpu";
  outputDir: string;
  seconds: number;
  only?: string;
  rebuild?: boolean;
}

function selectSteps(settings: Settings, steps: Step[]): Step[] {
  const names = steps.map((step) => step.name);
  const selectedSteps = [...new Set(settings.only?.split(",") ?? names)].map((name) => {
    const step = steps[names.indexOf(name)];
    return step ?? program.error(`Unknown step "${name}". Expected ${names.join(", ")}.`);
  });
  if (!settings.rebuild) return selectedSteps;
  const command = createNodeCommand("scripts/build.js", "cuda");
  return [{ name: "rebuild", expectedSeconds: 100, command }, ...selectedSteps];
}

/** Reuses the first benchmark's machine limits, which saves time and makes results comparable. */
function createLimitArgs(steps: Step[], outputDirectory: string): string[] {
  const limits = steps
    .map(({ name }) => readResult<{ limits?: MachineLimits }>(outputDirectory, name)?.limits)
    .find(Boolean);
  if (!limits) return [];
  return [
    `--limit-gbps=${limits.bytes_per_second / 1e9}`,
    `--limit-gflops=${limits.flops_per_second / 1e9}`,
  ];
}

async function runStep(step: Step, extraArgs: string[], seconds: number, outputDirectory: string) {
  const log = fs.openSync(join(outputDirectory, `${step.name}.log`), "w");
  const output = step.json ? fs.openSync(join(outputDirectory, `${step.name}.json`), "w") : log;
  try {
    return await runWithTimeout(seconds, [...step.command, ...extraArgs], { output, log });
  } finally {
    for (const fd of new Set([log, output])) fs.closeSync(fd);
  }
}

/** Adjacent concurrent steps form one stage. */
function groupStages(steps: Step[]): Step[][] {
  const stages: Step[][] = [];
  for (const step of steps) {
    const lastStage = stages.at(-1);
    if (step.concurrent && lastStage?.[0].concurrent) lastStage.push(step);
    else stages.push([step]);
  }
  return stages;
}

async function runSteps(steps: Step[], totalSeconds: number, directory: string): Promise<void> {
  const sumExpectedSeconds = (stepList: Step[]) =>
    stepList.reduce((sum, step) => sum + step.expectedSeconds, 0);
  for (const stage of groupStages(steps)) {
    const startSeconds = process.uptime();
    const stageSeconds = (totalSeconds * sumExpectedSeconds(stage)) / sumExpectedSeconds(steps);
    const timeout = Math.min(totalSeconds - startSeconds, MAX_OVERRUN_FACTOR * stageSeconds);
    const runAndRecordStep = async (step: Step): Promise<ProcessStatus> => {
      const extraArgs = step.usesLimits ? createLimitArgs(steps, directory) : [];
      const status =
        timeout > 0 ? await runStep(step, extraArgs, timeout, directory) : "out of time";
      const { name } = step;
      const seconds = Math.round(process.uptime() - startSeconds);
      const record = `${JSON.stringify({ name, outcome: status, seconds })}\n`;
      fs.appendFileSync(join(directory, "steps.jsonl"), record);
      fs.writeFileSync(join(directory, "summary.md"), formatSummary(directory));
      const hint = status === "failed" ? `. See ${join(directory, `${name}.log`)}` : "";
      console.log(`${name}: ${status} (${seconds} s)${hint}`);
      return status;
    };
    const statuses = await Promise.all(stage.map(runAndRecordStep));
    if (statuses.every((status) => status === "passed")) continue;
    process.exitCode = 1;
    if (stage[0].name === "rebuild") return;
  }
  console.log(`\n${formatSummary(directory)}`);
}

function parseSeconds(text: string): number {
  const seconds = Number(text);
  if (seconds >= 1 && seconds <= MAX_TIMEOUT_SECONDS) return seconds;
  throw new InvalidArgumentError(`Expected a number from 1 to ${MAX_TIMEOUT_SECONDS}.`);
}

const program: Command = new Command("run")
  .description("Runs cerl's tests, main job and benchmarks, saving each result as it comes")
  .addOption(new Option("--device <kind>").choices(["cuda", "cpu"]).default("cuda"))
  .option("--output-dir <directory>", "a new or empty directory for the results", "cerl-results")
  .option("--seconds <number>", "the time for all steps together", parseSeconds, DEFAULT_SECONDS)
  .option("--only <steps>", "some of the steps, such as tests,demo")
  .option("--rebuild", "compile the CUDA addon first, with this machine's nvcc")
  .argument("[bench-options...]", "after --, options for every benchmark")
  .parse();

const settings = program.opts<Settings>();
const outputDirectory = resolve(settings.outputDir);
const steps = selectSteps(settings, listSteps(settings.device, outputDirectory, program.args));
fs.mkdirSync(outputDirectory, { recursive: true });
if (fs.readdirSync(outputDirectory).length > 0) {
  program.error(`${outputDirectory} is not empty. Pass a new or empty --output-dir.`);
}
await runSteps(steps, settings.seconds, outputDirectory);
