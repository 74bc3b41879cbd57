/** Parses a row's prompt, and adds the instruction and system prompt. */
import { z } from "zod";
import type { DataOptions } from "../options/data.js";
import { addSystemPrompt } from "../tokenizer/messages.js";
import type { Message } from "../tokenizer/types.js";
import { type Cells, normalizeName, PROMPT_COLUMNS, QUESTION_COLUMNS } from "./columns.js";
import { parseJson } from "./files/json.js";

export interface Prompt {
  /** Empty when the row has no prompt or has `prompt_ids`. */
  messages: Message[];
  ids?: number[];
  /** True for a bare question, which requires an answer-format instruction. */
  isQuestion: boolean;
  /** The conversation's trailing assistant message. */
  reply?: string;
}

const textPartsSchema = z
  .array(z.object({ text: z.string() }))
  .transform((parts) => parts.map((part) => part.text).join(""));
const roleNameSchema = z.enum(["system", "user", "assistant", "tool"]);
const role = z.string().toLowerCase().pipe(roleNameSchema);
const conversation = z.array(z.object({ role, content: z.union([z.string(), textPartsSchema]) }));
const tokenIdsSchema = z.array(z.number().int().min(0)).min(1);

/** Parses a conversation cell: an array of messages or its JSON text. */
export function readMessages(value: unknown, cells: Cells): Message[] | undefined {
  const isJson = typeof value === "string" && /^\s*\[\s*\{\s*"(?:role|content)"/.test(value);
  if (!isJson && typeof value !== "object") return undefined;
  const rawMessages = isJson ? parseJson(value, cells.sourceLocation) : value;
  return cells.parse(conversation, rawMessages, "expected text or a list of {role, content}");
}

export function readPrompt(cells: Cells, column: string | undefined): Prompt {
  const ids = column === undefined ? cells.getParsed("prompt_ids") : undefined;
  if (ids !== undefined) {
    const errorMessage = "prompt_ids must be a list of token ids";
    return { messages: [], ids: cells.parse(tokenIdsSchema, ids, errorMessage), isQuestion: false };
  }
  const candidates = [...PROMPT_COLUMNS, ...QUESTION_COLUMNS];
  const name = column ?? candidates.find((candidate) => cells.get(candidate) !== undefined);
  const value = name === undefined ? undefined : cells.getByPath(name);
  if (name === undefined || value === undefined) return { messages: [], isQuestion: false };
  const messages = readMessages(value, cells);
  if (messages) {
    const reply = messages.at(-1)?.role === "assistant" ? messages.pop()?.content : undefined;
    return { messages, isQuestion: false, reply };
  }
  const isQuestion = !PROMPT_COLUMNS.includes(normalizeName(name));
  const parts = [isQuestion ? String(value).trim() : String(value)];
  // ZebraLogic's multiple-choice mode and the Alpaca format split the question across two cells.
  if (column === undefined && name === "question") parts.unshift(String(cells.get("puzzle") ?? ""));
  if (column === undefined && name === "instruction") parts.push(String(cells.get("input") ?? ""));
  return { messages: [{ role: "user", content: parts.filter(Boolean).join("\n\n") }], isQuestion };
}

/** Appends `text` as a paragraph to the last user message, unless it ends with `text`. */
export function appendToQuestion(messages: Message[], text: string): Message[] {
  const index = messages.findLastIndex((message) => message.role === "user");
  if (index < 0 || messages[index].content.endsWith(text)) return messages;
  return messages.with(index, { role: "user", content: `${messages[index].content}\n\n${text}` });
}

export function addInstructions(
  messages: Message[],
  defaultInstruction: string,
  options: Pick<DataOptions, "instruction" | "system_prompt">,
): Message[] {
  const instructedMessages = appendToQuestion(messages, options.instruction ?? defaultInstruction);
  return addSystemPrompt(instructedMessages, options.system_prompt);
}
