export interface ToolCall {
  name: string;
  /** A serialized JSON object. */
  arguments: string;
}

export interface Message {
  role: "system" | "user" | "assistant" | "tool";
  content: string;
  /** Assistant messages only. The results follow as `tool` messages, in the same order. */
  tool_calls?: readonly ToolCall[] | undefined;
}

export interface ToolDefinition {
  name: string;
  description?: string | undefined;
  /** A JSON Schema. */
  parameters?: object | undefined;
}

/** A string is `{"type": "function", "function": ...}`. Its key order and floats are preserved. */
export type Tool = ToolDefinition | string;

export interface Tokenizer {
  /** The maximum token id plus 1. */
  readonly size: number;
  /** Returns the id of a single token, such as `<think>`. */
  tokenToId(token: string): number | undefined;
  /** Encodes untrusted `text`: added tokens are encoded as plain text. Adds no BOS. */
  encodeText(text: string): Promise<number[]>;
  /** Encodes `text`, recognizing added tokens. Adds no BOS. */
  encodeRaw(text: string): Promise<number[]>;
  /** Added tokens are included in the output. */
  decode(ids: readonly number[]): Promise<string>;
}
