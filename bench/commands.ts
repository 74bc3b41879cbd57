// Times each command through the CLI and the library, on an input and on one ten times larger.
import { spawnSync } from "node:child_process";
import { mkdtempDisposable, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { DEMO_LIMITS, DEMO_WORDS, generateWarmStartExamples } from "../lib/data/demo.js";
import { writeProblems } from "../lib/data/write.js";
import { alignColumns } from "../lib/eval/table.js";
import { train, writeTinyModel } from "../lib/index.js";
import { formatFlag } from "../lib/options/parse.js";

const CLI_PATH = join(import.meta.dirname, "../lib/cli/main.js");
const LIBRARY_URL = new URL("../lib/index.js", import.meta.url).href;
const PEAK_RSS_HOOK_URL = `data:text/javascript,process.on("exit",()=>console.error(process.resourceUsage().maxRSS))`;
const KIB_PER_MIB = 1024;
const INPUT_SCALES = [1, 10];

type Options = Record<string, string | number>;

interface CommandCase {
  command: string;
  functionName: string;
  /** `count` is the size of the small input, measured in `unit`. */
  unit: string;
  count: number;
  createOptions(inputSize: number, outputPath: string): Options;
  /** The option that the CLI takes as an operand, and the library's value for it. */
  createOperand?(inputSize: number, entryPoint: string): [key: string, value: string | string[]];
}

const model = "sft/checkpoint-300";
const data = "rounds.jsonl";

function createTrainingCase(method: string): CommandCase {
  const inputs = { method, model, data, limit: 800 };
  return {
    command: `train --method ${method}`,
    functionName: "train",
    unit: "steps",
    count: 10,
    createOptions: (max_steps, output_dir) => ({ ...inputs, max_steps, output_dir }),
  };
}

const CASES: CommandCase[] = [
  {
    command: "prepare",
    functionName: "prepare",
    unit: "rows",
    count: 2000,
    createOptions: (limit, outputPath) => ({ model, data, limit, output: `${outputPath}.jsonl` }),
  },
  createTrainingCase("sft"),
  createTrainingCase("cerl"),
  createTrainingCase("grpo"),
  {
    command: "generate",
    functionName: "generate",
    unit: "rows",
    count: 500,
    createOptions: (limit) => ({ model, data, limit }),
  },
  {
    command: "eval",
    functionName: "evaluate",
    unit: "rows",
    count: 200,
    createOptions: (limit, output_dir) => ({ model, data, limit, output_dir }),
  },
  {
    command: "report",
    functionName: "writeReport",
    unit: "samples",
    count: 200,
    createOptions: () => ({}),
    createOperand: (inputSize, entryPoint) => ["folders", [`evaluate-${entryPoint}-${inputSize}`]],
  },
  {
    command: "grade",
    functionName: "grade",
    unit: "rows",
    count: 2000,
    createOptions: (limit) => ({ data: "answers.jsonl", limit }),
  },
  {
    command: "compare",
    functionName: "compare",
    unit: "rows",
    count: 16,
    createOptions: (limit, output_dir) => ({ model, data, limit, eval_limit: limit, output_dir }),
  },
  {
    command: "export",
    functionName: "exportModel",
    unit: "words",
    count: 10_000,
    createOptions: (_, output_dir) => ({ output_dir }),
    createOperand: (inputSize) => ["checkpoint", `model-${inputSize}`],
  },
];

function createArguments(
  benchCase: CommandCase,
  inputSize: number,
  entryPoint: "cli" | "library",
): string[] {
  const label =
    benchCase.functionName === "train"
      ? benchCase.command.replaceAll(" ", "")
      : benchCase.functionName;
  const options = benchCase.createOptions(inputSize, `${label}-${entryPoint}-${inputSize}`);
  const operand = benchCase.createOperand?.(inputSize, entryPoint);
  if (entryPoint === "cli") {
    const flags = Object.entries(options).flatMap(([key, value]) => [formatFlag(key), `${value}`]);
    return [CLI_PATH, ...benchCase.command.split(" "), ...[operand?.[1] ?? []].flat(), ...flags];
  }
  const optionsJson = JSON.stringify({ ...options, ...(operand && { [operand[0]]: operand[1] }) });
  const program = `
    const result = await (await import(${JSON.stringify(LIBRARY_URL)})).${benchCase.functionName}(${optionsJson});
    if (result[Symbol.asyncIterator]) for await (const _ of result);`;
  return ["--input-type=module", "--eval", program];
}

/** Returns the formatted wall time and peak RSS of a process, including its startup. */
function measureProcess(directory: string, args: string[]): string {
  const startMs = performance.now();
  const { status, stderr } = spawnSync(process.execPath, ["--import", PEAK_RSS_HOOK_URL, ...args], {
    cwd: directory,
    encoding: "utf8",
    stdio: ["ignore", "ignore", "pipe"],
  });
  const seconds = (performance.now() - startMs) / 1000;
  if (status !== 0) throw new Error(stderr);
  const peakMib = Number(stderr.trimEnd().split("\n").at(-1)) / KIB_PER_MIB;
  return `${seconds.toFixed(1)} s, ${peakMib.toFixed(0)} MiB`;
}

async function writeInputs(directory: string): Promise<void> {
  const rows = 20_000;
  await writeProblems(join(directory, data), generateWarmStartExamples(rows, 0));
  const formatAnswer = (_: unknown, index: number): string =>
    `${JSON.stringify({ completion: `So it is \\boxed{${index}/4}.`, answer: String(index / 4) })}\n`;
  const answers = Array.from({ length: rows }, formatAnswer);
  await writeFile(join(directory, "answers.jsonl"), answers.join(""));
  for (const inputSize of [10_000, 100_000]) {
    const words = Array.from({ length: inputSize }, (_, index) => `w${index}`);
    await writeTinyModel(join(directory, `model-${inputSize}`), { words });
  }
  await writeTinyModel(join(directory, "model"), { words: DEMO_WORDS });
  const paths = {
    model: join(directory, "model"),
    data: join(directory, data),
    output_dir: join(directory, "sft"),
  };
  await train({ ...paths, ...DEMO_LIMITS, method: "sft", max_steps: 300, learning_rate: 5e-3 });
}

await using directory = await mkdtempDisposable(join(tmpdir(), "cerl-bench-"));
await writeInputs(directory.path);
const rows = CASES.map((benchCase) => [
  benchCase.command,
  `${benchCase.count} ${benchCase.unit}`,
  ...(["cli", "library"] as const).flatMap((entryPoint) =>
    INPUT_SCALES.map((scale) =>
      measureProcess(
        directory.path,
        createArguments(benchCase, benchCase.count * scale, entryPoint),
      ),
    ),
  ),
]);
const header = ["command", "small input", "CLI", "CLI, 10x", "library", "library, 10x"];
console.log(alignColumns([header, ...rows]).join("\n"));
