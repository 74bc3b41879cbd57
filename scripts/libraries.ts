import { execFileSync } from "node:child_process";

/** The C library's files, which must match the machine's dynamic loader. */
const C_LIBRARY_PATTERN = /^lib(c|m|dl|rt|pthread)\.so\./;

/** Parses `lddOutput` into a map from library name to path, excluding the C library. */
export function parseLinkedLibraries(lddOutput: string): Map<string, string> {
  const libraries = new Map<string, string>();
  for (const [, name, path] of lddOutput.matchAll(/^\s*(\S+) => (.+?)(?: \(0x\w+\))?$/gm)) {
    if (path === "not found") {
      throw new Error(`${name} was not found. Add its directory to LD_LIBRARY_PATH.`);
    }
    if (!C_LIBRARY_PATTERN.test(name)) libraries.set(name, path);
  }
  return libraries;
}

export function listLinkedLibraries(binaryPath: string): Map<string, string> {
  return parseLinkedLibraries(execFileSync("ldd", [binaryPath], { encoding: "utf8" }));
}
