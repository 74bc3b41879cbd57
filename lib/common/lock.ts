import { constants, type FileHandle, open, rm, stat } from "node:fs/promises";
import { hostname } from "node:os";
import { join } from "node:path";
import { tryLock } from "fs-native-extensions";
import { CerlError } from "./errors.js";
import type { WarningHandler } from "./progress.js";

export const LOCK_FILE = ".lock";
const OPEN_FLAGS = constants.O_RDWR | constants.O_CREAT | constants.O_NOFOLLOW;

/** Error codes of file systems without lock support, such as Lustre mounted without `flock`. */
const UNSUPPORTED_CODES: readonly unknown[] = ["ENOSYS", "ENOLCK", "ENOTSUP"];

function tryAcquireLock(file: FileHandle, directory: string, onNotice?: WarningHandler): boolean {
  try {
    return tryLock(file.fd);
  } catch (error) {
    if (!UNSUPPORTED_CODES.includes((error as NodeJS.ErrnoException).code)) throw error;
    onNotice?.(`${directory} does not support file locks. Run only one job in it at a time.`);
    return true;
  }
}

/** Returns the unlock function. The kernel also releases the lock when the process exits. */
export async function lockDirectory(
  directory: string,
  onNotice?: WarningHandler,
): Promise<() => Promise<void>> {
  const lockPath = join(directory, LOCK_FILE);
  for (;;) {
    await using cleanup = new AsyncDisposableStack();
    const file = cleanup.use(await open(lockPath, OPEN_FLAGS));
    if (!tryAcquireLock(file, directory, onNotice)) {
      const lockOwner = (await file.readFile("utf8")).trim() || "another process";
      throw new CerlError(
        `${directory} is in use by ${lockOwner}. Stop it, wait for it to exit, or use another directory.`,
      );
    }
    // The previous lock owner may have unlinked `lockPath` between `open` and `tryLock`.
    const pathStats = await stat(lockPath).catch(() => undefined);
    if (pathStats?.ino !== (await file.stat()).ino) continue;
    await file.truncate();
    await file.writeFile(`process ${process.pid} on ${hostname()}\n`);
    cleanup.move();
    return () => rm(lockPath, { force: true }).finally(() => file.close());
  }
}
