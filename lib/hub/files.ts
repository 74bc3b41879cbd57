import { readFile, realpath, stat } from "node:fs/promises";
import { basename, dirname, join, sep } from "node:path";
import { CerlError, getErrorMessage } from "../common/errors.js";
import { type JsonObject, parseObject } from "../common/json.js";

export const CONFIG = "config.json";
export const GENERATION_CONFIG = "generation_config.json";
export const TOKENIZER = "tokenizer.json";
export const TOKENIZER_CONFIG = "tokenizer_config.json";
export const SPECIAL_TOKENS = "special_tokens_map.json";
export const CHAT_TEMPLATE = "chat_template.jinja";
export const WEIGHTS = "model.safetensors";
export const WEIGHT_INDEX = "model.safetensors.index.json";
export const ADAPTER_CONFIG = "adapter_config.json";
export const ADAPTER_WEIGHTS = "adapter_model.safetensors";
/** Replaces config.json in an adapter directory, which transformers would load as a model. */
export const ADAPTED_CONFIG = "cerl_config.json";

export const MEBIBYTE = 2 ** 20;

/** The model's metadata files and their maximum sizes in bytes. */
export const METADATA_FILES: ReadonlyMap<string, number> = new Map([
  [CONFIG, MEBIBYTE],
  [GENERATION_CONFIG, MEBIBYTE],
  [TOKENIZER, 64 * MEBIBYTE],
  [TOKENIZER_CONFIG, 8 * MEBIBYTE],
  [SPECIAL_TOKENS, MEBIBYTE],
  [CHAT_TEMPLATE, MEBIBYTE],
]);

/** A model's name, for error messages, and the contents of its metadata files. */
export interface ModelFiles {
  readonly name: string;
  readonly files: ReadonlyMap<string, string>;
}

/** Parses the JSON `file`. Returns an empty object if the model has no such file. */
export function parseConfigFile({ name, files }: ModelFiles, file: string): JsonObject {
  return parseObject(files.get(file) ?? "{}", `${name}/${file}`);
}

/** Valid symlink targets. A hub snapshot links to per-repository or cache-wide blobs. */
function listAllowedDirectories(directory: string): string[] {
  const repositoryPath = dirname(dirname(directory));
  const isSnapshot =
    basename(dirname(directory)) === "snapshots" && basename(repositoryPath).startsWith("models--");
  if (!isSnapshot) return [directory];
  return [directory, join(repositoryPath, "blobs"), join(dirname(repositoryPath), "blobs")];
}

/** Returns undefined if `name` is missing. Throws unless it is a regular file in `directory`. */
export async function resolveFile(
  directory: string,
  name: string,
): Promise<{ path: string; size: number } | undefined> {
  const path = join(directory, name);
  const targetPath = await realpath(path).catch((error: NodeJS.ErrnoException) => {
    if (error.code !== "ENOENT") throw new CerlError(`Cannot read ${path}: ${error.message}`);
  });
  if (!targetPath) return undefined;
  const roots = listAllowedDirectories(await realpath(directory));
  if (!roots.some((root) => targetPath.startsWith(root + sep))) {
    throw new CerlError(`${path} resolves outside the model directory. Replace it with a copy.`);
  }
  const stats = await stat(targetPath);
  if (!stats.isFile()) throw new CerlError(`${path} is not a regular file.`);
  return { path, size: stats.size };
}

export async function readText(
  directory: string,
  name: string,
  maxBytes: number,
): Promise<string | undefined> {
  const file = await resolveFile(directory, name);
  if (!file) return undefined;
  if (file.size > maxBytes) {
    throw new CerlError(
      `${file.path} is ${file.size} bytes, over the limit of ${maxBytes / MEBIBYTE} MiB.`,
    );
  }
  const bytes = await readFile(file.path).catch((error: unknown) => {
    throw new CerlError(`Cannot read ${file.path}: ${getErrorMessage(error)}`);
  });
  return new TextDecoder().decode(bytes);
}

export async function readMetadataFiles(
  directory: string,
  names?: readonly string[],
): Promise<Map<string, string>> {
  const files = new Map<string, string>();
  for (const [name, maxBytes] of METADATA_FILES) {
    if (names && !names.includes(name)) continue;
    const text = await readText(directory, name, maxBytes);
    if (text !== undefined) files.set(name, text);
  }
  return files;
}
