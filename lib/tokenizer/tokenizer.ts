import { CerlError } from "../common/errors.js";
import { type ModelFiles, TOKENIZER } from "../hub/files.js";
import { type Codec, createCodec, MarkerCodec, type TextPart } from "./codec.js";
import { parseTokenizerSpec, type TokenizerSpec } from "./tokenizer-spec.js";
import type { Tokenizer } from "./types.js";

const MAX_TEXT_LENGTH = 2 ** 23;

const NO_MATCH_PATTERN = "(?!)";

export function checkTextLength(length: number): void {
  if (length <= MAX_TEXT_LENGTH) return;
  throw new CerlError(`Text length ${length} is over the limit of ${MAX_TEXT_LENGTH}.`);
}

export class ModelTokenizer implements Tokenizer {
  readonly size: number;
  readonly specialTokens: Record<string, string>;
  readonly addsBos: boolean;
  readonly #codec: Codec;
  readonly #addedTokenIds: ReadonlyMap<string, number>;
  /** Captures the leftmost, longest added token. */
  readonly #addedTokenPattern: RegExp;
  readonly #tokensByLength: readonly string[];
  readonly #firstCharacters: ReadonlySet<string>;
  readonly #markers = new MarkerCodec();

  private constructor(spec: TokenizerSpec, codec: Codec) {
    this.size = spec.size;
    this.specialTokens = spec.specialTokens;
    this.addsBos = spec.addsBos;
    this.#codec = codec;
    this.#addedTokenIds = new Map(spec.addedTokens.map(({ id, content }) => [content, id]));
    this.#tokensByLength = [...this.#addedTokenIds.keys()].sort((a, b) => b.length - a.length);
    const alternatives = this.#tokensByLength.map(RegExp.escape).join("|");
    this.#addedTokenPattern = new RegExp(`(${alternatives || NO_MATCH_PATTERN})`, "g");
    this.#firstCharacters = new Set(this.#tokensByLength.map((token) => token[0]));
  }

  static async load(model: ModelFiles): Promise<ModelTokenizer> {
    const spec = parseTokenizerSpec(model);
    return new ModelTokenizer(spec, await createCodec(spec, `${model.name}/${TOKENIZER}`));
  }

  tokenToId(token: string): number | undefined {
    return this.#addedTokenIds.get(token) ?? this.#codec.tokenToId(token);
  }

  async encodeText(text: string): Promise<number[]> {
    checkTextLength(text.length);
    return this.#codec.encode([text]);
  }

  async encodeRaw(text: string): Promise<number[]> {
    return this.#codec.encode(this.splitAddedTokens(text));
  }

  async decode(ids: readonly number[]): Promise<string> {
    return this.#codec.decode(ids);
  }

  /** Splits `text` into plain text and added token ids. */
  splitAddedTokens(text: string): TextPart[] {
    checkTextLength(text.length);
    return text.split(this.#addedTokenPattern).map((part) => this.#addedTokenIds.get(part) ?? part);
  }

  /**
   * Encodes the output of `render`. Added tokens in text passed through `maskText` are replaced by
   * markers, so the template cannot match them, and are encoded as plain text.
   */
  async encodeTemplate(render: (maskText: (text: string) => string) => string): Promise<number[]> {
    const maskedTexts: string[] = [];
    // Equal strings get equal markers, because templates and object keys rely on equality.
    const indexByText = new Map<string, number>();
    const createMarker = (text: string): string =>
      this.#markers.format(indexByText.getOrInsertComputed(text, () => maskedTexts.push(text) - 1));
    const maskText = (text: string): string =>
      this.#maskSuffix(text.replace(this.#addedTokenPattern, createMarker), createMarker);
    const parts = this.splitAddedTokens(render(maskText));
    if (maskedTexts.length === 0) return this.#codec.encode(parts);
    const unmaskPart = (part: TextPart): TextPart =>
      typeof part === "number" ? part : this.#markers.replace(part, (index) => maskedTexts[index]);
    return this.#codec.encode(parts.map(unmaskPart));
  }

  /** Masks a trailing prefix of an added token, which the following text could complete. */
  #maskSuffix(text: string, createMarker: (text: string) => string): string {
    const endIndex = text.trimEnd().length;
    const maxTokenLength = this.#tokensByLength[0]?.length ?? 0;
    for (
      let startIndex = Math.max(endIndex - maxTokenLength, 0);
      startIndex < endIndex;
      startIndex++
    ) {
      if (!this.#firstCharacters.has(text[startIndex])) continue;
      const suffix = text.slice(startIndex, endIndex);
      if (this.#tokensByLength.some((token) => token.startsWith(suffix))) {
        return text.slice(0, startIndex) + createMarker(suffix) + text.slice(endIndex);
      }
    }
    return text;
  }
}
