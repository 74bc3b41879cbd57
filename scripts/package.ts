// Packs the build outputs into build/npm: the main package, and one for each back end on this platform.
import { execFileSync } from "node:child_process";
import fs from "node:fs";
import { basename, dirname, join } from "node:path";
import { parseArgs } from "node:util";
import { type DeviceKind, getBuiltAddonPath, getPlatformName } from "../lib/addon/locate.js";
import { listLinkedLibraries } from "./libraries.js";
import { ROOT } from "./paths.js";
import { runMain } from "./run-main.js";

const OUTPUT_DIRECTORY = join(ROOT, "build", "npm");

interface Manifest extends Record<string, unknown> {
  files: string[];
}

const sourceManifest: Manifest = JSON.parse(fs.readFileSync(join(ROOT, "package.json"), "utf8"));

function packDirectory(directory: string, manifest: Manifest): void {
  fs.writeFileSync(join(directory, "package.json"), `${JSON.stringify(manifest, null, 2)}\n`);
  const args = ["pack", "--loglevel=error", "--pack-destination", OUTPUT_DIRECTORY];
  const tarballName = execFileSync("npm", args, { cwd: directory, encoding: "utf8" }).trim();
  fs.rmSync(directory, { recursive: true });
  console.log(join(OUTPUT_DIRECTORY, tarballName));
}

/**
 * The manifest lists no platform package as a dependency, not even an optional one: npm would
 * resolve that name in the registry, where anyone can publish it.
 */
function packMainPackage(): void {
  const directory = join(OUTPUT_DIRECTORY, "main");
  const { scripts, devDependencies, ava, binary, ...manifest } = sourceManifest;
  const files = sourceManifest.files.filter((path) => !path.startsWith("build/"));
  for (const path of [...files, "README.md", "LICENSE"]) {
    if (!fs.existsSync(join(ROOT, path))) continue;
    fs.cpSync(join(ROOT, path), join(directory, path), { recursive: true });
  }
  packDirectory(directory, { ...manifest, files });
}

/** The addon's libraries that Node does not link, and NVRTC, which cuBLASLt loads at run time. */
function listPackagedLibraries(addonPath: string): [name: string, path: string][] {
  const nodeLibraries = listLinkedLibraries(process.execPath);
  const libraries = [...listLinkedLibraries(addonPath)].filter(
    ([name]) => !nodeLibraries.has(name),
  );
  const blasPath = libraries.find(([name]) => name.startsWith("libcublasLt"))?.[1];
  const patterns = ["libnvrtc.so.13", "libnvrtc-builtins.so.13.+([0-9])"];
  const nvrtcPaths = blasPath
    ? fs.globSync(patterns.map((pattern) => join(dirname(blasPath), pattern)))
    : [];
  return [...libraries, ...nvrtcPaths.map((path): [string, string] => [basename(path), path])];
}

/** Uses the layout of `napi create-npm-dirs`. The addon finds its libraries by $ORIGIN. */
function packAddon(kind: DeviceKind): void {
  const platform = getPlatformName(kind);
  const directory = join(OUTPUT_DIRECTORY, platform);
  const main = `cerl.${platform}.node`;
  const addonPath = getBuiltAddonPath(kind);
  const files = new Map([[main, addonPath], ...listPackagedLibraries(addonPath)]);
  for (const [name, path] of files) fs.cpSync(path, join(directory, name), { dereference: true });
  packDirectory(directory, {
    name: `cerl-${platform}`,
    version: sourceManifest.version,
    description: `The ${kind} back end of cerl`,
    private: sourceManifest.private,
    license: sourceManifest.license,
    main,
    files: [...files.keys()],
    engines: sourceManifest.engines,
    os: [process.platform],
    cpu: [process.arch],
    libc: ["glibc"],
  });
}

await runMain(() => {
  const { values } = parseArgs({ options: { cuda: { type: "boolean" } } });
  if (process.platform !== "linux") throw new Error("Packages are made on Linux only.");
  const kinds: DeviceKind[] = values.cuda ? ["cpu", "cuda"] : ["cpu"];
  for (const kind of kinds) {
    execFileSync(process.execPath, [join(ROOT, "dist/scripts/build.js"), kind]);
  }
  fs.rmSync(OUTPUT_DIRECTORY, { recursive: true, force: true });
  fs.mkdirSync(OUTPUT_DIRECTORY);
  packMainPackage();
  for (const kind of kinds) packAddon(kind);
});
