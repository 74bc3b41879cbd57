import { open, rename, rm, writeFile } from "node:fs/promises";
import { dirname } from "node:path";
import { CerlError, isSystemError } from "./errors.js";

/** Suffix of a file or directory that is still being written. */
export const PARTIAL_SUFFIX = ".partial";

/** Wraps a system call error in a `CerlError`. Returns any other `error` unchanged. */
export function wrapWriteError(path: string, error: unknown): unknown {
  if (!isSystemError(error)) return error;
  const isDiskFull = error.code === "ENOSPC" || error.code === "EDQUOT";
  const errorHint = isDiskFull ? ". The disk is full: free disk space and rerun the command." : "";
  return new CerlError(`Cannot write ${path}: ${error.message}${errorHint}`, { cause: error });
}

/** Calls fsync on a file or a directory. */
export async function syncPath(path: string): Promise<void> {
  await using handle = await open(path, "r");
  await handle.sync();
}

/** Replaces `path` atomically and durably. On failure, the previous content is preserved. */
export async function writeFileAtomic(
  path: string,
  content: string | Iterable<string> | AsyncIterable<string | Uint8Array>,
): Promise<void> {
  const partialPath = path + PARTIAL_SUFFIX;
  try {
    await writeFile(partialPath, content);
    await syncPath(partialPath);
    await rename(partialPath, path);
    await syncPath(dirname(path));
  } catch (error) {
    await rm(partialPath, { force: true }).catch(() => undefined);
    throw wrapWriteError(path, error);
  }
}

export function writeJsonAtomic(path: string, value: unknown): Promise<void> {
  return writeFileAtomic(path, `${JSON.stringify(value, null, 2)}\n`);
}
