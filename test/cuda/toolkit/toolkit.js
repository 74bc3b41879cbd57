import { execFileSync } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";

export const ROOT = fileURLToPath(new URL("../../..", import.meta.url));
export const ADDON = join(ROOT, "build/cuda/Release/cerl.node");

/** The directory of the nvcc that built the addon. */
export const TOOLS = dirname(
  readFileSync(join(ROOT, "build/cuda/CMakeCache.txt"), "utf8").match(
    /^CMAKE_CUDA_COMPILER:\w+=(.+)$/m,
  )[1],
);

export function runTool(name, args) {
  const env = { ...process.env, PATH: `${TOOLS}:${process.env.PATH}` };
  return execFileSync(name, args, { encoding: "utf8", maxBuffer: Infinity, env });
}

/** Compiles `file` in this directory for sm_80. Returns the output path, deleted at teardown. */
export function compileCuda(t, file, args) {
  const directory = mkdtempSync(join(tmpdir(), "cerl-toolkit-"));
  t.teardown(() => rmSync(directory, { recursive: true }));
  const output = join(directory, "output");
  const source = fileURLToPath(new URL(file, import.meta.url));
  runTool("nvcc", ["-std=c++23", "-arch=sm_80", `-I${ROOT}`, ...args, source, "-o", output]);
  return output;
}
