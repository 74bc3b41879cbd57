import { CerlError } from "../common/errors.js";
import { formatConfig, type JsonObject } from "../common/json.js";
import { CHAT_TEMPLATE, TOKENIZER, TOKENIZER_CONFIG } from "../hub/files.js";
import { createAddedToken, createByteLevel } from "./tokenizer-spec.js";

const UNK_TOKEN = "<unk>";
const EOS_TOKEN = "<eos>";
const THINK_TAGS = ["<think>", "</think>"];
const BYTE_VALUE_COUNT = 256;
const SPACE_BYTE = 0x20;

const TEXT_ONLY_TEMPLATE =
  '{% for message in messages %}{{ message.content if loop.first else " " + message.content }}{% endfor %}';

/** A synthetic tokenizer whose last token is the stop token. */
export interface TokenizerFiles {
  files: Map<string, string>;
  size: number;
}

/** In the byte-level alphabet, printable bytes map to themselves and the rest to 256 and up. */
function createByteAlphabet(): string[] {
  let remappedCount = 0;
  return Array.from({ length: BYTE_VALUE_COUNT }, (_, byte) => {
    const character = String.fromCharCode(byte);
    return /[!-~¡-¬®-ÿ]/.test(character)
      ? character
      : String.fromCharCode(BYTE_VALUE_COUNT + remappedCount++);
  });
}

function createFiles(
  baseTokens: readonly string[],
  addedTokens: readonly string[],
  pipeline: JsonObject & { model: JsonObject },
): TokenizerFiles {
  const tokens = [...baseTokens, ...addedTokens];
  const tokenizer = {
    version: "1.0",
    added_tokens: addedTokens.map((token, index) =>
      createAddedToken(baseTokens.length + index, token, !THINK_TAGS.includes(token)),
    ),
    ...pipeline,
    model: { ...pipeline.model, vocab: Object.fromEntries(tokens.map((token, id) => [token, id])) },
  };
  const config = {
    tokenizer_class: "PreTrainedTokenizerFast",
    eos_token: EOS_TOKEN,
    unk_token: pipeline.model.unk_token,
    clean_up_tokenization_spaces: false,
  };
  const files = new Map([
    [TOKENIZER, JSON.stringify(tokenizer)],
    [TOKENIZER_CONFIG, formatConfig(config)],
    [CHAT_TEMPLATE, TEXT_ONLY_TEMPLATE],
  ]);
  return { files, size: tokens.length };
}

/** The vocabulary is `words`, `<unk>`, the think tags and `<eos>`, in that order. */
export function createWordTokenizer(words: readonly string[], withTags: boolean): TokenizerFiles {
  const addedTokens = [UNK_TOKEN, ...(withTags ? THINK_TAGS : []), EOS_TOKEN];
  const baseTokens = [...new Set(words)].filter((word) => !addedTokens.includes(word));
  const invalidWord = baseTokens.find((word) => !/^\P{White_Space}+$/u.test(word));
  if (invalidWord !== undefined)
    throw new CerlError(
      `Each word must be non-empty and without white space, got "${invalidWord}".`,
    );
  return createFiles(baseTokens, addedTokens, {
    pre_tokenizer: { type: "WhitespaceSplit" },
    model: { type: "WordLevel", unk_token: UNK_TOKEN },
  });
}

/** Creates `size` tokens: 256 bytes plus padding, or words `t0`, `t1`... if `size` is smaller. */
export function createSizedTokenizer(size: number, includeThinkTags: boolean): TokenizerFiles {
  const addedTokens = [...(includeThinkTags ? THINK_TAGS : []), EOS_TOKEN];
  const createPadding = (start: number, end: number, prefix: string): string[] =>
    Array.from({ length: end - start }, (_, index) => `${prefix}t${start + index}`);
  const baseCount = size - addedTokens.length;
  if (baseCount < BYTE_VALUE_COUNT)
    return createWordTokenizer(createPadding(0, baseCount - 1, ""), includeThinkTags);
  const bytes = createByteAlphabet();
  const baseTokens = [...bytes, ...createPadding(BYTE_VALUE_COUNT, baseCount, bytes[SPACE_BYTE])];
  return createFiles(baseTokens, addedTokens, {
    pre_tokenizer: createByteLevel(false, false),
    decoder: createByteLevel(false, false),
    model: { type: "BPE", merges: [] },
  });
}
