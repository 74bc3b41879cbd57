import { type Context, extendContext } from "../engine/context.js";
import type { ModelSource } from "../models/types.js";
import type { Message } from "../tokenizer/types.js";
import type { Environment } from "./environment.js";
import { getTerminatorIds } from "./prompt.js";

export type SpanKind = "thought" | "state";

/** A sampled thought or state. */
export interface Span {
  kind: SpanKind;
  /** The context that the span was sampled in. */
  context: Context;
  /** The ids that later contexts contain. A state's closing `<think>` starts the next thought. */
  ids: readonly number[];
  /** `ids`, plus the last sampled token if `ids` excludes it. */
  actions: readonly number[];
  /** One log probability per element of `actions`; null for a forced token. */
  logprobs: readonly (number | null)[];
  /**
   * `tag`: at `</think>` for a thought, at `<think>` for a state. `stop`: the answer is complete.
   * `cap`: truncated, and the rollout continues. `malformed`: an unexpected tag, or a stop in a
   * thought. `context`: the context is full. `turn`: a stop token that the environment answered.
   */
  end: "tag" | "stop" | "cap" | "malformed" | "context" | "turn";
  /** The token count, excluding tags and the stop token. */
  tokens: number;
  /** The environment after the turn that this state ends. */
  environment?: Environment;
  turn?: Turn;
}

/** The environment's response to a state that ends a turn. */
export interface Turn {
  /** The number of the state's ids that precede its tool calls and stop token. */
  textLength: number;
  messages: readonly Message[];
  /** `messages`, encoded with the chat template. These ids are never training targets. */
  turnDelimiterIds: readonly number[];
}

export interface Episode {
  /** Never mutated: each turn runs on a fork, so sibling paths are independent. */
  environment: Environment;
  /** The earlier states of the current turn. */
  states: readonly Span[];
}

/** A model without tags has no thought, and a failed thought has no state. */
export interface Round {
  thought: Span | undefined;
  state: Span | undefined;
}

/** `rounds`: unfinished after `maxRounds` rounds. */
export type Finish = "stop" | "rounds" | "malformed" | "context";

export interface Trace {
  rounds: Round[];
  finish: Finish;
}

/** A position from which sampling can continue. */
export interface Path {
  context: Context;
  /** The number of the next round, from 1. */
  round: number;
  /** Whether subsequent thoughts are erased. */
  erase: boolean;
  episode?: Episode | undefined;
  /** Overrides `Prompt.thoughtPrefixIds` for the next round. If empty, it has no thought. */
  thoughtPrefixIds?: readonly number[];
}

/** Whether the rollout continues after `span`. */
export function continues(span: Span): boolean {
  return span.end === "tag" || span.end === "cap" || span.end === "turn";
}

export function getFinishReason({ thought, state }: Round): Finish {
  const end = (state ?? thought)?.end ?? "malformed";
  return end === "tag" || end === "cap" || end === "turn" ? "rounds" : end;
}

export function getContextAfter(span: Span): Context {
  return extendContext(span.context, span.ids);
}

/** Returns `path` with `state` appended: x + A if `path.erase` is set, else x + H + A. */
export function commit(path: Path, state: Span): Path {
  const context = path.erase ? extendContext(path.context, state.ids) : getContextAfter(state);
  const nextPath = { context, round: path.round + 1, erase: path.erase };
  if (!path.episode) return nextPath;
  const { environment = path.episode.environment, turn } = state;
  const episode = { environment, states: turn ? [] : [...path.episode.states, state] };
  return { ...nextPath, context: extendContext(context, turn?.turnDelimiterIds ?? []), episode };
}

/** A state's ids, excluding the tool calls that end a turn. */
export function getStateTextIds({ ids, turn }: Span): readonly number[] {
  return turn ? ids.slice(0, turn.textLength) : ids;
}

/** The erased path with `textIds` replacing the text of `state`. Tool calls and results remain. */
export function commitStateText(path: Path, textIds: readonly number[], state?: Span): Path {
  const erasedPath = { ...path, erase: true };
  if (state?.turn) {
    const callIds = state.ids.slice(state.turn.textLength);
    return commit(erasedPath, { ...state, ids: [...textIds, ...callIds] });
  }
  return { ...erasedPath, context: extendContext(path.context, textIds), round: path.round + 1 };
}

export function getSpans(rounds: readonly Round[]): Span[] {
  return rounds.flatMap(({ thought, state }) => [thought, state]).filter((span) => !!span);
}

export function countTokens(rounds: readonly Round[], kind: SpanKind): number {
  return rounds.reduce((sum, round) => sum + (round[kind]?.tokens ?? 0), 0);
}

/** Decodes `span.ids`, excluding think tags and the stop token. */
export function decodeSpanText(model: ModelSource, span: Pick<Span, "ids">): Promise<string> {
  const terminatorIds = getTerminatorIds(model);
  return model.tokenizer.decode(span.ids.filter((id) => !terminatorIds.includes(id)));
}

/** The text to grade: the last state if the rollout finished, else undefined. */
export async function decodeAnswer(model: ModelSource, trace: Trace): Promise<string | undefined> {
  const state = trace.rounds.at(-1)?.state;
  return trace.finish === "stop" && state ? decodeSpanText(model, state) : undefined;
}
