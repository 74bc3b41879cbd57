import type { Context } from "../engine/context.js";
import type { Span } from "../rollout/trace.js";
import type { Credit } from "./hsco.js";

/** A segment to train on, with the context in which it was sampled or demonstrated. */
export interface TrainingSample {
  kind: "thought" | "state" | "replay";
  /** Identifies the samples whose rewards were standardized together. */
  group: string;
  context: Context;
  ids: readonly number[];
  /** Sampling log-probabilities; null masks a token. 0 if `supervised`, until the forward pass. */
  logprobs: readonly (number | null)[];
  supervised: boolean;
  reward: number | null;
  advantage: number;
}

export type Metrics = Record<string, number | null>;

/** Returns one sample, or none if `advantage` is null. */
export function createPolicySamples(span: Span, group: string, credit: Credit): TrainingSample[] {
  const { reward, advantage } = credit;
  if (advantage === null) return [];
  const { kind, context, actions: ids, logprobs } = span;
  return [{ kind, group, context, ids, logprobs, supervised: false, reward, advantage }];
}
