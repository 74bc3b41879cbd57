import { randomBytes } from "node:crypto";
import { setImmediate } from "node:timers/promises";
import { CerlError, getErrorMessage } from "../common/errors.js";
import { getVocabId, type TokenizerSpec } from "./tokenizer-spec.js";

/** Plain text, or the id of an added token. */
export type TextPart = string | number;

/** Encodes and decodes token ids. Plain text yields no added token except the unknown token. */
export interface Codec {
  encode(parts: readonly TextPart[]): number[] | Promise<number[]>;
  decode(ids: readonly number[]): string | Promise<string>;
  tokenToId(word: string): number | undefined;
}

const NONCE_BYTE_COUNT = 12;
const WORD_PATTERN = /\P{White_Space}+/gu;

/** Encodes integers as in-text markers. A random prefix prevents input from forging one. */
export class MarkerCodec {
  readonly #prefix = `\uE000${randomBytes(NONCE_BYTE_COUNT).toString("hex")}:`;
  readonly #pattern = new RegExp(`${this.#prefix}(\\d+);`, "g");

  format(value: number): string {
    return `${this.#prefix}${value};`;
  }

  replace(text: string, replacer: (value: number) => string): string {
    return text.replace(this.#pattern, (_, digits: string) => replacer(Number(digits)));
  }
}

/** Encodes in JavaScript, which is much faster than a call to the native library's thread. */
function createWordCodec({ pipeline, addedTokens }: TokenizerSpec, filePath: string): Codec {
  const ids = new Map(Object.entries(pipeline.model.vocab));
  const unknown = ids.get(pipeline.model.unk_token ?? "");
  if (unknown === undefined) throw new CerlError(`${filePath} has no unk_token entry.`);
  const words: string[] = [];
  for (const [word, id] of ids) words[id] = word;
  for (const { id, content } of addedTokens) {
    words[id] = content;
    ids.delete(content);
  }
  const encodeText = (text: string): number[] =>
    (text.match(WORD_PATTERN) ?? []).map((word) => ids.get(word) ?? unknown);
  return {
    encode: (parts) =>
      parts.flatMap((part) => (typeof part === "number" ? part : encodeText(part))),
    decode: (tokenIds) => tokenIds.flatMap((id) => words[id] ?? []).join(" "),
    tokenToId: (word) => ids.get(word),
  };
}

/**
 * The native library always matches added tokens in text. Renaming each to a marker ensures that
 * only numeric input parts encode to an added token.
 */
function serializeWithMarkers(
  { pipeline, addedTokens }: TokenizerSpec,
  markers: MarkerCodec,
): string {
  const { vocab, merges, unk_token: unknown } = pipeline.model;
  const removedTokens = new Set<string>();
  for (const { id, content } of addedTokens) {
    // A single character belongs to the alphabet; removing it would drop input text.
    const isRequired = content === unknown || content.length === 1;
    if (getVocabId(vocab, content) === id && !isRequired) removedTokens.add(content);
  }
  const hasRemovedToken = (merge: unknown): boolean => {
    const parts = typeof merge === "string" ? merge.split(" ") : merge;
    if (!Array.isArray(parts)) return false;
    return (
      removedTokens.has(parts[0]) ||
      removedTokens.has(parts[1]) ||
      removedTokens.has(parts[0] + parts[1])
    );
  };
  const renamedVocab: Record<string, number> = Object.assign(Object.create(null), vocab);
  for (const content of removedTokens) delete renamedVocab[content];
  for (const { id } of addedTokens) renamedVocab[markers.format(id)] = id;
  return JSON.stringify({
    ...pipeline,
    model: {
      ...pipeline.model,
      vocab: renamedVocab,
      merges: removedTokens.size > 0 ? merges?.filter((merge) => !hasRemovedToken(merge)) : merges,
    },
    added_tokens: addedTokens.map((token) => ({
      ...token,
      content: markers.format(token.id),
      single_word: false,
      normalized: false,
      special: true,
    })),
  });
}

async function createNativeCodec(spec: TokenizerSpec, filePath: string): Promise<Codec> {
  const { Tokenizer } = await import("tokenizers");
  const markers = new MarkerCodec();
  const contentById = new Map(spec.addedTokens.map(({ id, content }) => [id, content]));
  const throwInvalidFileError = (error: unknown): never => {
    throw new CerlError(`${filePath} is invalid: ${getErrorMessage(error)}`);
  };
  await setImmediate();
  const text = serializeWithMarkers(spec, markers);
  const nativeTokenizer = await setImmediate()
    .then(() => Tokenizer.fromString(text))
    .catch(throwInvalidFileError);
  return {
    async encode(parts) {
      const texts = parts.map((part) => (typeof part === "number" ? markers.format(part) : part));
      const encoding = nativeTokenizer.encode(texts.join(""), null, { addSpecialTokens: false });
      return (await encoding.catch(throwInvalidFileError)).getIds();
    },
    async decode(ids) {
      const decodedText = await nativeTokenizer
        .decode([...ids], false)
        .catch(throwInvalidFileError);
      return markers.replace(decodedText, (id) => contentById.get(id) ?? "");
    },
    tokenToId: (word) => nativeTokenizer.tokenToId(word) ?? undefined,
  };
}

export async function createCodec(spec: TokenizerSpec, filePath: string): Promise<Codec> {
  const { model, normalizer, pre_tokenizer, decoder } = spec.pipeline;
  const isWhitespaceSplit = model.type === "WordLevel" && pre_tokenizer?.type === "WhitespaceSplit";
  const isWordLevel = isWhitespaceSplit && !normalizer && !decoder;
  return isWordLevel ? createWordCodec(spec, filePath) : createNativeCodec(spec, filePath);
}
