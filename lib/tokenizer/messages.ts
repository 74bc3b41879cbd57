import { z } from "zod";
import { parseWithSchema } from "../common/json.js";
import type { Message } from "./types.js";

export const toolCallsSchema = z.array(z.object({ name: z.string(), arguments: z.string() }));

export const messagesSchema = z.array(
  z.object({
    role: z.enum(["system", "user", "assistant", "tool"]),
    content: z.string(),
    tool_calls: toolCallsSchema.optional(),
  }),
);

/** Validates messages supplied by the caller. */
export function parseMessages(value: unknown, sourceLocation: string): Message[] {
  return parseWithSchema(messagesSchema, value, sourceLocation);
}

/** Prepends `content` as a system message unless `messages` is empty or starts with one. */
export function addSystemPrompt(messages: readonly Message[], content?: string): Message[] {
  const shouldPrepend = content && messages.length > 0 && messages[0].role !== "system";
  return shouldPrepend ? [{ role: "system", content }, ...messages] : [...messages];
}
