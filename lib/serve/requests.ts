/** Converts OpenAI requests to library inputs and options. Unknown fields are ignored. */
import { z } from "zod";
import { formatPythonJson, parsePythonJson } from "../common/exact-json.js";
import { parseObject } from "../common/json.js";
import type { Input, Message, ReplyOptions } from "../index.js";
import { requestOptions } from "../options/library.js";
import { pickOptions } from "../options/parse.js";
import { MIN_SAMPLING_VALUE } from "../options/rollout.js";
import { ApiError } from "./errors.js";

const MAX_CHOICES = 128;
const DEFAULT_COMPLETION_TOKENS = 16;
const BODY_LABEL = "The request's body";

/** A validated request. One reply is sampled per element of `inputs`. */
export interface ParsedRequest {
  inputs: Input[];
  options: ReplyOptions;
  stream: boolean;
  includeUsage: boolean;
  /** The maximum number of tool calls returned per reply. Later calls are dropped. */
  maxCalls: number;
}

function isEmpty(value: unknown): boolean {
  return !value || (typeof value === "object" && Object.keys(value).length === 0);
}

/** Accepts only the default value of an unimplemented field that would affect the output. */
const requireDefault = (isDefault = isEmpty) =>
  z.unknown().refine(isDefault, "This field is not supported").optional();

/** OpenAI ranges start at 0. Maps values from 0 up to the sampler's minimum to `replacement`. */
const createNearZeroMapper = (replacement: number) => (value: unknown) =>
  typeof value === "number" && value >= 0 && value < MIN_SAMPLING_VALUE ? replacement : value;

const { temperature, top_p, top_k, max_thought_tokens, max_state_tokens, max_rounds, erase } =
  requestOptions;

const commonFields = {
  temperature: z.preprocess(createNearZeroMapper(0), temperature.unwrap()).optional(),
  top_p: z.preprocess(createNearZeroMapper(MIN_SAMPLING_VALUE), top_p.unwrap()).optional(),
  top_k: top_k.unwrap().optional(),
  erase: erase.unwrap().optional(),
  max_thought_tokens,
  max_state_tokens,
  max_rounds,
  max_tokens: requestOptions.max_tokens,
  seed: z.number().refine(Number.isInteger, "Expected an integer").optional(),
  stop: z.preprocess((stop) => (typeof stop === "string" ? [stop] : stop), requestOptions.stop),
  n: z.int().min(1).max(MAX_CHOICES).default(1),
  stream: z.boolean().default(false),
  stream_options: z.object({ include_usage: z.boolean().nullish() }).optional(),
  frequency_penalty: requireDefault(),
  presence_penalty: requireDefault(),
  logit_bias: requireDefault(),
  logprobs: requireDefault((value) => value === false),
};

const textPartsSchema = z.array(z.object({ type: z.literal("text"), text: z.string() }));
const content = z.union(
  [z.string(), textPartsSchema.transform((parts) => parts.map((part) => part.text).join("\n"))],
  "Expected text, or a list of text parts",
);
const namedSchema = z.object({ name: z.string().min(1) });
const functionSchema = namedSchema.extend({ arguments: z.string() });
const toolCallSchema = z.object({ id: z.string().optional(), function: functionSchema });
const tool_calls = z.array(toolCallSchema).nullish();
const messageSchema = z.discriminatedUnion("role", [
  z.object({ role: z.enum(["system", "developer", "user"]), content }),
  z.object({ role: z.literal("tool"), content, tool_call_id: z.string().optional() }),
  z.object({ role: z.literal("assistant"), content: content.nullish(), tool_calls }),
]);
const toolChoiceSchema = z.union(
  [z.enum(["auto", "none", "required"]), z.object({ function: namedSchema })],
  "Expected auto, none, required or one function",
);

const chatRequestSchema = z.object({
  ...commonFields,
  messages: z.array(messageSchema).min(1),
  max_completion_tokens: requestOptions.max_tokens,
  tools: z.array(z.object({ type: z.literal("function"), function: namedSchema })).default([]),
  tool_choice: toolChoiceSchema.default("auto"),
  response_format: requireDefault((value) => Object(value).type === "text"),
  parallel_tool_calls: z.boolean().default(true),
  functions: requireDefault(),
  audio: requireDefault(),
});

