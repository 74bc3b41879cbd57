/** Converts library replies and events to OpenAI choices. */
import { randomUUID } from "node:crypto";
import type { Reply, ReplyEvent, ToolCall } from "../index.js";
import { END_THINK, THINK } from "../rollout/tags.js";
import { type ParsedRequest, parseChatRequest, parseTextRequest } from "./requests.js";

/** The endpoint-specific request parser and response format. */
export interface ResponseFormatter {
  object: string;
  chunkObject: string;
  createResponseId(): string;
  parseRequest(body: string): ParsedRequest;
  formatChoice(reply: Reply, request: ParsedRequest): object;
  /** Returns a stateful function that maps each event of one reply to the choice of its chunk. */
  createChunkFormatter(request: ParsedRequest): (event: ReplyEvent) => object | undefined;
}

const UNFINISHED_FIELDS = { logprobs: null, finish_reason: null };

function createId(prefix: string): string {
  return prefix + randomUUID().replaceAll("-", "");
}

/** OpenAI defines no finish_reason for a malformed reply, so `stop_reason` reports it. */
function formatFinishReason({ finish_reason }: Reply): object {
  if (finish_reason !== "malformed") return { logprobs: null, finish_reason };
  return { logprobs: null, finish_reason: "stop", stop_reason: finish_reason };
}

export function formatUsage(replies: readonly Reply[], inputs: ParsedRequest["inputs"]): object {
  const sumUsage = (key: keyof Reply["usage"], subset = replies): number =>
    subset.reduce((total, { usage }) => total + usage[key], 0);
  const firstReplies = replies.filter((_, index) => inputs[index] !== inputs[index - 1]);
  const prompt_tokens = sumUsage("prompt_tokens", firstReplies);
  const completion_tokens = sumUsage("completion_tokens");
  return {
    prompt_tokens,
    completion_tokens,
    total_tokens: prompt_tokens + completion_tokens,
    completion_tokens_details: { reasoning_tokens: sumUsage("thought_tokens") },
  };
}

const THOUGHT_SEPARATOR = "\n\n";

function formatReasoning(text: string): object {
  return { reasoning: text, reasoning_content: text };
}

function formatToolCall(call: ToolCall): object {
  return { id: createId("call_"), type: "function", function: call };
}

export const CHAT_FORMAT: ResponseFormatter = {
  object: "chat.completion",
  chunkObject: "chat.completion.chunk",
  createResponseId: () => createId("chatcmpl-"),
  parseRequest: parseChatRequest,
  formatChoice(reply, { maxCalls }) {
    const { text, segments } = reply;
    const calls = reply.tool_calls.slice(0, maxCalls);
    const thoughts = segments.filter(({ kind }) => kind === "thought").map((span) => span.text);
    const message = {
      role: "assistant",
      content: text === "" && calls.length > 0 ? null : text,
      refusal: null,
      ...(thoughts.length > 0 && formatReasoning(thoughts.join(THOUGHT_SEPARATOR))),
      ...(calls.length > 0 && { tool_calls: calls.map(formatToolCall) }),
    };
    return { message, ...formatFinishReason(reply) };
  },
  createChunkFormatter({ maxCalls }) {
    let hasStarted = false;
    let round = 1;
    let callCount = 0;
    const formatDelta = (event: ReplyEvent): object | undefined => {
      if (event.type === "tool_call" && callCount < maxCalls) {
        return { tool_calls: [{ index: callCount++, ...formatToolCall(event.call) }] };
      }
      if (event.type === "state") return { content: event.text };
      if (event.type !== "thought") return undefined;
      const separator = event.round > round ? THOUGHT_SEPARATOR : "";
      round = event.round;
      return formatReasoning(separator + event.text);
    };
    return (event) => {
      if (event.type === "done") return { delta: {}, ...formatFinishReason(event.reply) };
      const delta = formatDelta(event);
      const role = hasStarted ? {} : { role: "assistant" };
      hasStarted = true;
      return delta && { delta: { ...role, ...delta }, ...UNFINISHED_FIELDS };
    };
  },
};

/** Reinserts think tags between the spans of a raw completion. The first span gets no tag. */
function createTagInserter(): (kind: "thought" | "state", text: string) => string {
  let currentKind: string | undefined;
  return (kind, text) => {
    const tag = kind === "thought" ? THINK : END_THINK;
    const hasKindChanged = currentKind !== undefined && currentKind !== kind;
    currentKind = kind;
    return hasKindChanged ? tag + text : text;
  };
}

export const TEXT_FORMAT: ResponseFormatter = {
  object: "text_completion",
  chunkObject: "text_completion",
  createResponseId: () => createId("cmpl-"),
  parseRequest: parseTextRequest,
  formatChoice(reply) {
    const insertTag = createTagInserter();
    const text = reply.segments.map((segment) => insertTag(segment.kind, segment.text)).join("");
    return { text, ...formatFinishReason(reply) };
  },
  createChunkFormatter() {
    const insertTag = createTagInserter();
    return (event) => {
      if (event.type === "done") return { text: "", ...formatFinishReason(event.reply) };
      if (event.type !== "thought" && event.type !== "state") return undefined;
      return { text: insertTag(event.type, event.text), ...UNFINISHED_FIELDS };
    };
  },
};
