import { getTokenIds } from "../engine/context.js";
import type { ModelSource } from "../models/types.js";
import type { Prompt } from "./prompt.js";
import { decodeSpanText, type Finish, getSpans, type Span, type Trace } from "./trace.js";

export interface CompletionSegment {
  kind: Span["kind"];
  /** Excludes tags and the stop token. */
  text: string;
  ids: readonly number[];
  /** Null for a forced id. */
  logprobs: readonly (number | null)[];
}

/** One reply, as `cerl generate --json` prints it. */
export interface Completion {
  prompt_ids: number[];
  /** The concatenated states. */
  text: string;
  /** `length`: round or context limit. `malformed`: an unexpected tag, or a stop in a thought. */
  finish_reason: "stop" | "length" | "malformed";
  segments: CompletionSegment[];
}

export const FINISH_REASONS: Record<Finish, Completion["finish_reason"]> = {
  stop: "stop",
  rounds: "length",
  context: "length",
  malformed: "malformed",
};

export function createSegment({ kind, ids, logprobs }: Span, text: string): CompletionSegment {
  return { kind, text, ids, logprobs: logprobs.slice(0, ids.length) };
}

export async function createCompletion(
  model: ModelSource,
  prompt: Prompt,
  trace: Trace,
): Promise<Completion> {
  const spans = getSpans(trace.rounds);
  const stateIds = spans.flatMap((span) => (span.kind === "state" ? span.ids : []));
  const segments = spans.map(async (span) =>
    createSegment(span, await decodeSpanText(model, span)),
  );
  return {
    prompt_ids: getTokenIds(prompt.context),
    text: await decodeSpanText(model, { ids: stateIds }),
    finish_reason: FINISH_REASONS[trace.finish],
    segments: await Promise.all(segments),
  };
}
