import { randomUUID } from "node:crypto";
import { mkdir, readdir, readFile, rename, stat, symlink, writeFile } from "node:fs/promises";
import { dirname, join, relative } from "node:path";
import { CerlError, isSystemError } from "../common/errors.js";
import type { ExecutionContext } from "../common/progress.js";
import {
  COMMIT_PATTERN,
  type FileListing,
  getCacheDirectory,
  HubClient,
  HubHttpError,
  isOffline,
  type Repository,
} from "./client.js";
import { downloadBlob } from "./download.js";

/** Selects the `paths` to download. `directory` contains the files of the previous stages. */
export type DownloadStage = (paths: string[], directory: string) => string[] | Promise<string[]>;

type RemoteSnapshot = { root: string; commit: string; listing: FileListing };

const NAME_PATTERN = /^(?!.*(--|\.\.))(\w[\w.-]{0,95}\/)?\w[\w.-]{0,95}$/;
const BLOB_HASH_PATTERN = /^([0-9a-f]{40}|[0-9a-f]{64})$/;
/** Cache directories for each commit's file listing: cerl's, then huggingface_hub's. */
const LISTING_DIRECTORIES = [".cerl", "trees"];

export function isRepositoryName(name: string): boolean {
  return NAME_PATTERN.test(name);
}

function isSafePath(path: string): boolean {
  return path.split("/").every((part) => !/^\.{0,2}$|[\\\0]/.test(part));
}

async function readFileSize(path: string): Promise<number | undefined> {
  const stats = await stat(path).catch(() => undefined);
  return stats?.isFile() ? stats.size : undefined;
}

/** Creates a temporary entry and renames it to `path`, because processes share the cache. */
async function replaceFileAtomic(
  path: string,
  createEntry: (tempPath: string) => Promise<void>,
): Promise<void> {
  await mkdir(dirname(path), { recursive: true });
  const tempPath = join(dirname(path), `.${randomUUID()}`);
  await createEntry(tempPath);
  await rename(tempPath, path);
}

async function listCachedPaths(root: string, commit: string): Promise<string[]> {
  for (const directory of LISTING_DIRECTORIES) {
    const paths = await readFile(join(root, directory, `${commit}.json`), "utf8")
      .then((text) => Object.keys(JSON.parse(text).files))
      .catch(() => undefined);
    if (paths) return paths;
  }
  const snapshotPath = join(root, "snapshots", commit);
  const entries = await readdir(snapshotPath, { recursive: true, withFileTypes: true }).catch(
    () => [],
  );
  return entries
    .filter((entry) => !entry.isDirectory())
    .map((entry) => relative(snapshotPath, join(entry.parentPath, entry.name)));
}

async function findSnapshot(
  root: string,
  revision: string,
  stages: readonly DownloadStage[],
): Promise<string | undefined> {
  const commit = COMMIT_PATTERN.test(revision)
    ? revision
    : (await readFile(join(root, "refs", revision), "utf8").catch(() => "")).trim();
  if (!COMMIT_PATTERN.test(commit)) return undefined;
  const paths = await listCachedPaths(root, commit);
  if (paths.length === 0) return undefined;
  const snapshotPath = join(root, "snapshots", commit);
  for (const selectPaths of stages) {
    for (const path of await selectPaths([...paths], snapshotPath)) {
      if (!isSafePath(path) || (await readFileSize(join(snapshotPath, path))) === undefined)
        return undefined;
    }
  }
  return snapshotPath;
}

async function fetchFile(
  client: HubClient,
  { root, commit, listing }: RemoteSnapshot,
  path: string,
  executionContext: ExecutionContext,
): Promise<void> {
  const file = listing.get(path);
  if (!file) throw new CerlError(`the repository has no file ${JSON.stringify(path)}.`);
  if (!isSafePath(path))
    throw new CerlError(`${JSON.stringify(path)} resolves outside the snapshot.`);
  const linkPath = join(root, "snapshots", commit, path);
  if ((await readFileSize(linkPath)) === file.size) return;
  // The hub masks the hashes of a gated repository with asterisks.
  if (file.hash.startsWith("*")) throw new HubHttpError(403, "GatedRepo");
  if (!BLOB_HASH_PATTERN.test(file.hash))
    throw new Error(`the listing has no checksum for ${path}`);
  const blob = join(root, "blobs", file.hash);
  if ((await readFileSize(blob)) !== file.size) {
    await mkdir(dirname(blob), { recursive: true });
    await downloadBlob(client, { ...file, commit, path, blob }, executionContext);
  }
  await replaceFileAtomic(linkPath, (tempPath) =>
    symlink(relative(dirname(linkPath), blob), tempPath),
  );
}

/** Updates the ref after the download, so an interrupted update keeps the previous commit. */
async function writeRef({ root, commit, listing }: RemoteSnapshot, ref: string): Promise<void> {
  const json = JSON.stringify({ files: Object.fromEntries(listing) });
  await mkdir(join(root, "snapshots", commit), { recursive: true });
  const listingPath = join(root, LISTING_DIRECTORIES[0], `${commit}.json`);
  await replaceFileAtomic(listingPath, (path) => writeFile(path, json));
  if (ref === commit) return;
  await replaceFileAtomic(join(root, "refs", ref), (path) => writeFile(path, commit));
}

/** Downloads each stage's files to the Hugging Face cache and returns the snapshot directory. */
export async function fetchRepository(
  repo: Repository,
  stages: readonly DownloadStage[],
  executionContext: ExecutionContext = {},
): Promise<string> {
  const { type, name, revision = "main" } = repo;
  const { signal, onNotice } = executionContext;
  const createError = (reason: string): CerlError =>
    new CerlError(`Cannot fetch the ${type === "model" ? type : "data set"} "${name}": ${reason}`);
  if (!isRepositoryName(name)) throw createError("expected a hub id of the form owner/name.");
  if (!isSafePath(revision)) throw createError(`"${revision}" is not a branch, tag or commit.`);
  signal?.throwIfAborted();

  const root = join(getCacheDirectory(), [`${type}s`, ...name.split("/")].join("--"));
  if (isOffline()) {
    const cachedPath = await findSnapshot(root, revision, stages);
    if (cachedPath) return cachedPath;
    throw createError(
      `${root} has no complete snapshot. Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download.`,
    );
  }

  const client = await HubClient.create(repo, signal);
  const rethrow = (error: unknown): never => {
    signal?.throwIfAborted();
    if (error instanceof CerlError) throw createError(error.message);
    if (!isSystemError(error)) throw createError(client.formatError(error));
    throw createError(
      `${error.message}. Free disk space in ${root}, or set HF_HOME to another directory.`,
    );
  };

  let commit: string;
  let listing: FileListing;
  try {
    commit = await client.resolveRevision(revision);
    listing = await client.listFiles(commit);
  } catch (error) {
    signal?.throwIfAborted();
    const cachedPath = (await findSnapshot(root, revision, stages)) ?? rethrow(error);
    onNotice?.(`Using the cached copy of "${name}": ${client.formatError(error)}`);
    return cachedPath;
  }

  const snapshotPath = join(root, "snapshots", commit);
  for (const selectPaths of stages) {
    for (const path of await selectPaths([...listing.keys()], snapshotPath)) {
      await fetchFile(client, { root, commit, listing }, path, executionContext).catch(rethrow);
    }
  }
  // A shared cache may be read-only; the snapshot is usable regardless.
  await writeRef({ root, commit, listing }, revision).catch((error: Error) =>
    onNotice?.(`"${name}" may be unavailable offline: ${error.message}`),
  );
  return snapshotPath;
}
