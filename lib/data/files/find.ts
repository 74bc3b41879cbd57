/** Resolves `--data` to a list of files. */
import { readdir, realpath, stat } from "node:fs/promises";
import { basename, join, sep } from "node:path";
import { CerlError } from "../../common/errors.js";
import { type ExecutionContext, emitWarning } from "../../common/progress.js";
import { fetchRepository, isRepositoryName } from "../../hub/repository.js";
import type { DataFile } from "../types.js";
import { DATA_EXTENSION } from "./read.js";

interface FileQuery {
  data: string;
  split: string;
  subset?: string | undefined;
  executionContext: ExecutionContext;
}

const SPLIT_WORD = /^(?:train|training|test|testing|validation|valid|val|dev)$/;
const DEFAULT_SUBSETS = ["default", "main", "all"];
const NOT_DATA = /(?:^|\/)(?:\.|__MACOSX\/|~\$|(?:dataset_infos?|dataset_dict|state)\.json$)/;
const MAX_LISTED_NAMES = 8;

export function formatList(names: Iterable<string>): string {
  const uniqueNames = [...new Set(names)];
  const omittedCount = uniqueNames.splice(MAX_LISTED_NAMES).length;
  return uniqueNames.join(", ") + (omittedCount > 0 ? ` and ${omittedCount} more` : "");
}

function splitWords(text: string): string[] {
  return text.toLowerCase().split(/[/_. -]+/);
}

function getStem(path: string): string {
  return path.replace(DATA_EXTENSION, "").replace(/-\d+(?:-of-\d+.*)?$/, "");
}

function containsName(path: string, name: string): boolean {
  return ` ${splitWords(getStem(path)).join(" ")} `.includes(` ${splitWords(name).join(" ")} `);
}

function parseSplit(path: string): string | undefined {
  const word = splitWords(getStem(path)).findLast((candidate) => SPLIT_WORD.test(candidate));
  return word?.startsWith("val") ? "validation" : word?.replace(/ing$/, "");
}

/** Returns the words of `path` without the split name and shard number. */
function parseSubset(path: string): string {
  return splitWords(getStem(path))
    .filter((word) => !SPLIT_WORD.test(word) && word !== "data" && !/^\d{4,}$/.test(word))
    .join("_");
}

function selectSubset(paths: string[], { data, subset }: FileQuery): string[] {
  if (subset === undefined) {
    const listFiles = (name: string) => paths.filter((path) => path.startsWith(`${name}/`));
    return DEFAULT_SUBSETS.map(listFiles).find((files) => files.length > 0) ?? paths;
  }
  const exact = paths.filter((path) => parseSubset(path) === splitWords(subset).join("_"));
  const matches = exact.length > 0 ? exact : paths.filter((path) => containsName(path, subset));
  if (matches.length > 0) return matches;
  throw new CerlError(`${data} has no subset "${subset}". Data files: ${formatList(paths)}.`);
}

function selectSplit(paths: string[], { data, split, executionContext }: FileQuery): string[] {
  const requestedSplit = splitWords(split).length === 1 ? parseSplit(split) : undefined;
  const matches = paths.filter((path) =>
    requestedSplit ? parseSplit(path) === requestedSplit : containsName(path, split),
  );
  if (matches.length > 0) return matches;
  const availableSplits = new Set(paths.map(parseSplit));
  const fallbackSplit =
    requestedSplit === "test" && availableSplits.has("validation") ? "validation" : undefined;
  const isUnlabeled = requestedSplit === "train" && availableSplits.has(undefined);
  if (
    requestedSplit === undefined ||
    !(fallbackSplit || isUnlabeled || availableSplits.size === 1)
  ) {
    throw new CerlError(`${data} has no split "${split}". Data files: ${formatList(paths)}.`);
  }
  const selectedSplit = isUnlabeled ? undefined : (fallbackSplit ?? [...availableSplits][0]);
  if (selectedSplit)
    emitWarning(executionContext, `${data} has no ${split} split; using ${selectedSplit}.`);
  return paths.filter((path) => parseSplit(path) === selectedSplit);
}

