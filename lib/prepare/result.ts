import type { ModelSource } from "../models/types.js";
import type { DemonstrationRound } from "../rewards/types.js";
import type { RoundSettings } from "../rollout/settings.js";
import { decodeSpanText, type Span } from "../rollout/trace.js";
import type { Tokenizer } from "../tokenizer/types.js";

export const DROP_REASONS = {
  no_source: "no solution or reasoning trace",
  no_answer: "no answer or reward to grade attempts with",
  too_many_rounds: "round count exceeds max_rounds",
  thought_too_long: "thought length exceeds max_thought_tokens",
  state_too_long: "state length exceeds max_state_tokens",
  empty_state: "the sampled state is empty or exceeds the context length",
  wrong_answer: "incorrect final answer",
  never_right: "no correct attempt",
} as const;

export type DropReason = keyof typeof DROP_REASONS;

/** The result for one problem, stored as one line of outcomes.jsonl. */
export type PrepareResult =
  | { rounds: DemonstrationRound[]; thoughtTokens: number; stateTokens: number }
  | { dropped: DropReason };

export async function countTextTokens(tokenizer: Tokenizer, texts: string[]): Promise<number[]> {
  const encodedTexts = await Promise.all(texts.map((text) => tokenizer.encodeText(text)));
  return encodedTexts.map((ids) => ids.length);
}

/** Drops `rounds` that exceed the limits in `settings`, since rollouts would truncate them. */
export async function checkLimits(
  model: ModelSource,
  settings: RoundSettings,
  rounds: DemonstrationRound[],
): Promise<PrepareResult> {
  if (rounds.length > settings.maxRounds) return { dropped: "too_many_rounds" };
  const thoughtTexts = rounds.map((round) => round.thought);
  const stateTexts = rounds.map((round) => round.state);
  const thoughts = await countTextTokens(model.tokenizer, thoughtTexts);
  const stateLengths = await countTextTokens(model.tokenizer, stateTexts);
  if (Math.max(...thoughts) > settings.maxThoughtTokens) return { dropped: "thought_too_long" };
  if (Math.max(...stateLengths) >= settings.maxStateTokens) return { dropped: "state_too_long" };
  const computeSum = (values: number[]) => values.reduce((total, value) => total + value, 0);
  return { rounds, thoughtTokens: computeSum(thoughts), stateTokens: computeSum(stateLengths) };
}

/** Omits the forced prefix. A truncated `span` is trimmed to its last complete line or sentence. */
export async function decodeSampledText(model: ModelSource, span: Span): Promise<string> {
  const ids = span.ids.filter((_, index) => span.logprobs[index] !== null);
  const text = await decodeSpanText(model, { ids });
  if (span.end !== "cap") return text.trim();
  const boundaries = [...text.matchAll(/(?<=[.!?])\s|\n/g)];
  return text.slice(0, boundaries.at(-1)?.index ?? (span.kind === "state" ? 0 : undefined)).trim();
}
