import type { Tokenizer } from "../tokenizer/types.js";

/** The decoder's output for an incomplete UTF-8 sequence. */
const REPLACEMENT_CHARACTER = "\uFFFD";

/** Incremental detokenizer that emits only complete characters. */
export class TextStream {
  /** The ids of the last emitted text. A token's text may depend on the preceding tokens. */
  #prefixIds: readonly number[];
  #pendingIds: readonly number[] = [];

  constructor(
    readonly tokenizer: Tokenizer,
    prefixIds: readonly number[] = [],
  ) {
    this.#prefixIds = prefixIds;
  }

  /** If `isFinal` is true, incomplete characters are flushed instead of buffered. */
  async push(ids: readonly number[], isFinal: boolean): Promise<string> {
    this.#pendingIds = this.#pendingIds.concat(ids);
    if (this.#pendingIds.length === 0) return "";
    const [prefixText, text] = await Promise.all([
      this.#prefixIds.length > 0 ? this.tokenizer.decode(this.#prefixIds) : "",
      this.tokenizer.decode(this.#prefixIds.concat(this.#pendingIds)),
    ]);
    if (prefixText.includes(REPLACEMENT_CHARACTER)) {
      // An invalid byte sequence in the prefix would corrupt the following characters.
      this.#prefixIds = [];
      return this.push([], isFinal);
    }
    if (text.endsWith(REPLACEMENT_CHARACTER) && !isFinal) return "";
    this.#prefixIds = this.#pendingIds;
    this.#pendingIds = [];
    return text.slice(prefixText.length);
  }
}
