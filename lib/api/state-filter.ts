import { countSuffixOverlap } from "../rollout/overlap.js";
import type { ToolFormat } from "../tokenizer/tool-format.js";
import type { ToolCall } from "../tokenizer/types.js";

/** Filters state text, buffering any suffix that may begin a stop string or a tool call. */
export class StateFilter {
  readonly calls: ToolCall[] = [];
  /** True once a stop string has matched. */
  isStopped = false;
  #buffer = "";

  constructor(
    readonly stop: readonly string[],
    readonly format: ToolFormat | undefined,
  ) {}

  /** Returns the text that is safe to emit. `isFinal` marks the end of a state. */
  push(text: string, isFinal: boolean): string {
    this.#buffer += text;
    const matchIndices = this.stop.map((stop) => this.#buffer.indexOf(stop)).filter((i) => i >= 0);
    if (matchIndices.length > 0) {
      this.isStopped = true;
      this.#buffer = this.#buffer.slice(0, Math.min(...matchIndices));
    }
    const shouldFlush = isFinal || this.isStopped;
    const output = this.#buffer.slice(0, shouldFlush ? undefined : this.#computeSafeLength());
    this.#buffer = this.#buffer.slice(output.length);
    if (!shouldFlush || !this.format) return output;
    const { text: remainingText, calls } = this.format.parseReply(output);
    this.calls.push(...calls);
    return remainingText;
  }

  #computeSafeLength(): number {
    const buffer = this.#buffer;
    const findPartialMatch = (marker: string): number =>
      buffer.length - countSuffixOverlap(buffer, marker);
    const length = Math.min(buffer.length, ...this.stop.map(findPartialMatch));
    if (!this.format) return length;
    const { callPrefix } = this.format;
    const callIndex = buffer.includes(callPrefix)
      ? buffer.indexOf(callPrefix)
      : findPartialMatch(callPrefix);
    // Whitespace before a tool call belongs to the template and is excluded from the text.
    return buffer.slice(0, Math.min(length, callIndex)).trimEnd().length;
  }
}
