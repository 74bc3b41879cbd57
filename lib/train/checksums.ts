/** A directory's SHA-256 checksums, in the format that `sha256sum --check` reads. */
import { readdir } from "node:fs/promises";
import { join } from "node:path";
import { CerlError } from "../common/errors.js";
import { fingerprintFile } from "../common/fingerprint.js";
import { writeFileAtomic } from "../common/write-file.js";
import { MEBIBYTE, readText, resolveFile } from "../hub/files.js";

export const CHECKSUMS_FILE = "checksums.sha256";
const LINE_PATTERN = /^([0-9a-f]{64}) {2}(\w[\w.-]*)$/;

/** The directory's content differs from what was written. I/O errors do not throw this. */
export class CorruptCheckpointError extends CerlError {}

/** Lists `lastFileName` last, so that a truncated checksum file is detectable. */
export async function writeChecksums(directory: string, lastFileName: string): Promise<void> {
  const fileNames = (await readdir(directory)).filter((name) => name !== lastFileName).sort();
  const lines = [];
  for (const name of [...fileNames, lastFileName]) {
    lines.push(`${await fingerprintFile(join(directory, name))}  ${name}\n`);
  }
  await writeFileAtomic(join(directory, CHECKSUMS_FILE), lines.join(""));
}

/** Returns the checksums by file name. */
export async function readChecksums(directory: string, lastFileName: string) {
  const text = await readText(directory, CHECKSUMS_FILE, MEBIBYTE);
  if (text === undefined) throw new CorruptCheckpointError(`${CHECKSUMS_FILE} is missing`);
  const checksums = new Map<string, string>();
  for (const line of text.trimEnd().split("\n")) {
    const [, checksum, name] = LINE_PATTERN.exec(line) ?? [];
    if (!name) throw new CorruptCheckpointError(`${CHECKSUMS_FILE} has a malformed line`);
    checksums.set(name, checksum);
  }
  if (checksums.has(lastFileName)) return checksums;
  throw new CorruptCheckpointError(`${CHECKSUMS_FILE} does not list ${lastFileName}`);
}

export async function verifyFile(directory: string, name: string, expectedChecksum?: string) {
  const file = await resolveFile(directory, name);
  if (!file) throw new CorruptCheckpointError(`${name} is missing`);
  if ((await fingerprintFile(file.path)) !== expectedChecksum) {
    throw new CorruptCheckpointError(`${name} does not match its checksum`);
  }
}
