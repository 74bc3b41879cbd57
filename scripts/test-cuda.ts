// Runs the CUDA back end's tests on an addon that is already built.
import { execFileSync, spawnSync } from "node:child_process";
import { existsSync } from "node:fs";
import { join } from "node:path";
import { loadDevice } from "../lib/addon/load.js";
import { ROOT } from "./paths.js";
import { runMain } from "./run-main.js";

const AVA_ARGS = ["node_modules/ava/entrypoints/cli.js", "--config", "test/cuda/ava.config.js"];
const SUITE = ["test/backend/*.test.js", "test/cuda/*.check.js"];
const SANITIZER_TOOLS = ["memcheck", "racecheck", "synccheck"];

function getAddonPath(target: string): string {
  const path = join(ROOT, "build", target, "Release", "cerl.node");
  if (existsSync(path)) return path;
  const command = `node dist/scripts/build.js ${target}`;
  throw new Error(`The ${target} addon is not built. Run \`${command}\`.`);
}

function runCommand(command: string, args: string[], env: NodeJS.ProcessEnv): void {
  const options = { cwd: ROOT, env: { ...process.env, ...env }, stdio: "inherit" } as const;
  const { status, error } = spawnSync(command, args, options);
  if (error) throw new Error(`Cannot run ${command}: ${error.message}. Is it on PATH?`);
  if (status !== 0) throw new Error(`Failed: ${command} ${args.join(" ")}`);
}

function runAva(args: string[], target: string, env: NodeJS.ProcessEnv = {}): void {
  getAddonPath("cpu");
  runCommand(process.execPath, [...AVA_ARGS, ...args], {
    ...env,
    CERL_TEST_ADDON: getAddonPath(target),
    XDG_CACHE_HOME: join(ROOT, "build", target, "cache"),
  });
}

/** Node is not built with ASan, so the ASan runtime must be preloaded. */
function createAsanEnvironment(): NodeJS.ProcessEnv {
  const compiler = process.env.CXX ?? "c++";
  const runtimePath = execFileSync(compiler, ["-print-file-name=libasan.so"], { encoding: "utf8" });
  return {
    LD_PRELOAD: runtimePath.trim(),
    // Node leaks memory at exit, and ASan's fake stacks do not support fibers.
    ASAN_OPTIONS: "detect_leaks=0:detect_stack_use_after_return=0",
    CERL_SIM_ORDER: process.env.CERL_SIM_ORDER ?? "backward",
  };
}

function runGpuSuite(): void {
  loadDevice("cuda");
  // Each process holds a CUDA context.
  runAva(["--concurrency", "4", ...SUITE], "cuda");
}

function runSanitizer(): void {
  loadDevice("cuda");
  const env = { CERL_TEST_ADDON: getAddonPath("cuda") };
  for (const tool of SANITIZER_TOOLS) {
    // The filter excludes cuBLAS's kernels.
    const options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=cerl"];
    runCommand("compute-sanitizer", [...options, process.execPath, "test/cuda/probe.js"], env);
  }
}

const MODES = new Map<string, () => void>([
  ["sim", () => runAva([...SUITE, "test/cuda-sim"], "sim")],
  [
    "sim-asan",
    () => runAva([...SUITE, "test/cuda-sim/misuse.check.js"], "sim-asan", createAsanEnvironment()),
  ],
  ["toolkit", () => runCommand(process.execPath, [...AVA_ARGS, "test/cuda/toolkit"], {})],
  ["gpu-suite", runGpuSuite],
  ["gpu-sanitizer", runSanitizer],
  [
    "gpu",
    () => {
      runGpuSuite();
      runSanitizer();
    },
  ],
  ["cpu", () => runAva([SUITE[0]], "cpu")],
]);

await runMain(() => {
  const runMode = MODES.get(process.argv[2]);
  if (!runMode) throw new Error(`Expected one of ${[...MODES.keys()].join(", ")}.`);
  runMode();
});
