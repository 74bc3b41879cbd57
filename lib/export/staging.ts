import { mkdir, readdir, rename, rm, rmdir } from "node:fs/promises";
import { basename, dirname, join, resolve } from "node:path";
import { CerlError } from "../common/errors.js";
import { lockDirectory } from "../common/lock.js";
import type { ExecutionContext } from "../common/progress.js";
import { PARTIAL_SUFFIX, syncPath, wrapWriteError } from "../common/write-file.js";
import { CONFIG } from "../hub/files.js";

const IGNORED_ENTRIES = new Set([PARTIAL_SUFFIX, "lost+found", ".DS_Store"]);

/** Returns whether `directory` exists. Throws if it is not empty. */
async function checkEmptyDirectory(directory: string): Promise<boolean> {
  const entries = await readdir(directory).catch((error: NodeJS.ErrnoException) => {
    if (error.code !== "ENOENT") throw error;
  });
  if (entries?.some((entry) => !IGNORED_ENTRIES.has(entry))) {
    throw new CerlError(`${directory} is not empty. Use another output_dir, or remove it.`);
  }
  return entries !== undefined;
}

/** An existing `directory` may be a mount point, so files are moved into it, config.json last. */
async function publishDirectory(stagingPath: string, directory: string): Promise<void> {
  if (await checkEmptyDirectory(directory)) {
    const names = (await readdir(stagingPath)).filter((name) => name !== CONFIG);
    for (const name of [...names, CONFIG])
      await rename(join(stagingPath, name), join(directory, name));
    await syncPath(directory);
  } else {
    await rename(stagingPath, directory);
    await syncPath(dirname(directory));
  }
}

/** `writeFiles` populates a staging directory, which is moved to `directory` only on success. */
export async function writeModelDirectory<Result>(
  directory: string,
  writeFiles: (stagingPath: string) => Promise<Result>,
  executionContext: ExecutionContext,
): Promise<Result> {
  try {
    const targetPath = resolve(directory);
    const tempDirectory = (await checkEmptyDirectory(targetPath))
      ? join(targetPath, PARTIAL_SUFFIX)
      : join(dirname(targetPath), `.${basename(targetPath)}${PARTIAL_SUFFIX}`);
    await mkdir(tempDirectory, { recursive: true });
    const unlock = await lockDirectory(tempDirectory, executionContext.onNotice);
    const stagingPath = join(tempDirectory, "export");
    try {
      // Remove files left by a killed export.
      await rm(stagingPath, { recursive: true, force: true });
      const result = await writeFiles(stagingPath);
      executionContext.signal?.throwIfAborted();
      await publishDirectory(stagingPath, targetPath);
      return result;
    } finally {
      await rm(stagingPath, { recursive: true, force: true }).finally(unlock);
      // `rmdir` is expected to fail if another export has acquired the lock.
      await rmdir(tempDirectory).catch(() => undefined);
    }
  } catch (error) {
    throw wrapWriteError(directory, error);
  }
}
