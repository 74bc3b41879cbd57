import { existsSync } from "node:fs";
import { readdir, stat } from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { CerlError, getErrorMessage } from "../common/errors.js";
import { formatConfig } from "../common/json.js";
import type { ExecutionContext } from "../common/progress.js";
import {
  ADAPTED_CONFIG,
  ADAPTER_CONFIG,
  ADAPTER_WEIGHTS,
  CONFIG,
  GENERATION_CONFIG,
  MEBIBYTE,
  METADATA_FILES,
  parseConfigFile,
  readMetadataFiles,
  readText,
  TOKENIZER,
  WEIGHT_INDEX,
  WEIGHTS,
} from "../hub/files.js";
import { type DownloadStage, fetchRepository, isRepositoryName } from "../hub/repository.js";
import { ModelTokenizer } from "../tokenizer/tokenizer.js";
import { attachAdapter } from "./adapter.js";
import { LM_HEAD } from "./families/decoder.js";
import { getBaseModelName, parseAdapterShape, readAdapterWeights, readPeftConfig } from "./peft.js";
import { createSource, parseModelConfig } from "./source.js";
import type { ModelDescription, ModelSource } from "./types.js";
import { readShardIndex, readWeights } from "./weights.js";

const CHECKPOINT_PATTERN = /^checkpoint-(\d+)$/;

function checkHasConfig(name: string, entries: readonly string[]): void {
  if (entries.includes(CONFIG) || entries.includes(ADAPTER_CONFIG)) return;
  const parseStep = (entry: string): number => Number(CHECKPOINT_PATTERN.exec(entry)?.[1]);
  const [latestCheckpoint] = entries
    .filter((entry) => CHECKPOINT_PATTERN.test(entry))
    .sort((a, b) => parseStep(b) - parseStep(a));
  if (latestCheckpoint) {
    throw new CerlError(
      `${name} is a run directory, not a model. Its latest checkpoint is ${join(name, latestCheckpoint)}.`,
    );
  }
  throw new CerlError(`${name} has no ${CONFIG}. Expected a model in the Hugging Face layout.`);
}

function checkHasTokenizer(name: string, entries: readonly string[]): void {
  if (entries.includes(TOKENIZER)) return;
  throw new CerlError(
    `${name} has no ${TOKENIZER}. transformers writes one with tokenizer.save_pretrained().`,
  );
}

/** Downloads the metadata first, so an unsupported model fails before its weights are fetched. */
function createDownloadStages(name: string, withWeights: boolean): DownloadStage[] {
  const selectMetadataFiles: DownloadStage = (paths) => {
    checkHasConfig(name, paths);
    const extraFiles = [ADAPTER_CONFIG, ADAPTED_CONFIG, ...(withWeights ? [WEIGHT_INDEX] : [])];
    return paths.filter((path) => METADATA_FILES.has(path) || extraFiles.includes(path));
  };
  const selectWeights: DownloadStage = async (paths, directory) => {
    if (paths.includes(ADAPTER_CONFIG)) return paths.filter((path) => path === ADAPTER_WEIGHTS);
    parseModelConfig({ name, files: await readMetadataFiles(directory, [CONFIG]) });
    checkHasTokenizer(name, paths);
    if (paths.includes(WEIGHTS)) return [WEIGHTS];
    return [...(await readShardIndex(directory, name)).keys()];
  };
  return withWeights ? [selectMetadataFiles, selectWeights] : [selectMetadataFiles];
}

async function resolveDirectory(
  name: string,
  withWeights: boolean,
  executionContext: ExecutionContext,
): Promise<string> {
  const stats = await stat(name).catch(() => undefined);
  if (stats?.isDirectory()) {
    const entries = await readdir(name).catch((error: unknown) => {
      throw new CerlError(`Cannot read ${name}: ${getErrorMessage(error)}`);
    });
    checkHasConfig(name, entries);
    return name;
  }
  if (stats) throw new CerlError(`${name} is a file. Expected the model's directory.`);
  const [id, revision] = name.split(/@(.*)/);
  if (!id.includes("/") || !isRepositoryName(id)) {
    throw new CerlError(`The model "${name}" is neither a directory nor a hub id like owner/name.`);
  }
  const repo = { type: "model" as const, name: id, revision };
  const stages = createDownloadStages(name, withWeights);
  return fetchRepository(repo, stages, executionContext).catch((error) => {
    // A mistyped path such as runs/first is also a valid hub id.
    if (!(error instanceof CerlError && existsSync(dirname(id)))) throw error;
    throw new CerlError(`There is no directory ${name}. ${error.message}`);
  });
}

