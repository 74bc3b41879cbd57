import { existsSync } from "node:fs";
import { createRequire } from "node:module";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { CerlError } from "../common/errors.js";
import { version } from "../common/version.js";

export type DeviceKind = "cpu" | "cuda";

const PACKAGE_ROOT = fileURLToPath(new URL("../../..", import.meta.url));
const BUILD_COMMANDS = { cpu: "npm run setup", cuda: "npm run build:cuda" };
const PACKAGE_COMMANDS = { cpu: "npm run package", cuda: "npm run package -- --cuda" };

const require = createRequire(import.meta.url);

/** The @napi-rs/cli platform name, such as `linux-x64-gnu`, with `-cuda` appended for CUDA. */
export function getPlatformName(kind: DeviceKind): string {
  const parts = [process.platform, process.arch, process.platform === "linux" && "gnu"];
  return [...parts, kind === "cuda" && "cuda"].filter(Boolean).join("-");
}

export function getBuiltAddonPath(kind: DeviceKind): string {
  return join(PACKAGE_ROOT, "build", kind, "Release", "cerl.node");
}

function findManifest(packageName: string): string | undefined {
  try {
    return require.resolve(`${packageName}/package.json`);
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== "MODULE_NOT_FOUND") throw error;
    return undefined;
  }
}

/** Returns the locally built addon (a clone or a git install), or else the platform package's. */
export function locateAddon(kind: DeviceKind): string {
  if (existsSync(getBuiltAddonPath(kind))) return getBuiltAddonPath(kind);
  if (existsSync(join(PACKAGE_ROOT, "CMakeLists.txt"))) {
    throw new CerlError(`The ${kind} back end is not built. Run \`${BUILD_COMMANDS[kind]}\`.`);
  }
  const packageName = `cerl-${getPlatformName(kind)}`;
  const errorHint =
    `Run \`npm install ./${packageName}-${version}.tgz\`. ` +
    `\`${PACKAGE_COMMANDS[kind]}\` builds that file, in a clone of cerl on this platform.`;
  const manifestPath = findManifest(packageName);
  if (!manifestPath) throw new CerlError(`The ${kind} back end is not installed. ${errorHint}`);
  const manifest: { version: string; main: string } = require(manifestPath);
  if (manifest.version === version) return join(dirname(manifestPath), manifest.main);
  throw new CerlError(
    `${packageName} is version ${manifest.version}, and cerl is ${version}. ${errorHint}`,
  );
}
