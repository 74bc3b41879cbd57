import type { ModelSource } from "../models/types.js";
import { parseMessages } from "../tokenizer/messages.js";
import type { Message } from "../tokenizer/types.js";
import type { Action } from "./environment.js";
import type { Prompt } from "./prompt.js";
import { decodeSpanText, type Episode, type Span } from "./trace.js";

/** Encodes the ids between a reply's stop token and the next reply, excluding the thought prefix. */
export async function encodeTurnDelimiter(
  model: ModelSource,
  { thoughtPrefixIds }: Pick<Prompt, "thoughtPrefixIds">,
  messages: readonly Message[],
): Promise<number[]> {
  const ids = await model.chat.encodeTurn(messages);
  const endIndex = ids.length - thoughtPrefixIds.length;
  return thoughtPrefixIds.every((id, index) => ids[endIndex + index] === id)
    ? ids.slice(0, endIndex)
    : ids;
}

/** The index in `ids` of the first tool call, or else of the stop token. */
async function findTextEndIndex(model: ModelSource, ids: readonly number[]): Promise<number> {
  const { callPrefix } = model.chat.toolFormat;
  const callPrefixIndex = ids.indexOf(model.tokenizer.tokenToId(callPrefix) ?? -1);
  if (callPrefixIndex >= 0) return callPrefixIndex;
  const countCallsFrom = async (startIndex: number): Promise<number> =>
    (await model.tokenizer.decode(ids.slice(startIndex))).split(callPrefix).length;
  const callCount = await countCallsFrom(0);
  let low = 0;
  for (let high = ids.length; high - low > 1;) {
    const middle = Math.floor((low + high) / 2);
    if ((await countCallsFrom(middle)) === callCount) low = middle;
    else high = middle;
  }
  return low;
}

async function parseAction(model: ModelSource, prompt: Prompt, states: Span[]): Promise<Action> {
  const texts = await Promise.all(states.map((state) => decodeSpanText(model, state)));
  if (!prompt.hasTools) return { text: texts.join(""), calls: [] };
  const parts = texts.map((text) => model.chat.toolFormat.parseReply(text));
  const calls = parts.flatMap((part) => part.calls);
  return { text: parts.map(({ text }) => text).join(""), calls };
}

/** Passes the turn that `state` ends to a fork of the environment, and attaches the response. */
export async function endTurn(
  model: ModelSource,
  prompt: Prompt,
  episode: Episode,
  state: Span,
  signal: AbortSignal | undefined,
): Promise<Span> {
  const action = await parseAction(model, prompt, [...episode.states, state]);
  const environment = episode.environment.fork();
  const response = await environment.respond(action, signal);
  const messages = parseMessages(response, "The environment's response");
  if (messages.length === 0) return { ...state, environment };
  const textLength = prompt.hasTools
    ? await findTextEndIndex(model, state.ids)
    : state.ids.length - 1;
  const turnDelimiterIds = await encodeTurnDelimiter(model, prompt, messages);
  const turn = { textLength, messages, turnDelimiterIds };
  return { ...state, end: "turn", environment, turn };
}
