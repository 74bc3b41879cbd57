import { createHash, type Hash, randomUUID } from "node:crypto";
import { type FileHandle, open, readdir, rename, rm, stat } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { isSystemError } from "../common/errors.js";
import type { ExecutionContext } from "../common/progress.js";
import { type HubClient, HubHttpError, type RemoteFile } from "./client.js";

/** Backoff before each retry. The sequence restarts when an attempt exceeds `maxOffset`. */
const RETRY_DELAYS_MS = [100, 400, 1600];
const SHA256_HEX_LENGTH = 64;
const PARTIAL_CONTENT = 206;
const RETRYABLE_STATUSES = [408, 429, 500, 502, 503, 504];
const STALE_AGE_MS = 60 * 60 * 1000;

export interface Download extends RemoteFile {
  commit: string;
  path: string;
  /** Destination path of the verified file. */
  blob: string;
}

/** Length and running hash of the bytes written so far. */
interface DownloadProgress {
  length: number;
  hash: Hash;
}

function createProgress({ hash, size }: RemoteFile): DownloadProgress {
  const isLfs = hash.length === SHA256_HEX_LENGTH;
  const hasher = isLfs ? createHash("sha256") : createHash("sha1").update(`blob ${size}\0`);
  return { length: 0, hash: hasher };
}

/** Removes partial downloads of `blobPath` left by killed processes. */
async function removeStaleDownloads(blobPath: string): Promise<void> {
  for (const name of await readdir(dirname(blobPath))) {
    if (!name.startsWith(`${basename(blobPath)}.`) || !name.endsWith(".incomplete")) continue;
    const path = join(dirname(blobPath), name);
    const stats = await stat(path).catch(() => undefined);
    if (stats && Date.now() - stats.mtimeMs > STALE_AGE_MS) await rm(path, { force: true });
  }
}

async function downloadBody(
  client: HubClient,
  download: Download,
  file: FileHandle,
  progress: DownloadProgress,
  { onProgress }: ExecutionContext,
): Promise<void> {
  const { commit, path, size } = download;
  const idleController = new AbortController();
  const abortDownload = (): void => idleController.abort(new Error("the download stalled"));
  using timer = setTimeout(abortDownload, client.idleTimeoutMs);
  const response = await client.getFile(commit, path, progress.length, idleController.signal);
  if (response.status !== PARTIAL_CONTENT) {
    Object.assign(progress, createProgress(download));
    await file.truncate();
  }
  for await (const chunk of response.body ?? []) {
    timer.refresh();
    if (progress.length + chunk.length > size) throw new Error(`${path} exceeds ${size} bytes`);
    await file.appendFile(chunk);
    progress.hash.update(chunk);
    progress.length += chunk.length;
    onProgress?.({ stage: `download ${path}`, done: progress.length, total: size });
  }
  if (progress.length < size) throw new Error(`${path} is shorter than ${size} bytes`);
}

function isRetryable(error: unknown): boolean {
  if (error instanceof HubHttpError) return RETRYABLE_STATUSES.includes(error.status);
  return !isSystemError(error);
}

/** Downloads, verifies and atomically publishes the blob. Resumes after a connection failure. */
export async function downloadBlob(
  client: HubClient,
  download: Download,
  executionContext: ExecutionContext,
): Promise<void> {
  await removeStaleDownloads(download.blob);
  const partialPath = `${download.blob}.${randomUUID()}.incomplete`;
  const file = await open(partialPath, "ax");
  try {
    const progress = createProgress(download);
    let retryCount = 0;
    let maxOffset = 0;
    while (progress.length < download.size) {
      try {
        await downloadBody(client, download, file, progress, executionContext);
      } catch (error) {
        if (progress.length > maxOffset) retryCount = 0;
        maxOffset = Math.max(maxOffset, progress.length);
        if (retryCount === RETRY_DELAYS_MS.length || !isRetryable(error)) throw error;
        await sleep(RETRY_DELAYS_MS[retryCount++], undefined, { signal: executionContext.signal });
      }
    }
    if (progress.hash.digest("hex") !== download.hash) {
      throw new Error(`${download.path} does not match its checksum`);
    }
    await file.sync();
    await rename(partialPath, download.blob);
  } finally {
    await file.close();
    await rm(partialPath, { force: true });
  }
}
