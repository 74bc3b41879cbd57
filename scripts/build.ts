// Builds addons, each at build/<target>/Release/cerl.node. `--if-gpu` skips the build without a GPU.
import { existsSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";
import { isGpuPresent } from "../lib/addon/gpu-presence.js";
import { findOrInstallNvcc } from "./cuda-toolkit.js";
import {
  CMAKE_DIRECTORY,
  installWheels,
  isInstalled,
  isVersionAtLeast,
  PACKAGE_DIRECTORY,
  spawnTool,
  tryRunCommand,
  unpackPackages,
} from "./distribution.js";
import { BUILD_DIRECTORY, ROOT } from "./paths.js";
import { runMain } from "./run-main.js";

const CMAKE_JS_PATH = fileURLToPath(import.meta.resolve("cmake-js/bin/cmake-js"));
const COMPILER = process.env.CXX ?? "c++";
const MIN_GCC_VERSION = "16.0";
const MIN_CMAKE_VERSION = "4.4";

/** Each target's CMake cache entries. */
const TARGETS = new Map<string, () => Record<string, string>>([
  ["cpu", () => ({ CERL_BACKEND: "cpu" })],
  [
    "cuda",
    () => ({
      CERL_BACKEND: "cuda",
      CMAKE_CUDA_COMPILER: findOrInstallNvcc(COMPILER),
      CMAKE_CUDA_HOST_COMPILER: COMPILER,
    }),
  ],
  ["sim", () => ({ CERL_BACKEND: "sim" })],
  ["sim-asan", () => ({ CERL_BACKEND: "sim", CERL_SANITIZE: "ON" })],
]);

/** Prints the output only if the exit code is nonzero or the output contains a warning. */
function runCmakeJs(args: string[]): void {
  const command = [CMAKE_JS_PATH, ...args, "--directory", ROOT, "--log-level", "error"];
  const result = spawnTool(process.execPath, command);
  const output = result.stdout + result.stderr;
  if (result.status !== 0 || /warning/i.test(output)) process.stderr.write(output);
  if (result.status !== 0) throw new Error(`cmake-js ${args[0]} failed; its output is above.`);
}

function getCompilerVersion(): string {
  const version = tryRunCommand(COMPILER, ["-dumpfullversion"])?.trim();
  if (version && isVersionAtLeast(version, MIN_GCC_VERSION)) return version;
  throw new Error(
    `The C++ compiler "${COMPILER}" is ${version ? `version ${version}` : "missing or not GCC"}. ` +
      "Install g++ 16 or later, and set CXX if it is not the default.",
  );
}

function hasHighway(): boolean {
  const args = ["-E", "-x", "c++", "-I", join(PACKAGE_DIRECTORY, "usr/include"), "-"];
  return tryRunCommand(COMPILER, args, "#include <hwy/detect_targets.h>\n") !== undefined;
}

function installMissingTools(target: string): void {
  const missingPackages = [
    ...(isInstalled("ninja") || isInstalled("make") ? [] : ["ninja-build"]),
    ...(target !== "cpu" || hasHighway() ? [] : ["libhwy-dev"]),
  ];
  if (missingPackages.length > 0) unpackPackages(missingPackages);
  if (!isVersionAtLeast(tryRunCommand("cmake", ["--version"]), MIN_CMAKE_VERSION)) {
    console.error(`Downloading CMake into ${CMAKE_DIRECTORY}...`);
    installWheels([`cmake>=${MIN_CMAKE_VERSION}`], CMAKE_DIRECTORY);
  }
}

function buildTarget(target: string): void {
  const getCacheEntries = TARGETS.get(target);
  if (!getCacheEntries) {
    throw new Error(`Unknown target "${target}". Expected ${[...TARGETS.keys()].join(", ")}.`);
  }
  const compiler = `${COMPILER} ${getCompilerVersion()}`;
  const entries = Object.entries(getCacheEntries());
  const definitions = entries.map(([key, value]) => `--CD${key}=${value}`);
  const architectures = target === "cuda" ? process.env.CUDAARCHS : undefined;
  const configuration = JSON.stringify({ compiler, definitions, architectures });
  const directory = join(BUILD_DIRECTORY, target);
  const stampPath = join(directory, "configuration.json");
  // CMake caches compilers and failed searches, so a changed configuration needs a clean build.
  if (!existsSync(stampPath) || readFileSync(stampPath, "utf8") !== configuration) {
    installMissingTools(target);
    console.error(`Building the ${target} addon...`);
    rmSync(directory, { recursive: true, force: true });
    runCmakeJs(["configure", "--out", directory, ...definitions]);
    writeFileSync(stampPath, configuration);
  }
  const jobCount = process.env.CMAKE_BUILD_PARALLEL_LEVEL ?? String(availableParallelism());
  runCmakeJs(["build", "--out", directory, "--parallel", jobCount]);
}

await runMain(() => {
  const options = { "if-gpu": { type: "boolean" } } as const;
  const { values, positionals } = parseArgs({ options, allowPositionals: true });
  if (!values["if-gpu"] || isGpuPresent()) buildTarget(positionals[0] ?? "cpu");
});
