import { CerlError } from "../common/errors.js";
import { type Context, EMPTY_CONTEXT, extendContext } from "../engine/context.js";
import { addTokens } from "../models/add-tokens.js";
import type { ModelSource } from "../models/types.js";
import type { Message, Tool } from "../tokenizer/types.js";
import type { Environment } from "./environment.js";
import { END_THINK, THINK } from "./tags.js";

export interface ThinkTagIds {
  think: number;
  endThink: number;
}

/** An encoded problem, denoted x in context formulas such as x + H + A. */
export interface Prompt {
  context: Context;
  /** The forced prefix of every thought: `<think>` and any whitespace that the template appends. */
  thoughtPrefixIds: readonly number[];
  /** Whether a state may contain tool calls. */
  hasTools?: boolean;
  /** If set, the rollout is a multi-turn episode. */
  environment?: Environment | undefined;
}

/** The input of `encodePrompt`. */
export interface PromptInput {
  messages: readonly Message[];
  promptIds?: readonly number[];
  /** Overrides `environment.tools`. */
  tools?: readonly Tool[] | undefined;
  environment?: Environment | undefined;
  sourceLocation?: string;
}

/** An upper bound on the tokens of a template's trailing `<think>` and whitespace. */
const MAX_THOUGHT_PREFIX_TOKENS = 4;

export function getThinkTagIds(model: Pick<ModelSource, "tokenizer">): ThinkTagIds | undefined {
  const think = model.tokenizer.tokenToId(THINK);
  const endThink = model.tokenizer.tokenToId(END_THINK);
  return think === undefined || endThink === undefined ? undefined : { think, endThink };
}

/** The stop tokens and tags. Each ends a thought or state and is excluded from its text. */
export function getTerminatorIds(model: ModelSource): number[] {
  return [...model.stopTokenIds, ...Object.values(getThinkTagIds(model) ?? {})];
}

export function requireTags(model: ModelSource): ThinkTagIds {
  const tagIds = getThinkTagIds(model);
  if (tagIds) return tagIds;
  throw new CerlError(
    `${model.name} has no ${THINK} and ${END_THINK} tokens, so it has no thoughts to erase. ` +
      "Run `cerl train --method sft` first, which adds them.",
  );
}

export function addThinkTags(model: ModelSource): Promise<ModelSource> {
  return addTokens(model, [THINK, END_THINK]);
}

/** A trailing `<think>` from the template becomes the thought prefix, so erasure removes it. */
export async function createPrompt(model: ModelSource, ids: readonly number[]): Promise<Prompt> {
  const { contextLength } = model.architecture;
  if (ids.length >= contextLength) {
    throw new CerlError(
      `Prompt length ${ids.length} must be below the model's context length ${contextLength}.`,
    );
  }
  const tagIds = getThinkTagIds(model);
  const thinkIndex = tagIds ? ids.lastIndexOf(tagIds.think) : -1;
  const hasPrefix =
    thinkIndex >= 0 &&
    ids.length - thinkIndex <= MAX_THOUGHT_PREFIX_TOKENS &&
    (await model.tokenizer.decode(ids.slice(thinkIndex + 1))).trim() === "";
  const context = extendContext(EMPTY_CONTEXT, hasPrefix ? ids.slice(0, thinkIndex) : ids);
  if (hasPrefix) return { context, thoughtPrefixIds: ids.slice(thinkIndex) };
  return { context, thoughtPrefixIds: tagIds ? [tagIds.think] : [] };
}

export async function encodePrompt(model: ModelSource, problem: PromptInput): Promise<Prompt> {
  const { environment, tools = environment?.tools ?? [] } = problem;
  try {
    const ids = problem.promptIds ?? (await model.encodePrompt(problem.messages, tools));
    const invalidId = ids.find((id) => !(id >= 0 && id < model.tokenizer.size));
    if (invalidId !== undefined)
      throw new CerlError(`Token id ${invalidId} is not in the vocabulary.`);
    if (ids.length === 0) throw new CerlError("The prompt is empty.");
    return { ...(await createPrompt(model, ids)), hasTools: tools.length > 0, environment };
  } catch (error) {
    if (!(error instanceof CerlError && problem.sourceLocation)) throw error;
    throw new CerlError(`${problem.sourceLocation}: ${error.message}`, { cause: error });
  }
}