const promptSchema = z.union([z.string(), z.array(z.int()).min(1)]);
const textRequestSchema = z.object({
  ...commonFields,
  prompt: z.union(
    [promptSchema.transform((prompt) => [prompt]), z.array(promptSchema).min(1).max(MAX_CHOICES)],
    `Expected text, token ids, or a list of up to ${MAX_CHOICES} of those`,
  ),
  echo: requireDefault(),
  suffix: requireDefault(),
  best_of: requireDefault((value) => value === 1),
});

function parseBody<Value>(schema: z.ZodType<Value>, body: string): Value {
  const fields = Object.entries(parseObject(body, BODY_LABEL));
  const result = schema.safeParse(Object.fromEntries(fields.filter(([, value]) => value !== null)));
  if (result.success) return result.data;
  const [{ path, message: detail }] = result.error.issues;
  const param = z.core.toDotPath(path);
  throw new ApiError(400, `Invalid request field ${param}. ${detail}.`, "invalid_value", param);
}

function createRequest(
  request: z.output<z.ZodObject<typeof commonFields>> & { parallel_tool_calls?: boolean },
  prompts: Input[],
  options: ReplyOptions,
): ParsedRequest {
  const { n, stream, stream_options, seed } = request;
  const wrappedSeed = seed === undefined ? undefined : Number(BigInt.asUintN(52, BigInt(seed)));
  return {
    inputs: prompts.flatMap((prompt) => Array<Input>(n).fill(prompt)),
    options: { ...pickOptions(requestOptions, request), seed: wrappedSeed, ...options },
    stream,
    includeUsage: stream_options?.include_usage ?? false,
    maxCalls: request.parallel_tool_calls === false ? 1 : Infinity,
  };
}

/** Drops client-supplied reasoning, and sorts tool results into the order of their calls. */
function convertMessages(messages: readonly z.output<typeof messageSchema>[]): Message[] {
  let callIndices = new Map<string | undefined, number>();
  let turnIndex = 0;
  const entries = messages.map((item, index) => {
    const role = item.role === "developer" ? "system" : item.role;
    const parsed: Message = { role, content: item.content ?? "" };
    if (item.role === "tool") {
      const callIndex = callIndices.get(item.tool_call_id) ?? callIndices.size;
      return { parsed, index: turnIndex, callIndex };
    }
    const calls = (item.role === "assistant" && item.tool_calls) || [];
    callIndices = new Map(calls.map(({ id }, callIndex) => [id, callIndex]));
    turnIndex = index;
    parsed.tool_calls = calls.map(({ function: call }) => ({
      ...call,
      arguments: call.arguments || "{}",
    }));
    return { parsed, index, callIndex: -1 };
  });
  entries.sort((a, b) => a.index - b.index || a.callIndex - b.callIndex);
  return entries.map(({ parsed }) => parsed);
}

/** Preserves the client's key order and number formatting, which `JSON.parse` discards. */
function extractToolJson(body: string): string[] {
  const { tools } = parsePythonJson(body, BODY_LABEL);
  return Array.isArray(tools) ? tools.map(formatPythonJson) : [];
}

export function parseChatRequest(body: string): ParsedRequest {
  const request = parseBody(chatRequestSchema, body);
  const { tool_choice: choice, tools } = request;
  const toolChoice = typeof choice === "string" ? choice : choice.function;
  const toolNames = tools.map((tool) => tool.function.name);
  if (typeof toolChoice !== "string" && !toolNames.includes(toolChoice.name)) {
    const detail = `tool_choice must name a function in tools, got ${toolChoice.name}.`;
    throw new ApiError(400, detail, "invalid_value", "tool_choice");
  }
  return createRequest(request, [convertMessages(request.messages)], {
    max_tokens: request.max_completion_tokens ?? request.max_tokens,
    tools: toolChoice === "none" || tools.length === 0 ? [] : extractToolJson(body),
    tool_choice: toolChoice === "none" ? "auto" : toolChoice,
  });
}

export function parseTextRequest(body: string): ParsedRequest {
  const request = parseBody(textRequestSchema, body);
  const prompts = request.prompt.map((raw) => ({ raw }));
  const { max_tokens = DEFAULT_COMPLETION_TOKENS } = request;
  return createRequest(request, prompts, { max_tokens });
}
