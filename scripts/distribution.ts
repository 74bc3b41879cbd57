// Installs Debian packages and Python wheels under build/, without root and without changing the system.
import { spawnSync } from "node:child_process";
import { existsSync, mkdirSync, readdirSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { delimiter, join } from "node:path";
import { BUILD_DIRECTORY } from "./paths.js";

export const PACKAGE_DIRECTORY = join(BUILD_DIRECTORY, "packages");
export const CMAKE_DIRECTORY = join(BUILD_DIRECTORY, "cmake");

/** Disables the system's APT update hooks, which would modify system files. */
const APT_CONFIG = `#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
`;

/** Returns an environment in which the programs and headers under build/ take precedence. */
export function createBuildEnvironment(): NodeJS.ProcessEnv {
  const libraryDirectories = ["lib", "usr/lib"]
    .map((name) => join(PACKAGE_DIRECTORY, name))
    .filter((parentDirectory) => existsSync(parentDirectory))
    .flatMap((parent) => readdirSync(parent).map((name) => join(parent, name)))
    .filter((path) => /-linux-gnu\w*$/.test(path));
  const prependPaths = (name: string, paths: string[]) => ({
    [name]: [...paths.filter((path) => existsSync(path)), process.env[name]]
      .filter(Boolean)
      .join(delimiter),
  });
  return {
    ...process.env,
    ...prependPaths("PATH", [
      join(CMAKE_DIRECTORY, "cmake/data/bin"),
      join(PACKAGE_DIRECTORY, "usr/bin"),
    ]),
    ...prependPaths("LD_LIBRARY_PATH", libraryDirectories),
    ...prependPaths("CMAKE_PREFIX_PATH", [join(PACKAGE_DIRECTORY, "usr")]),
    ...prependPaths("PYTHONPATH", [join(PACKAGE_DIRECTORY, "usr/lib/python3/dist-packages")]),
  };
}

export function spawnTool(program: string, args: string[], input = "") {
  const env = createBuildEnvironment();
  return spawnSync(program, args, { env, input, encoding: "utf8", maxBuffer: Infinity });
}

/** Returns the stdout of `program`, or undefined if `program` is missing or fails. */
export function tryRunCommand(program: string, args: string[], input = ""): string | undefined {
  const result = spawnTool(program, args, input);
  return result.status === 0 ? result.stdout : undefined;
}

export function isInstalled(program: string): boolean {
  return tryRunCommand(program, ["--version"]) !== undefined;
}

/** Whether the first `major.minor` in `versionText` is at least `minVersion`. */
export function isVersionAtLeast(versionText: string | undefined, minVersion: string): boolean {
  const version = versionText?.match(/\d+\.\d+/)?.[0];
  return version !== undefined && version.localeCompare(minVersion, "en", { numeric: true }) >= 0;
}

/** Unpacks `packages` and their uninstalled dependencies into `PACKAGE_DIRECTORY`. */
export function unpackPackages(packages: string[]): void {
  const errorHint = `Install ${packages.join(", ")} (Debian's package names), then build again.`;
  if (!isInstalled("apt-get")) throw new Error(`Build tools are missing. ${errorHint}`);
  console.error(`Unpacking ${packages.join(", ")} into ${PACKAGE_DIRECTORY}...`);

  const aptDirectory = join(PACKAGE_DIRECTORY, "apt");
  const archiveDirectory = join(aptDirectory, "archives");
  const configPath = join(aptDirectory, "apt.conf");
  rmSync(aptDirectory, { recursive: true, force: true });
  mkdirSync(join(archiveDirectory, "partial"), { recursive: true });
  mkdirSync(join(aptDirectory, "lists/partial"), { recursive: true });
  writeFileSync(configPath, APT_CONFIG);
  const options = [
    `Dir::State::Lists=${join(aptDirectory, "lists")}`,
    `Dir::State::extended_states=${join(aptDirectory, "extended_states")}`,
    `Dir::Cache=${aptDirectory}`,
    `Dir::Cache::Archives=${archiveDirectory}`,
    `Dir::Log=${aptDirectory}`,
    "Debug::NoLocking=true",
  ].flatMap((option) => ["-o", option]);
  const runApt = (args: string[]) =>
    spawnSync("apt-get", ["-qq", "-c", configPath, ...options, ...args], { encoding: "utf8" });

  // An unrelated APT source may fail to update, so only the download's exit code is checked.
  const update = runApt(["update"]);
  const download = runApt(["install", "--download-only", "--no-install-recommends", ...packages]);
  if (download.status !== 0) {
    throw new Error(`${update.stderr}${download.stderr}The apt-get download failed. ${errorHint}`);
  }
  for (const name of readdirSync(archiveDirectory).filter((fileName) =>
    fileName.endsWith(".deb"),
  )) {
    const args = ["-x", join(archiveDirectory, name), PACKAGE_DIRECTORY];
    const result = spawnSync("dpkg", args, { encoding: "utf8" });
    if (result.status !== 0) throw new Error(`${result.stderr}Cannot unpack ${name}. ${errorHint}`);
  }
  rmSync(aptDirectory, { recursive: true });
}

/**
 * Replaces `directory` with the wheels that `requirements` (pip arguments) name. pip is the client
 * so that the user's index, proxy and cache settings apply. The wheels hold native programs, so any
 * Python version can install them. An interrupted install leaves `directory` unchanged.
 */
export function installWheels(requirements: string[], directory: string): void {
  if (!tryRunCommand("python3", ["-m", "pip", "--version"])) unpackPackages(["python3-pip"]);
  const partialDirectory = `${directory}.partial`;
  rmSync(partialDirectory, { recursive: true, force: true });
  const flags = ["--quiet", "--no-deps", "--no-compile", "--no-user", "--only-binary=:all:"];
  const installArgs = ["-m", "pip", "install", ...flags, "--target", partialDirectory];
  const result = spawnTool("python3", [...installArgs, ...requirements]);
  if (result.status !== 0) {
    throw new Error(`${result.stderr}pip install ${requirements.join(" ")} failed.`);
  }
  rmSync(directory, { recursive: true, force: true });
  renameSync(partialDirectory, directory);
}
