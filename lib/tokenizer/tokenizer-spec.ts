import { z } from "zod";
import { CerlError } from "../common/errors.js";
import { isObject, type JsonObject, parseWithSchema } from "../common/json.js";
import {
  CONFIG,
  type ModelFiles,
  parseConfigFile,
  SPECIAL_TOKENS,
  TOKENIZER,
  TOKENIZER_CONFIG,
} from "../hub/files.js";

export const MAX_VOCAB_SIZE = 2 ** 21;

const MAX_ADDED_TOKEN_COUNT = 2 ** 16;
const MAX_ADDED_TOKEN_LENGTH = 256;

const tokenIdSchema = z.int().nonnegative().lt(MAX_VOCAB_SIZE);
const addedTokenSchema = z.object({
  id: tokenIdSchema,
  content: z.string().min(1).max(MAX_ADDED_TOKEN_LENGTH),
  lstrip: z.boolean().default(false),
  rstrip: z.boolean().default(false),
});
const addedTokensSchema = z.array(addedTokenSchema).max(MAX_ADDED_TOKEN_COUNT);
const stageSchema = z.looseObject({ type: z.string() }).nullable().default(null);
const fileSchema = z.object({
  added_tokens: addedTokensSchema.default([]),
  normalizer: stageSchema,
  pre_tokenizer: stageSchema,
  post_processor: stageSchema,
  decoder: stageSchema,
  // `vocab` and `merges` are large, so their entries are validated on use, in a single pass.
  model: z.looseObject({
    type: z.enum(["BPE", "WordLevel"]).default("BPE"),
    vocab: z.custom<Vocab>(isObject),
    merges: z.custom<unknown[]>(Array.isArray).optional(),
    unk_token: z.string().nullish(),
    continuing_subword_prefix: z.literal("").nullish(),
  }),
});

export type AddedToken = z.infer<typeof addedTokenSchema>;
type Vocab = Record<string, number>;
type Stage = z.infer<typeof stageSchema>;
type TokenizerFile = z.infer<typeof fileSchema>;
type Pipeline = Pick<TokenizerFile, "normalizer" | "pre_tokenizer" | "decoder" | "model">;

/** The tokenizer that transformers builds from a model's files. */
export interface TokenizerSpec {
  pipeline: Pipeline;
  addedTokens: readonly AddedToken[];
  size: number;
  /** Special tokens by name, such as `bos_token` and `eos_token`, for the chat template. */
  specialTokens: Record<string, string>;
  /** True if the post-processor prepends `bos_token`. */
  addsBos: boolean;
}

const QWEN_SPLIT_PATTERN = String.raw`(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`;
const METASPACE = "▁";
const END_OF_TEXT = "<|endoftext|>";

const DEFAULT_SPECIAL_TOKENS = new Map<string, JsonObject>([
  ["Qwen2Tokenizer", { eos_token: END_OF_TEXT, pad_token: END_OF_TEXT, unk_token: END_OF_TEXT }],
  ["GPT2Tokenizer", { bos_token: END_OF_TEXT, eos_token: END_OF_TEXT, unk_token: END_OF_TEXT }],
  ["LlamaTokenizer", { bos_token: "<s>", eos_token: "</s>", unk_token: "<unk>" }],
]);

export function createByteLevel(addPrefixSpace: boolean, useRegex: boolean): NonNullable<Stage> {
  const options = { add_prefix_space: addPrefixSpace, trim_offsets: true, use_regex: useRegex };
  return { type: "ByteLevel", ...options };
}

function hasStageType(value: unknown, type: string): boolean {
  return JSON.stringify(value).includes(`"type":"${type}"`);
}

/** Returns the tokenizer class that `AutoTokenizer` selects. */
function resolveClassName(config: JsonObject, settings: JsonObject, file: TokenizerFile): string {
  if (file.model.type !== "BPE") return "";
  const declaredClass = settings.tokenizer_class ?? config.tokenizer_class;
  if (config.model_type === "qwen2" || (config.model_type === "qwen3" && !declaredClass)) {
    return "Qwen2Tokenizer";
  }
  const name = typeof declaredClass === "string" ? declaredClass.replace(/Fast$/, "") : "";
  const isByteLevel = hasStageType([file.pre_tokenizer, file.decoder], "ByteLevel");
  return name === "LlamaTokenizer" && isByteLevel ? "" : name;
}

function createLlamaPipeline(model: Pipeline["model"], settings: JsonObject): Pipeline {
  const addPrefix = settings.add_prefix_space !== false;
  const scheme = settings.legacy ? "always" : "first";
  return {
    model: { ...model, fuse_unk: true, byte_fallback: true },
    normalizer: null,
    pre_tokenizer: {
      type: "Metaspace",
      replacement: METASPACE,
      prepend_scheme: addPrefix ? scheme : "never",
      split: false,
    },
    decoder: {
      type: "Sequence",
      decoders: [
        { type: "Replace", pattern: { String: METASPACE }, content: " " },
        { type: "ByteFallback" },
        { type: "Fuse" },
        ...(addPrefix ? [{ type: "Strip", content: " ", start: 1, stop: 0 }] : []),
      ],
    },
  };
}

