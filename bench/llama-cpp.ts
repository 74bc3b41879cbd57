// The llama.cpp peer. Its input is random tokens, so its time excludes sampling.
import { existsSync, renameSync } from "node:fs";
import { join } from "node:path";
import { CerlError } from "../lib/common/errors.js";
import { installLlamaCpp, PYTHON, runProgram, SOURCE_DIRECTORY } from "./install.js";
import { createWarmUp, type System, type WorkloadSpec } from "./workload-spec.js";

type InferenceSpec = Exclude<WorkloadSpec, { kind: "train" }>;

/** The size of llama-batched-bench's initial batch, and so the minimum context size (-c). */
const WARM_UP_TOKENS = 16;

/** A unified KV cache (-kvu) stores the prompt's keys once, but each row scans every key. */
function listSettings(spec: InferenceSpec): string[][] {
  const cacheFlags = spec.kind === "decode" && spec.samples > 1 ? ["-kvu", "-no-kvu"] : ["-kvu"];
  return cacheFlags.flatMap((cacheFlag) => ["on", "off"].map((flash) => ["-fa", flash, cacheFlag]));
}

function measureRate(programPath: string, args: string[], spec: InferenceSpec): number {
  const { samples, newTokens } = spec.kind === "decode" ? spec : { samples: 1, newTokens: 1 };
  const promptCopyCount = args.includes("-kvu") ? 1 : samples;
  const { promptTokens } = spec;
  const warmUpLength = createWarmUp(spec).promptTokens;
  const sizeArgs = [
    ["-c", Math.max(WARM_UP_TOKENS, promptCopyCount * promptTokens + samples * newTokens)],
    // The first of the two runs warms up, with a shorter prompt or else with fewer steps.
    ["-npp", warmUpLength < promptTokens ? `${warmUpLength},${promptTokens}` : promptTokens],
    ["-ntg", warmUpLength < promptTokens ? newTokens : `1,${newTokens}`],
    ["-npl", samples],
  ];
  const output = runProgram(programPath, [...args, ...sizeArgs.flat().map(String)]);
  const lines = output.split("\n").filter((line) => line.startsWith("{"));
  if (lines.length !== 2) throw new CerlError(`Expected two runs from llama.cpp, got:\n${output}`);
  const result: { speed_pp: number; speed_tg: number } = JSON.parse(lines[1]);
  return spec.kind === "decode" ? result.speed_tg : result.speed_pp;
}

export function openLlamaCpp(modelDirectory: string, threadCount: number): System {
  const programPath = installLlamaCpp();
  const ggufPath = join(modelDirectory, "model.gguf");
  if (!existsSync(ggufPath)) {
    runProgram(PYTHON, [join(SOURCE_DIRECTORY, "to_gguf.py"), modelDirectory, `${ggufPath}.part`]);
    renameSync(`${ggufPath}.part`, ggufPath);
  }
  const commonArgs = [
    "-m",
    ggufPath,
    "-t",
    String(threadCount),
    "-pps",
    "--output-format",
    "jsonl",
  ];
  return {
    listCandidates(spec) {
      if (spec.kind === "train") return [];
      return listSettings(spec).map((setting) => ({
        name: "llama.cpp",
        setting: setting.join(" "),
        run: async () => measureRate(programPath, [...commonArgs, ...setting], spec),
      }));
    },
    close: async () => {},
  };
}