function hasAdapter(directory: string): boolean {
  return existsSync(join(directory, ADAPTER_CONFIG));
}

async function resolveBaseDirectory(
  base: string,
  adapterName: string,
  withWeights: boolean,
  executionContext: ExecutionContext,
): Promise<string> {
  const errorHint = `If it has moved, set base_model_name_or_path in ${adapterName}/${ADAPTER_CONFIG}.`;
  const directory = await resolveDirectory(base, withWeights, executionContext).catch((error) => {
    if (!(error instanceof CerlError)) throw error;
    throw new CerlError(
      `${adapterName} is an adapter, and needs its base. ${error.message} ${errorHint}`,
    );
  });
  if (!hasAdapter(directory)) return directory;
  throw new CerlError(`The base of ${adapterName}, ${base}, is itself an adapter. Merge it first.`);
}

/** An adapter with a tokenizer inherits only config.json and the generation config of its base. */
async function readAdaptedFiles(directory: string, baseFiles: ReadonlyMap<string, string>) {
  const adapterFiles = await readMetadataFiles(directory);
  const inheritedFiles = [...baseFiles].filter(
    ([file]) => !adapterFiles.has(TOKENIZER) || file === GENERATION_CONFIG,
  );
  const config = (await readText(directory, ADAPTED_CONFIG, MEBIBYTE)) ?? baseFiles.get(CONFIG);
  return new Map([...inheritedFiles, ...adapterFiles, [CONFIG, config ?? ""]]);
}

async function openAdapter(
  directory: string,
  name: string,
  executionContext: ExecutionContext,
): Promise<ModelSource> {
  const config = await readPeftConfig(directory, name);
  const tensors = await readAdapterWeights(directory, name);
  const baseName = getBaseModelName(config);
  const baseDirectory = await resolveBaseDirectory(baseName, name, true, executionContext);
  const base = await openFullModel(baseDirectory, baseName, executionContext);
  const files = await readAdaptedFiles(directory, base.files);
  const model = await createSource({ name, files }, base.tensors);
  return attachAdapter(model, {
    ...parseAdapterShape(config, tensors, model.architecture, name),
    tensors,
    base: { name: resolveModelName(baseName), tensors: base.tensors },
  });
}

/** An absolute path or a hub id, which is valid from any working directory. */
export function resolveModelName(name: string): string {
  return existsSync(name) ? resolve(name) : name;
}

async function openFullModel(
  directory: string,
  name: string,
  executionContext: ExecutionContext,
): Promise<ModelSource> {
  const files = await readMetadataFiles(directory);
  const model = { name, files };
  const { tiedEmbeddings } = parseModelConfig(model);
  const tensors = await readWeights(directory, name, tiedEmbeddings);
  checkHasTokenizer(name, [...files.keys()]);
  if (tiedEmbeddings && tensors.has(LM_HEAD)) {
    executionContext.onNotice?.(
      `${name} is read as untied, because its ${LM_HEAD} differs from its embedding.`,
    );
    const untiedConfig = { ...parseConfigFile(model, CONFIG), tie_word_embeddings: false };
    files.set(CONFIG, formatConfig(untiedConfig));
  }
  executionContext.signal?.throwIfAborted();
  return createSource(model, tensors);
}

/**
 * Opens a model or a PEFT adapter from a directory, or from a hub id with an optional `@revision`.
 * Tensors are read lazily.
 */
export async function openModel(
  name: string,
  executionContext: ExecutionContext = {},
): Promise<ModelSource> {
  const directory = await resolveDirectory(name, true, executionContext);
  return (hasAdapter(directory) ? openAdapter : openFullModel)(directory, name, executionContext);
}

async function readDescriptionFiles(name: string, executionContext: ExecutionContext) {
  const directory = await resolveDirectory(name, false, executionContext);
  if (!hasAdapter(directory)) return readMetadataFiles(directory);
  const base = getBaseModelName(await readPeftConfig(directory, name));
  const baseDirectory = await resolveBaseDirectory(base, name, false, executionContext);
  return readAdaptedFiles(directory, await readMetadataFiles(baseDirectory));
}

/** Like `openModel`, but requires only config.json, and neither reads nor downloads weights. */
export async function openModelDescription(
  name: string,
  executionContext: ExecutionContext = {},
): Promise<ModelDescription> {
  const model = { name, files: await readDescriptionFiles(name, executionContext) };
  const architecture = parseModelConfig(model);
  const tokenizer = model.files.has(TOKENIZER) ? await ModelTokenizer.load(model) : undefined;
  return { ...model, architecture, tokenizer };
}