/** For the listed classes, transformers reads only `vocab` and `merges` from tokenizer.json. */
function createPipeline(className: string, file: TokenizerFile, settings: JsonObject): Pipeline {
  const model = { type: file.model.type, vocab: file.model.vocab, merges: file.model.merges };
  const addPrefix = settings.add_prefix_space === true;
  const decoder = createByteLevel(true, true);
  switch (className) {
    case "GPT2Tokenizer":
      return { model, normalizer: null, pre_tokenizer: createByteLevel(addPrefix, true), decoder };
    case "Qwen2Tokenizer": {
      const pattern = { Regex: QWEN_SPLIT_PATTERN };
      const split = { type: "Split", pattern, behavior: "Isolated", invert: false };
      const pretokenizers = [split, createByteLevel(addPrefix, false)];
      const sequence = { type: "Sequence", pretokenizers };
      return { model, normalizer: { type: "NFC" }, pre_tokenizer: sequence, decoder };
    }
    case "LlamaTokenizer":
      return createLlamaPipeline(model, settings);
    default:
      return {
        model: { ...file.model, dropout: null },
        normalizer: file.normalizer,
        pre_tokenizer: file.pre_tokenizer,
        decoder: file.decoder,
      };
  }
}

function getTokenText(token: unknown): string | undefined {
  const text = isObject(token) ? token.content : token;
  return typeof text === "string" && text !== "" ? text : undefined;
}

/** Returns the token that the post-processor prepends, if any. */
function findPrefixToken(processor: unknown): unknown {
  if (!isObject(processor)) return undefined;
  if (Array.isArray(processor.processors))
    return processor.processors.map(findPrefixToken).find(Boolean);
  const firstPiece: unknown = Array.isArray(processor.single) && processor.single[0];
  return isObject(firstPiece) && isObject(firstPiece.SpecialToken)
    ? firstPiece.SpecialToken.id
    : undefined;
}

export function getVocabId(vocab: Vocab, token: string): number | undefined {
  return Object.hasOwn(vocab, token) ? vocab[token] : undefined;
}

/** The entries of `added_tokens_decoder`, in the format of tokenizer.json's `added_tokens`. */
export function listDeclaredTokens({ added_tokens_decoder: byId }: JsonObject): { id: number }[] {
  const entries = isObject(byId) ? Object.entries(byId) : [];
  return entries.map(([id, token]) => ({ ...Object(token), id: Number(id) }));
}

/** Merges the added tokens of tokenizer.json with the added and special tokens of `settings`. */
function collectAddedTokens(
  file: TokenizerFile,
  settings: JsonObject,
  specialTokens: Record<string, string>,
  sourceLocation: string,
): AddedToken[] {
  const tokenLists = [settings.additional_special_tokens, settings.extra_special_tokens];
  const special = [...Object.values(specialTokens), ...tokenLists.filter(Array.isArray).flat()]
    .flatMap((token) => getTokenText(token) ?? [])
    .map((content) => ({ id: getVocabId(file.model.vocab, content), content }))
    .filter(({ id }) => id !== undefined);
  const tokens = [
    ...parseWithSchema(addedTokensSchema, special, sourceLocation),
    ...file.added_tokens,
    ...parseWithSchema(addedTokensSchema, listDeclaredTokens(settings), sourceLocation),
  ];
  return [...new Map(tokens.map((token) => [token.id, token])).values()];
}

function computeVocabSize(vocab: Vocab, addedTokens: AddedToken[], sourceLocation: string): number {
  let maxId = addedTokens.reduce((max, { id }) => Math.max(max, id), -1);
  for (const id of Object.values(vocab)) {
    if (!Number.isInteger(id) || id < 0 || id >= MAX_VOCAB_SIZE) {
      throw new CerlError(`${sourceLocation} has token id ${id}, outside [0, ${MAX_VOCAB_SIZE}).`);
    }
    maxId = Math.max(maxId, id);
  }
  return maxId + 1;
}

export function parseTokenizerSpec(model: ModelFiles): TokenizerSpec {
  const sourceLocation = `${model.name}/${TOKENIZER}`;
  const file = parseWithSchema(fileSchema, parseConfigFile(model, TOKENIZER), sourceLocation);
  const tokenizerConfig = parseConfigFile(model, TOKENIZER_CONFIG);
  const settings = tokenizerConfig.added_tokens_decoder
    ? tokenizerConfig
    : { ...tokenizerConfig, ...parseConfigFile(model, SPECIAL_TOKENS) };
  const className = resolveClassName(parseConfigFile(model, CONFIG), settings, file);
  const pipeline = createPipeline(className, file, settings);
  // A malformed Precompiled normalizer aborts the process, and no supported model uses one.
  if (hasStageType(pipeline.normalizer, "Precompiled")) {
    throw new CerlError(`${sourceLocation} has a Precompiled normalizer, which is not supported.`);
  }

  const specialTokens: Record<string, string> = {};
  const defaults = DEFAULT_SPECIAL_TOKENS.get(className);
  for (const [key, value] of Object.entries({ ...defaults, ...settings })) {
    const text = getTokenText(value);
    if (key.endsWith("_token") && text !== undefined) specialTokens[key] = text;
  }
  const configPath = `${model.name}/${TOKENIZER_CONFIG}`;
  const addedTokens = collectAddedTokens(file, settings, specialTokens, configPath);
  const size = computeVocabSize(file.model.vocab, addedTokens, sourceLocation);
  const { bos_token } = specialTokens;
  const addsBos = bos_token !== undefined && findPrefixToken(file.post_processor) === bos_token;
  return { pipeline, addedTokens: addedTokens, size, specialTokens, addsBos };
}

/** Creates an `added_tokens` entry for tokenizer.json. */
export function createAddedToken(id: number, content: string, special: boolean) {
  const flags = { single_word: false, lstrip: false, rstrip: false, normalized: false };
  return { id, content, ...flags, special };
}
