import { z } from "zod";
import { CerlError } from "../common/errors.js";
import { formatConfig } from "../common/json.js";
import type { SamplingParams } from "../engine/request.js";
import { CHAT_TEMPLATE, CONFIG, parseConfigFile, TOKENIZER_CONFIG } from "../hub/files.js";
import type { ModelSource } from "../models/types.js";
import { dataOptions } from "../options/data.js";
import { type ParsedOptions, pickOptions } from "../options/parse.js";
import {
  DEFAULT_TOKEN_LIMITS,
  type RoundOptions,
  roundOptions,
  type SamplingOptions,
} from "../options/rollout.js";
import { addSystemPrompt } from "../tokenizer/messages.js";
import { getThinkTagIds } from "./prompt.js";
import { END_THINK } from "./tags.js";

/** Forced prefixes that make a stock thinking model emit a state after a truncated thought. */
export interface Scaffold {
  statePrefixIds: readonly number[];
  /** Replaces `statePrefixIds` in the last round. */
  answerPrefixIds: readonly number[];
}

export interface RoundSettings {
  sampling: SamplingParams;
  maxThoughtTokens: number;
  /** May be Infinity. */
  maxStateTokens: number;
  maxRounds: number;
  /** The token ids of the skip path's placeholder state, indexed by round - 1. */
  skipStates: readonly (readonly number[])[];
  scaffold: Scaffold | undefined;
}

const STATE_PREFIX = "\n\nMy notes so far, with the results I will need to go on:\n";
const ANSWER_PREFIX = "\n\nMy final answer:\n";

const recordedFields = { ...roundOptions, system_prompt: dataOptions.system_prompt };
const recordedSchema = z.object(recordedFields).optional();

type RecordedOptions = ParsedOptions<typeof recordedFields>;

/** The round options and the system prompt that the model was trained with, if cerl trained it. */
export function getRecordedOptions(model: ModelSource): RecordedOptions | undefined {
  const recorded = recordedSchema.safeParse(parseConfigFile(model, CONFIG).cerl);
  if (recorded.success) return recorded.data;
  throw new CerlError(`${model.name}: in ${CONFIG}, "cerl": ${z.prettifyError(recorded.error)}`);
}

/** Returns `model` with the defined values of `options` recorded in its config. */
export function recordOptions(model: ModelSource, options: RecordedOptions): ModelSource {
  const cerl = { ...getRecordedOptions(model), ...pickOptions(recordedFields, options) };
  const config = formatConfig({ ...parseConfigFile(model, CONFIG), cerl });
  return { ...model, files: new Map(model.files).set(CONFIG, config) };
}

/** Returns `model` with `system_prompt`, or else the recorded one, applied to every prompt. */
export function applySystemPrompt(model: ModelSource, options: RecordedOptions): ModelSource {
  const content = options.system_prompt ?? getRecordedOptions(model)?.system_prompt;
  return {
    ...model,
    encodePrompt: (messages, tools) =>
      model.encodePrompt(addSystemPrompt(messages, content), tools),
  };
}

/** Whether `model` emits one thought and then answers, so that no round follows an erasure. */
export function isStockThinkingModel(model: ModelSource): boolean {
  const { chat_template: template } = parseConfigFile(model, TOKENIZER_CONFIG);
  const text = JSON.stringify(model.files.get(CHAT_TEMPLATE) ?? template ?? "");
  return !!getThinkTagIds(model) && text.includes(END_THINK) && !getRecordedOptions(model);
}

export type TokenLimits = typeof DEFAULT_TOKEN_LIMITS;

/** Each limit comes from `options`, else from the recorded options, else from the default. */
export function getTokenLimits(model: ModelSource, options: RoundOptions): TokenLimits {
  const recordedConfig = getRecordedOptions(model);
  const getLimit = (key: keyof TokenLimits): number =>
    options[key] ?? recordedConfig?.[key] ?? DEFAULT_TOKEN_LIMITS[key];
  return {
    max_thought_tokens: getLimit("max_thought_tokens"),
    max_state_tokens: getLimit("max_state_tokens"),
    max_rounds: getLimit("max_rounds"),
  };
}

/** With `limitStates` other than "always", only `options.max_state_tokens` limits a state. */
export async function createRoundSettings(
  model: ModelSource,
  options: SamplingOptions & RoundOptions & { scaffold?: "auto" | "on" | "off" },
  limitStates: "always" | "when asked",
): Promise<RoundSettings> {
  const limits = getTokenLimits(model, options);
  // Without tags, the single state also contains the reasoning.
  const stateLimit = getThinkTagIds(model) ? limits.max_state_tokens : limits.max_thought_tokens;
  const skipState = options.skip_state ?? getRecordedOptions(model)?.skip_state ?? "";
  const encodeText = async (text: string): Promise<number[]> =>
    text === "" ? [] : model.tokenizer.encodeText(text);
  const encodeSkipState = (_: unknown, index: number) =>
    encodeText(skipState.replaceAll("{round}", String(index + 1)));
  const encodeScaffold = async (): Promise<Scaffold> => ({
    statePrefixIds: await encodeText(STATE_PREFIX),
    answerPrefixIds: await encodeText(ANSWER_PREFIX),
  });
  const hasScaffold =
    options.scaffold === "on" || (options.scaffold === "auto" && isStockThinkingModel(model));
  return {
    sampling: { temperature: options.temperature, topK: options.top_k, topP: options.top_p },
    maxThoughtTokens: limits.max_thought_tokens,
    maxStateTokens: options.max_state_tokens ?? (limitStates === "always" ? stateLimit : Infinity),
    maxRounds: limits.max_rounds,
    skipStates: await Promise.all(Array.from({ length: limits.max_rounds }, encodeSkipState)),
    scaffold: hasScaffold ? await encodeScaffold() : undefined,
  };
}
