// Compares the CPU back end with llama.cpp, PyTorch and TRL, in bfloat16, on the same random weights.
import { availableParallelism } from "node:os";
import { Command } from "commander";
import { z } from "zod";
import { loadDevice } from "../lib/addon/load.js";
import { createFlags, describeFields } from "../lib/cli/flags.js";
import { CerlError } from "../lib/common/errors.js";
import { SHAPES } from "../lib/models/shapes.js";
import { formatFlag, type ParsedOptions, parseOptions } from "../lib/options/parse.js";
import { runMain } from "../scripts/run-main.js";
import { installPythonPackages } from "./install.js";
import { formatResult, PEER_SHAPES, PeerComparison, type PeerResult } from "./peer-comparison.js";
import { checkTargets, formatTargetReport } from "./targets.js";
import { STEP_METHODS } from "./training-steps.js";
import { WORKLOAD_NAMES, type WorkloadSpec } from "./workload-spec.js";

const createCountField = (value: number, help: string) =>
  z.int().min(1).default(value).describe(help);

const FIELDS = {
  targets: z
    .boolean()
    .default(false)
    .describe("Run every target at its fixed sizes against both peers, and report which are met"),
  shape: z
    .enum(Object.keys(SHAPES))
    .optional()
    .describe(`One shape, not ${PEER_SHAPES.join(" and ")}`),
  work: z
    .enum([...WORKLOAD_NAMES, ...STEP_METHODS])
    .optional()
    .describe("One workload, not all"),
  peer: z.enum(["llama.cpp", "pytorch"]).optional().describe("One peer, not both"),
  samples: createCountField(32, "Samples of the prompt in a group"),
  prompt_tokens: createCountField(256, "The prompt's length"),
  new_tokens: createCountField(32, "Tokens decoded for each sample"),
  sequences: createCountField(2, "Sequences in a forward and backward pass"),
  sequence_tokens: createCountField(512, "Their length"),
  step_scale: z
    .int()
    .min(1)
    .optional()
    .describe("Divides the lengths of a complete step (8 for the smallest shape, else 16)"),
  repeats: createCountField(3, "Timed runs of each system"),
  threads: createCountField(availableParallelism(), "Threads of each system"),
  json: z.boolean().default(false).describe("Print a JSON line for each workload, with every run"),
};

type Options = ParsedOptions<typeof FIELDS>;

const TARGET_OPTION_KEYS = ["targets", "shape", "repeats", "threads", "json"];
const LLAMA_WORKLOADS = ["group", "single", "prefill"];

function readOptions(): Options {
  const fields = describeFields(FIELDS).map((field) => ({ field, flags: createFlags(field) }));
  const command = new Command("npm run bench:peers --");
  for (const flag of fields.flatMap(({ flags }) => flags)) command.addOption(flag);
  const values = command.parse().opts();
  const entries = fields.map(({ field, flags }) => [field.key, values[flags[0].attributeName()]]);
  const rawOptions = Object.fromEntries(entries.filter(([, value]) => value !== undefined));
  const options = parseOptions(FIELDS, rawOptions);
  const keys = Object.keys(rawOptions);
  const unused = keys.find((key) => options.targets && !TARGET_OPTION_KEYS.includes(key));
  if (unused) throw new CerlError(`--targets has fixed workloads. Omit ${formatFlag(unused)}.`);
  if (options.peer === "llama.cpp" && options.work && !LLAMA_WORKLOADS.includes(options.work)) {
    throw new CerlError(
      `llama.cpp does not train. Set --work to one of ${LLAMA_WORKLOADS.join(", ")}.`,
    );
  }
  return options;
}

const selectWorkloads = <Name extends string>(names: readonly Name[], { work }: Options): Name[] =>
  names.filter((name) => work === undefined || name === work);

function listWorkloads(options: Options): WorkloadSpec[] {
  const { prompt_tokens: promptTokens, new_tokens: newTokens } = options;
  const workloads: Record<(typeof WORKLOAD_NAMES)[number], WorkloadSpec> = {
    group: { kind: "decode", samples: options.samples, promptTokens, newTokens },
    single: { kind: "decode", samples: 1, promptTokens, newTokens },
    prefill: { kind: "prefill", promptTokens },
    train: { kind: "train", sequences: options.sequences, tokens: options.sequence_tokens },
  };
  return selectWorkloads(WORKLOAD_NAMES, options).map((name) => workloads[name]);
}

async function compareShape(shape: string, options: Options): Promise<void> {
  const { repeats, peer } = options;
  const comparison = await PeerComparison.open(shape, options.threads);
  const printResult = (result: PeerResult): void =>
    console.log(options.json ? JSON.stringify(result) : formatResult(result));
  if (options.targets) {
    for await (const report of checkTargets(comparison, repeats)) {
      const json = JSON.stringify({ ...report.metrics, verdicts: report.verdicts });
      console.log(options.json ? json : formatTargetReport(report));
    }
    return;
  }
  for (const workload of listWorkloads(options))
    printResult(await comparison.measureWorkload(workload, repeats, peer));
  if (peer === "llama.cpp") return;
  for (const method of selectWorkloads(STEP_METHODS, options)) {
    printResult(await comparison.measureStep(method, repeats, options.step_scale));
  }
}

await runMain(async () => {
  const options = readOptions();
  console.error(`${loadDevice("cpu").info.name}, ${options.threads} threads`);
  installPythonPackages();
  for (const shape of options.shape ? [options.shape] : PEER_SHAPES)
    await compareShape(shape, options);
});
