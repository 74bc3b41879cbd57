import type { Message, Tool, ToolCall } from "../tokenizer/types.js";

/** The model's output in one turn, excluding its thoughts. */
export interface Action {
  /** The turn's states, excluding tool calls. */
  text: string;
  calls: ToolCall[];
}

/** Responds to the model's turns with tool results, user messages or both. */
export interface Environment {
  readonly tools?: readonly Tool[];
  /** Returns one result per tool call, or a user message. An empty list ends the episode. */
  respond(action: Action, signal?: AbortSignal): Message[] | Promise<Message[]>;
  /** Returns an independent copy: changes to either do not affect the other. */
  fork(): Environment;
  /** The final score in [0, 1], or null to abstain. If absent, the last state is graded. */
  score?(): number | boolean | null;
}
