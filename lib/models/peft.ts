/** Reads and creates PEFT's files for a LoRA adapter. */
import { existsSync } from "node:fs";
import { z } from "zod";
import { CerlError } from "../common/errors.js";
import { isObject, type JsonObject, parseJson } from "../common/json.js";
import { ADAPTER_CONFIG, ADAPTER_WEIGHTS, MEBIBYTE, readText, resolveFile } from "../hub/files.js";
import { MAX_ALPHA, MAX_RANK, PROJECTIONS, type Projection } from "../options/lora.js";
import { readSafetensors } from "./safetensors.js";
import type { Adapter, AdapterShape, Architecture, Tensors } from "./types.js";

const MAX_TRAINED_TOKENS = 4096;

const idsSchema = z
  .array(z.int().min(0))
  .max(MAX_TRAINED_TOKENS)
  .refine((tokenIds) => new Set(tokenIds).size === tokenIds.length, "A token is listed twice");
const tokensByTableSchema = z
  .strictObject({ embed_tokens: idsSchema, "model.embed_tokens": idsSchema, lm_head: idsSchema })
  .partial();

const configSchema = z.looseObject({
  peft_type: z.literal("LORA"),
  base_model_name_or_path: z.string().min(1),
  revision: z.string().nullish(),
  r: z.int().min(1).max(MAX_RANK),
  lora_alpha: z.number().positive().max(MAX_ALPHA),
  use_rslora: z.boolean().nullish(),
  init_lora_weights: z.union([z.boolean(), z.string()]).nullish(),
  target_modules: z.union([z.string(), z.array(z.string())]),
  trainable_token_indices: z.union([idsSchema, tokensByTableSchema]).nullish(),
});
export type PeftConfig = z.output<typeof configSchema>;

/** Config keys that change the adapter's computation or its target layers. */
const UNSUPPORTED_KEYS = [
  "alora_invocation_tokens",
  "alpha_pattern",
  "exclude_modules",
  "fan_in_fan_out",
  "layer_replication",
  "layers_to_transform",
  "lora_bias",
  "modules_to_save",
  "rank_pattern",
  "target_parameters",
];
/** Matches the keys that enable PEFT's LoRA variants. */
const VARIANT_KEY_PATTERN = /^use_(?!rslora$)|(?<!^eva)_config$/;
/** Other initializations, such as PiSSA, also modify the base weights. */
const SUPPORTED_INITIALIZATIONS = [true, false, "gaussian", "eva", "orthogonal"];

function isSet(value: unknown): boolean {
  if (Array.isArray(value) || isObject(value)) return Object.keys(value).length > 0;
  return value !== undefined && value !== null && value !== false;
}

export async function readPeftConfig(directory: string, name: string): Promise<PeftConfig> {
  const sourceLocation = `${name}/${ADAPTER_CONFIG}`;
  const text = (await readText(directory, ADAPTER_CONFIG, MEBIBYTE)) ?? "";
  const config = parseJson(configSchema, text, sourceLocation);
  const variantKeys = Object.keys(config).filter((key) => VARIANT_KEY_PATTERN.test(key));
  const unsupportedKey = SUPPORTED_INITIALIZATIONS.includes(config.init_lora_weights ?? true)
    ? [...UNSUPPORTED_KEYS, ...variantKeys].find((key) => isSet(config[key]))
    : "init_lora_weights";
  if (!unsupportedKey) return config;
  throw new CerlError(
    `${sourceLocation} sets ${unsupportedKey} to ${JSON.stringify(config[unsupportedKey])}, but only standard LoRA ` +
      "is supported. Merge the adapter with PEFT's merge_and_unload(), and use the result.",
  );
}

/** A hub id with its `@revision`, or a directory. */
export function getBaseModelName({ base_model_name_or_path: name, revision }: PeftConfig): string {
  return revision && !existsSync(name) ? `${name}@${revision}` : name;
}

export async function readAdapterWeights(directory: string, name: string): Promise<Tensors> {
  const file = await resolveFile(directory, ADAPTER_WEIGHTS);
  if (file) return readSafetensors(file.path);
  throw new CerlError(`${name} has no ${ADAPTER_WEIGHTS}. PEFT's save_pretrained() writes one.`);
}

/** A regex in `target_modules` is not evaluated: its matches are inferred from tensor names. */
function resolveTargets({ target_modules: modules }: PeftConfig, tensors: Tensors): Projection[] {
  const names = [...tensors.keys()];
  return PROJECTIONS.filter((target) =>
    typeof modules === "string"
      ? modules === "all-linear" || names.some((name) => name.includes(`.${target}.`))
      : modules.some((module) => `.${module}`.endsWith(`.${target}`)),
  );
}

export function parseAdapterShape(
  config: PeftConfig,
  tensors: Tensors,
  { vocabSize, tiedEmbeddings }: Architecture,
  name: string,
): AdapterShape {
  const sourceLocation = `${name}/${ADAPTER_CONFIG}`;
  const tokenIndices = config.trainable_token_indices ?? [];
  const tables = Array.isArray(tokenIndices) ? { embed_tokens: tokenIndices } : tokenIndices;
  const embeddingTokens = tables.embed_tokens ?? tables["model.embed_tokens"] ?? [];
  const headTokens = tables.lm_head ?? [];
  const invalidTokenId = [...embeddingTokens, ...headTokens].find(
    (tokenId) => tokenId >= vocabSize,
  );
  if (invalidTokenId !== undefined) {
    throw new CerlError(
      `${sourceLocation} trains token ${invalidTokenId}, but vocab_size is ${vocabSize}.`,
    );
  }
  if (tiedEmbeddings && headTokens.length > 0 && headTokens.join() !== embeddingTokens.join()) {
    throw new CerlError(
      `${sourceLocation} trains different tokens in lm_head and embed_tokens, which are tied.`,
    );
  }
  const targets = resolveTargets(config, tensors);
  if (targets.length === 0) {
    throw new CerlError(`${sourceLocation} targets none of ${PROJECTIONS.join(", ")}.`);
  }
  const alpha = config.lora_alpha * (config.use_rslora ? Math.sqrt(config.r) : 1);
  const rank = config.r;
  return { rank, alpha, targets, embeddingTokens, headTokens: tiedEmbeddings ? [] : headTokens };
}

export function createPeftConfig(adapter: Adapter): JsonObject {
  const { base, embeddingTokens, headTokens } = adapter;
  // A directory path is absolute, and an @ in it is not a revision separator.
  const isDirectory = base.name.startsWith("/");
  const [name, revision = null] = isDirectory ? [base.name] : base.name.split(/@(.*)/);
  const tables = Object.entries({ embed_tokens: embeddingTokens, lm_head: headTokens });
  const trainedTables = tables.filter(([, tokenIds]) => tokenIds.length > 0);
  return {
    peft_type: "LORA",
    task_type: "CAUSAL_LM",
    base_model_name_or_path: name,
    revision,
    r: adapter.rank,
    lora_alpha: adapter.alpha,
    lora_dropout: 0,
    bias: "none",
    target_modules: adapter.targets,
    trainable_token_indices: trainedTables.length > 0 ? Object.fromEntries(trainedTables) : null,
  };
}