function selectDataFiles(allPaths: string[], query: FileQuery): string[] {
  const paths = allPaths.filter((path) => DATA_EXTENSION.test(path) && !NOT_DATA.test(path)).sort();
  if (paths.length === 0) {
    throw new CerlError(`${query.data} has no .jsonl, .json, .csv, .tsv or .parquet file.`);
  }
  const selectedPaths = selectSplit(selectSubset(paths, query), query);
  // Datasets often publish the same rows in several formats. Read one format per stem.
  const getExtension = (path: string): string => DATA_EXTENSION.exec(path)?.[0] ?? "";
  const extensionByStem = new Map(selectedPaths.map((path) => [getStem(path), getExtension(path)]));
  return selectedPaths.filter((path) => extensionByStem.get(getStem(path)) === getExtension(path));
}

async function listDirectory(directory: string, prefix = ""): Promise<string[]> {
  const paths: string[] = [];
  for (const entry of await readdir(join(directory, prefix), { withFileTypes: true })) {
    const path = prefix + entry.name;
    if (entry.name.startsWith(".")) continue;
    if (!entry.isDirectory()) paths.push(path);
    else for (const childPath of await listDirectory(directory, `${path}/`)) paths.push(childPath);
  }
  return paths;
}

async function findLocalFiles(query: FileQuery): Promise<DataFile[]> {
  const directory = await realpath(query.data);
  // A snapshot in the hub cache contains symlinks to its repository's blobs.
  const rootPrefix = directory.replace(/(datasets--[^/]+)\/snapshots\/.*$/, "$1") + sep;
  const names = selectDataFiles(await listDirectory(directory), query);
  if (new Set(names.map(getStem)).size > 1) {
    query.executionContext.onNotice?.(`Reading ${formatList(names)} from ${query.data}.`);
  }
  const files: DataFile[] = [];
  for (const name of names) {
    const path = await realpath(join(directory, name));
    if (!path.startsWith(rootPrefix)) {
      throw new CerlError(`${name} links outside ${query.data}. Pass its target as --data.`);
    }
    files.push({ path, name });
  }
  return files;
}

async function fetchHubFiles(query: FileQuery): Promise<DataFile[]> {
  const [name, revision] = query.data.split("@");
  let names: string[] = [];
  const selectFiles = (paths: string[]): string[] => {
    names = selectDataFiles(paths, query);
    const subsets = new Set(names.map(parseSubset));
    if (subsets.size === 1 || query.subset !== undefined) return names;
    throw new CerlError(`${name} has subsets ${formatList(subsets)}. Specify --subset.`);
  };
  const repository = { type: "dataset", name, revision } as const;
  const directory = await fetchRepository(repository, [selectFiles], query.executionContext);
  return names.map((path) => ({ path: join(directory, path), name: path }));
}

export async function findFiles(
  selection: Omit<FileQuery, "executionContext">,
  executionContext: ExecutionContext,
): Promise<DataFile[]> {
  const { data } = selection;
  const query = { ...selection, executionContext };
  const throwReadError = (error: NodeJS.ErrnoException): never => {
    throw error.syscall ? new CerlError(`Cannot read ${data}: ${error.message}`) : error;
  };
  const stats = await stat(data).catch((cause) =>
    cause.code === "ENOENT" ? null : throwReadError(cause),
  );
  if (stats?.isDirectory()) return findLocalFiles(query).catch(throwReadError);
  if (stats) return [{ path: data, name: basename(data) }];
  const [name] = data.split("@");
  if (name.includes("/") && isRepositoryName(name) && !DATA_EXTENSION.test(name)) {
    return fetchHubFiles(query);
  }
  const expected = "a file, directory, hub id (owner/name) or task:NAME";
  throw new CerlError(`Cannot find the data "${data}". Expected ${expected}.`);
}
