import { mkdir, readdir, readFile, rm, rmdir, stat } from "node:fs/promises";
import { join } from "node:path";
import { z } from "zod";
import { CerlError, getErrorMessage } from "./errors.js";
import { LOCK_FILE, lockDirectory } from "./lock.js";
import type { ExecutionContext } from "./progress.js";
import { redactOption } from "./secrets.js";
import { version as cerlVersion } from "./version.js";
import { PARTIAL_SUFFIX, wrapWriteError, writeJsonAtomic } from "./write-file.js";

const RECORD_FILE = "run.json";
/** Format version of run.json and of the cerl-specific checkpoint files. */
export const FORMAT_VERSION = 1;

/** Entries ignored when checking whether a directory is empty. */
const IGNORED_ENTRIES = [LOCK_FILE, RECORD_FILE + PARTIAL_SUFFIX, "lost+found", ".DS_Store"];

/** Jobs with equal identities are the same job, so one can resume the other. */
export interface JobIdentity {
  /** The command, such as "train" or "eval". */
  kind: string;
  /** Recorded in full, with access tokens redacted. */
  options: object;
  /** Options exempt from comparison: fingerprinted paths and those that cannot affect results. */
  exemptOptions: readonly string[];
  /** Content hash of each input, keyed by option name. */
  fingerprints: Readonly<Record<string, string | undefined>>;
}

const recordSchema = z.object({
  version: z.int(),
  cerl: z.string(),
  kind: z.string(),
  options: z.record(z.string(), z.unknown()),
  fingerprints: z.record(z.string(), z.string()),
});

export type JobRecord = z.output<typeof recordSchema>;

export interface OptionChange {
  key: string;
  /** Such as "seed was 0 and is now 1". */
  text: string;
}

function createRecord({ kind, options, fingerprints }: JobIdentity): JobRecord {
  const record = { version: FORMAT_VERSION, cerl: cerlVersion, kind, options, fingerprints };
  return JSON.parse(JSON.stringify(record, redactOption));
}

export function listJobChanges(previousRecord: JobRecord, identity: JobIdentity): OptionChange[] {
  const currentRecord = createRecord(identity);
  const formatValue = (value: unknown): string => JSON.stringify(value) ?? "not set";
  const listChangedKeys = (field: "options" | "fingerprints"): string[] =>
    Object.keys({ ...previousRecord[field], ...currentRecord[field] }).filter(
      (key) => formatValue(previousRecord[field][key]) !== formatValue(currentRecord[field][key]),
    );
  const options = listChangedKeys("options").filter((key) => !identity.exemptOptions.includes(key));
  const formatOption = (key: string): string =>
    `${key} was ${formatValue(previousRecord.options[key])} and is now ${formatValue(currentRecord.options[key])}`;
  const changedInputs = listChangedKeys("fingerprints");
  return [
    ...options.map((key) => ({ key, text: formatOption(key) })),
    ...changedInputs.map((key) => ({ key, text: `the content of ${key} has changed` })),
  ];
}

export function checkFormatVersion(path: string, version: number): void {
  if (version <= FORMAT_VERSION) return;
  throw new CerlError(
    `${path} has format ${version}, but the maximum supported is ${FORMAT_VERSION}. Upgrade cerl.`,
  );
}

async function listEntries(directory: string): Promise<string[]> {
  const entries = await readdir(directory).catch((error: NodeJS.ErrnoException) => {
    if (error.code === "ENOENT") return [];
    throw wrapWriteError(directory, error);
  });
  return entries.filter((entry) => !IGNORED_ENTRIES.includes(entry));
}

/** Returns undefined if `directory` is empty. Throws unless it contains a job of `kind`. */
export async function readJobRecord(
  directory: string,
  kind: string,
): Promise<JobRecord | undefined> {
  const entries = await listEntries(directory);
  if (entries.length === 0) return undefined;
  if (!entries.includes(RECORD_FILE)) {
    throw new CerlError(
      `${directory} is not empty, and \`cerl ${kind}\` did not write it. Use another directory.`,
    );
  }
  const path = join(directory, RECORD_FILE);
  const createReadError = (reason: string): CerlError =>
    new CerlError(`Cannot read ${path}: ${reason}. Restore it, or use another directory.`);
  const storedRecord = await readFile(path, "utf8")
    .then(JSON.parse)
    .catch((error: unknown) => {
      throw createReadError(getErrorMessage(error));
    });
  if (typeof storedRecord?.version === "number") checkFormatVersion(path, storedRecord.version);
  const { data: record } = recordSchema.safeParse(storedRecord);
  if (!record) throw createReadError("invalid job record");
  if (record.kind === kind) return record;
  throw new CerlError(
    `${directory} contains the output of \`cerl ${record.kind}\`. Use another directory.`,
  );
}

