import type { requestOptions } from "../options/library.js";
import type { OptionsInput } from "../options/parse.js";
import type { Completion } from "../rollout/completion.js";
import type { Message, ToolCall } from "../tokenizer/types.js";

/** The text of one user message, or a list of messages. */
export type ChatInput = string | readonly Message[];
/** `raw` is text or token ids to continue without a chat template. */
export type Input = ChatInput | { raw: string | readonly number[] };

export type ReplyOptions = OptionsInput<typeof requestOptions>;
export type ReplyStream = AsyncGenerator<ReplyEvent, void>;

export interface Usage {
  prompt_tokens: number;
  /** All sampled tokens, including thoughts. */
  completion_tokens: number;
  thought_tokens: number;
}

export interface Reply extends Omit<Completion, "finish_reason"> {
  /** The tool calls parsed from the states. They are excluded from `text`. */
  tool_calls: ToolCall[];
  /** `tool_calls` means that the reply ended normally and awaits tool results. */
  finish_reason: Completion["finish_reason"] | "tool_calls";
  usage: Usage;
}

/** `text` contains only complete characters. Every thought and state emits at least one event. */
export type ReplyEvent =
  | { type: "thought"; round: number; text: string }
  | { type: "state"; round: number; text: string }
  /** The thought of `round`, of length `tokens`, was removed from the context. */
  | { type: "erasure"; round: number; tokens: number }
  | { type: "tool_call"; call: ToolCall }
  /** The environment's response to a reply. Another reply follows. */
  | { type: "response"; messages: Message[] }
  | { type: "done"; reply: Reply };
