// Packs Node, its libraries, both addons, the sources and the tests for a GPU machine with no network.
import { execFileSync } from "node:child_process";
import { chmodSync, copyFileSync, cpSync, mkdirSync, rmSync, statSync } from "node:fs";
import { basename, join, relative } from "node:path";
import { listLinkedLibraries } from "./libraries.js";
import { BUILD_DIRECTORY, ROOT } from "./paths.js";
import { runMain } from "./run-main.js";

const BUNDLE_NAME = "cerl-offline";
const MAX_BYTES = 50e6;

const BUNDLED_PATHS = [
  "package.json",
  "CMakeLists.txt",
  "dist",
  "native",
  "cuda",
  "test",
  "bench",
  "docs",
  "build/cpu/Release/cerl.node",
  "build/cuda/Release",
];

/** The development dependencies that the back ends' tests and a rebuild require. */
const TOOLS = ["ava", "fast-check", "cmake-js", "node-addon-api", "node-api-headers"];
const MAP_OR_TYPES_PATTERN = /\.(map|d\.[cm]?ts)$/;
const TOKENIZER_ADDON_NAME = `tokenizers.${process.platform}-${process.arch}-gnu.node`;

function shouldBundle(path: string): boolean {
  const name = basename(path);
  if (/^tokenizers\..*\.node$/.test(name)) return name === TOKENIZER_ADDON_NAME;
  return !MAP_OR_TYPES_PATTERN.test(name);
}

function listPackageDirectories(): string[] {
  const selector = [":root .prod", ...TOOLS.map((tool) => `#${tool}, #${tool} *`)].join(", ");
  const options = { cwd: ROOT, encoding: "utf8", maxBuffer: Infinity } as const;
  const output = execFileSync("npm", ["query", selector], options);
  return JSON.parse(output).map((entry: { location: string }) => entry.location);
}

function stageFiles(directory: string): void {
  rmSync(directory, { recursive: true, force: true });
  mkdirSync(join(directory, "bin"), { recursive: true });
  for (const path of [...BUNDLED_PATHS, ...listPackageDirectories()]) {
    const options = { recursive: true, verbatimSymlinks: true, filter: shouldBundle };
    cpSync(join(ROOT, path), join(directory, path), options);
  }
  mkdirSync(join(directory, "lib"));
  // The addons and the tokenizer depend only on Node's shared libraries and NVIDIA's.
  const libraries = [...listLinkedLibraries(process.execPath)];
  const binaries = libraries.map(([name, path]) => [`lib/${name}`, path]);
  for (const [name, path] of [["bin/node", process.execPath], ...binaries]) {
    execFileSync("strip", ["-o", join(directory, name), path]);
  }
  copyFileSync(join(ROOT, "scripts", "offline-run.sh"), join(directory, "run"));
  chmodSync(join(directory, "run"), 0o755);
}

function writeBundle(): void {
  const archivePath = join(BUILD_DIRECTORY, `${BUNDLE_NAME}.tar.xz`);
  stageFiles(join(BUILD_DIRECTORY, BUNDLE_NAME));
  execFileSync("tar", ["--create", "--xz", "--file", archivePath, BUNDLE_NAME], {
    cwd: BUILD_DIRECTORY,
    env: { ...process.env, XZ_OPT: "--x86 --lzma2=preset=6 --threads=0" },
    stdio: "inherit",
  });
  rmSync(join(BUILD_DIRECTORY, BUNDLE_NAME), { recursive: true });
  const archiveBytes = statSync(archivePath).size;
  const formattedSize = `${(archiveBytes / 1e6).toFixed(1)} MB`;
  if (archiveBytes > MAX_BYTES)
    throw new Error(`${archivePath} is ${formattedSize}; the limit is ${MAX_BYTES / 1e6}.`);
  console.log(`${relative(ROOT, archivePath)}: ${formattedSize}`);
  console.log(`On the GPU machine: tar -xf ${BUNDLE_NAME}.tar.xz && ${BUNDLE_NAME}/run`);
}

await runMain(writeBundle);