/** True if `directory` has a subdirectory or a non-empty file other than `RECORD_FILE`. */
async function hasResults(directory: string): Promise<boolean> {
  for (const entry of await listEntries(directory)) {
    const stats = await stat(join(directory, entry));
    if (entry !== RECORD_FILE && (stats.isDirectory() || stats.size > 0)) return true;
  }
  return false;
}

export function createJobChangedError(
  directory: string,
  changes: readonly OptionChange[],
  errorHint = "",
): CerlError {
  const lines = changes.map(({ text }) => `\n  ${text}`).join("");
  return new CerlError(
    `${directory} contains a job with different options or inputs:${lines}\n` +
      `To resume it, revert the changes${errorHint}. To start a new job, use another directory.`,
  );
}

/** An exclusive write lock on an output directory. */
export class DirectoryLock implements AsyncDisposable {
  readonly #cleanup = new AsyncDisposableStack();

  /** Creates and locks `directory`. Unlike `lockOutputDirectory`, writes no job record. */
  static async acquire(
    directory: string,
    kind: string,
    executionContext: ExecutionContext = {},
  ): Promise<DirectoryLock> {
    // Validate first, so that no lock file is created in an unrelated directory.
    await readJobRecord(directory, kind);
    let unlock: (() => Promise<void>) | undefined;
    try {
      const isNewDirectory = (await mkdir(directory, { recursive: true })) !== undefined;
      unlock = await lockDirectory(directory, executionContext.onNotice);
      const previous = await readJobRecord(directory, kind);
      const isResumed = previous !== undefined && (await hasResults(directory));
      return new DirectoryLock(directory, isResumed ? previous : undefined, isNewDirectory, unlock);
    } catch (error) {
      await unlock?.();
      throw wrapWriteError(directory, error);
    }
  }

  private constructor(
    readonly directory: string,
    /** Record of the previous job, or undefined if that job wrote no results. */
    readonly previous: JobRecord | undefined,
    isNewDirectory: boolean,
    unlock: () => Promise<void>,
  ) {
    // Callbacks run in LIFO order. `rmdir` is expected to fail if the directory is not empty.
    if (isNewDirectory) this.#cleanup.defer(() => rmdir(directory).catch(() => undefined));
    this.#cleanup.defer(unlock);
    this.#cleanup.defer(async () => {
      const entries = await listEntries(directory);
      if (entries.join() === RECORD_FILE) await rm(join(directory, RECORD_FILE));
    });
  }

  /** True if the directory contains results to resume from. */
  get isResumed(): boolean {
    return this.previous !== undefined;
  }

  writeRecord(identity: JobIdentity): Promise<void> {
    return writeJsonAtomic(join(this.directory, RECORD_FILE), createRecord(identity));
  }

  /** Unlocks the directory. If the job wrote no results, removes what the lock created. */
  release(): Promise<void> {
    return this.#cleanup.disposeAsync();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.release();
  }
}

/**
 * Locks `directory` and records `identity` in it. Throws if it is already locked, or contains
 * unrelated files or the results of a different job.
 */
export async function lockOutputDirectory(
  directory: string,
  identity: JobIdentity,
  executionContext: ExecutionContext = {},
): Promise<DirectoryLock> {
  await using cleanup = new AsyncDisposableStack();
  const lock = cleanup.use(await DirectoryLock.acquire(directory, identity.kind, executionContext));
  const changes = lock.previous ? listJobChanges(lock.previous, identity) : [];
  if (changes.length > 0) throw createJobChangedError(directory, changes);
  await lock.writeRecord(identity);
  cleanup.move();
  return lock;
}
