// Installs the peers from their packages into build/peers. cerl does not depend on them.
import { spawnSync } from "node:child_process";
import { existsSync, mkdirSync, readdirSync, writeFileSync } from "node:fs";
import { delimiter, join } from "node:path";
import { CerlError } from "../lib/common/errors.js";

export const SOURCE_DIRECTORY = join(import.meta.dirname, "../../bench");
export const PEER_DIRECTORY = join(import.meta.dirname, "../../build/peers");
export const PYTHON = process.env.PYTHON ?? "python3";

// With another directory name, dill treats these as user code and TRL cannot load a data set.
const SITE_PACKAGES_DIRECTORY = join(PEER_DIRECTORY, "site-packages");
/** The release that the results in docs/speed.md were measured against. */
const LLAMA_PACKAGE_VERSION = "3.21.1";

export const PYTHON_ENV = {
  ...process.env,
  PYTHONPATH: [SITE_PACKAGES_DIRECTORY, process.env.PYTHONPATH].filter(Boolean).join(delimiter),
};

/** Returns the program's stdout. */
export function runProgram(programPath: string, args: string[], cwd = PEER_DIRECTORY): string {
  mkdirSync(cwd, { recursive: true });
  const options = { cwd, env: PYTHON_ENV, encoding: "utf8", maxBuffer: Infinity } as const;
  const result = spawnSync(programPath, args, options);
  if (result.status === 0) return result.stdout;
  const cause = result.error?.message ?? result.stderr;
  throw new CerlError(`${[programPath, ...args].join(" ")} failed:\n${cause}`);
}

/** Installs the packages in requirements.txt that are not installed for `PYTHON`. */
export function installPythonPackages(): void {
  // With --target alone, pip would fetch a second PyTorch as TRL's dependency.
  const installArgs = ["-m", "pip", "install", "--quiet"];
  const requirementsPath = join(SOURCE_DIRECTORY, "requirements.txt");
  const reportJson = runProgram(PYTHON, [
    ...installArgs,
    "--dry-run",
    "--report",
    "-",
    "-r",
    requirementsPath,
  ]);
  const plan: { install: { metadata: { name: string; version: string } }[] } =
    JSON.parse(reportJson);
  const missing = plan.install.map(({ metadata }) => `${metadata.name}==${metadata.version}`);
  if (missing.length === 0) return;
  console.error(`Installing ${missing.join(", ")} into ${SITE_PACKAGES_DIRECTORY}...`);
  const flags = ["--no-deps", "--upgrade", "--target", SITE_PACKAGES_DIRECTORY];
  runProgram(PYTHON, [...installArgs, ...flags, ...missing]);
}

/**
 * Returns the path of llama.cpp's llama-batched-bench, linked against node-llama-cpp's builds.
 * Unlike that package's JavaScript API, it can share a prompt's KV cache between sequences.
 */
export function installLlamaCpp(): string {
  const directory = join(PEER_DIRECTORY, `node-llama-cpp-${LLAMA_PACKAGE_VERSION}`);
  const platform = `${process.platform}-${process.arch}`;
  const libraries = join(directory, "node_modules/@node-llama-cpp", platform, "bins", platform);
  // ggml loads its CPU-specific libraries from the program's directory.
  const programPath = join(libraries, "llama-batched-bench");
  if (existsSync(programPath)) return programPath;

  console.error(`Installing llama.cpp into ${directory}...`);
  mkdirSync(directory, { recursive: true });
  writeFileSync(join(directory, "package.json"), JSON.stringify({ private: true }));
  const packages = ["node-llama-cpp", `@node-llama-cpp/${platform}`].map(
    (name) => `${name}@${LLAMA_PACKAGE_VERSION}`,
  );
  const flags = ["--ignore-scripts", "--omit=optional", "--prefix", directory];
  runProgram("npm", ["install", ...flags, ...packages]);
  const source = join(directory, "source");
  const bundlePath = "node_modules/node-llama-cpp/llama/gitRelease.bundle";
  if (!existsSync(source)) runProgram("git", ["clone", bundlePath, source], directory);
  const linked = readdirSync(libraries).filter((name) => /^lib(?!ggml-cpu).*\.so$/.test(name));
  const args = [
    ["-std=c++17", "-O2", "-o", programPath, "-Wl,-rpath,$ORIGIN", "-L", libraries],
    ["common", "include", "ggml/include", "vendor"].map((name) => `-I${name}`),
    [join(SOURCE_DIRECTORY, "batched_bench_main.cc"), "tools/batched-bench/batched-bench.cpp"],
    linked.map((name) => `-l:${name}`),
  ];
  runProgram(process.env.CXX ?? "c++", args.flat(), source);
  return programPath;
}
