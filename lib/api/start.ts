import { inspect } from "node:util";
import { CerlError } from "../common/errors.js";
import { EMPTY_CONTEXT, extendContext } from "../engine/context.js";
import type { Engine } from "../engine/engine.js";
import { createPrompt, encodePrompt, getThinkTagIds } from "../rollout/prompt.js";
import { parseMessages } from "../tokenizer/messages.js";
import type { Message, Tool } from "../tokenizer/types.js";
import type { ReplyStart } from "./reply.js";
import type { ChatInput, Input } from "./types.js";

export function toMessages(input: ChatInput): Message[] {
  if (typeof input === "string") return [{ role: "user", content: input }];
  return parseMessages(input, "The list of messages");
}

/** Copies caller-supplied token ids. Throws if `tokenIds` is not an array. */
export function copyTokenIds(tokenIds: readonly number[]): number[] {
  if (Array.isArray(tokenIds)) return [...tokenIds];
  throw new CerlError(`Expected text or a list of token ids, got ${inspect(tokenIds)}.`);
}

/** Forces no `<think>` token. An unclosed thought at the end of `raw` is continued. */
async function encodeRaw(engine: Engine, raw: string | readonly number[]): Promise<ReplyStart> {
  const { model } = engine;
  const ids = typeof raw === "string" ? await model.tokenizer.encodeRaw(raw) : copyTokenIds(raw);
  if (ids.length === 0) throw new CerlError("The raw prompt is empty; expected at least 1 token.");
  engine.checkTokenIds(ids);
  const { thoughtPrefixIds: defaultPrefixIds } = await createPrompt(model, ids);
  const tagIds = getThinkTagIds(model);
  const thinkIndex = tagIds ? ids.lastIndexOf(tagIds.think) : -1;
  const isThoughtOpen = tagIds && thinkIndex > ids.lastIndexOf(tagIds.endThink);
  const thoughtPrefixIds = isThoughtOpen ? ids.splice(thinkIndex) : [];
  return {
    prompt: { context: extendContext(EMPTY_CONTEXT, ids), thoughtPrefixIds: defaultPrefixIds },
    path: { round: isThoughtOpen || !tagIds ? 1 : 0, thoughtPrefixIds },
  };
}

export async function encodeStart(
  engine: Engine,
  input: Input,
  tools: readonly Tool[],
): Promise<ReplyStart> {
  if (typeof input === "object" && input !== null && "raw" in input) {
    if (tools.length === 0) return encodeRaw(engine, input.raw);
    throw new CerlError("tools requires a chat template. Pass messages instead of a raw prompt.");
  }
  return { prompt: await encodePrompt(engine.model, { messages: toMessages(input), tools }) };
}
