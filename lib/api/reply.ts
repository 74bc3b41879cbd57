import { CerlError } from "../common/errors.js";
import type { Seed } from "../common/random.js";
import { getTokenIds } from "../engine/context.js";
import type { Engine } from "../engine/engine.js";
import type { ModelSource } from "../models/types.js";
import type { requestOptions } from "../options/library.js";
import type { ParsedOptions } from "../options/parse.js";
import { FINISH_REASONS } from "../rollout/completion.js";
import type { Prompt } from "../rollout/prompt.js";
import { RoundSampler } from "../rollout/sampler.js";
import { createRoundSettings } from "../rollout/settings.js";
import { getSpans, type Path, type Round } from "../rollout/trace.js";
import { OutputQueue } from "./output-queue.js";
import { StateFilter } from "./state-filter.js";
import { Transcript } from "./transcript.js";
import type { Reply, ReplyEvent, Usage } from "./types.js";

export interface ReplyRequest {
  options: ParsedOptions<typeof requestOptions>;
  seed: Seed;
  /** Whether events are emitted per token instead of per span. */
  incremental: boolean;
}

export interface ReplyStart {
  prompt: Prompt;
  /** Overrides the initial path. Set for raw prompts only. */
  path?: Pick<Path, "round" | "thoughtPrefixIds">;
}

async function encodeStatePrefix(model: ModelSource, prompt: Prompt, { options }: ReplyRequest) {
  const { tool_choice: toolChoice } = options;
  if (toolChoice === "auto") return [];
  if (!prompt.hasTools) throw new CerlError("tool_choice forces a call, but tools is empty.");
  return model.chat.encodeCallStart(toolChoice === "required" ? undefined : toolChoice.name);
}

function computeUsage({ prompt, path }: ReplyStart, rounds: readonly Round[]): Usage {
  const sampledCounts = { thought: 0, state: 0 };
  for (const { kind, logprobs } of getSpans(rounds)) {
    sampledCounts[kind] += logprobs.filter((logprob) => logprob !== null).length;
  }
  return {
    prompt_tokens: prompt.context.length + (path?.thoughtPrefixIds?.length ?? 0),
    completion_tokens: sampledCounts.thought + sampledCounts.state,
    thought_tokens: sampledCounts.thought,
  };
}

/** Yields every event except `done`. An early return aborts sampling and waits for it to settle. */
export async function* sampleReply(
  engine: Engine,
  replyStart: ReplyStart,
  request: ReplyRequest,
): AsyncGenerator<ReplyEvent, { reply: Reply; rounds: Round[] }> {
  const { model } = engine;
  const { prompt } = replyStart;
  const { options } = request;
  const settings = await createRoundSettings(model, options, "when asked");
  const statePrefixIds = await encodeStatePrefix(model, prompt, request);
  const abortController = new AbortController();
  // Stop strings are matched after every token, so that the final token is deterministic.
  const hasStopStrings = options.stop.length > 0;
  const queue = new OutputQueue(!hasStopStrings);
  const sampler = new RoundSampler(engine, settings, prompt, {
    signal: AbortSignal.any([options.signal, abortController.signal].filter((signal) => !!signal)),
    maxTokens: options.max_tokens,
    statePrefixIds,
    onToken: request.incremental || hasStopStrings ? queue.addToken.bind(queue) : undefined,
    onSpan: (span) => queue.add(span),
  });
  const path = { ...sampler.start(options.erase === "exact"), ...replyStart.path };
  const filter = new StateFilter(options.stop, prompt.hasTools ? model.chat.toolFormat : undefined);
  const transcript = new Transcript(model, path, filter, (kind, { round, thoughtPrefixIds }) => {
    if (kind === "thought") return thoughtPrefixIds ?? prompt.thoughtPrefixIds;
    return round === 1 ? statePrefixIds : [];
  });

  const pendingTrace = sampler.follow(path, request.seed);
  const settlePromise = Promise.allSettled([pendingTrace]).then(() => queue.close());
  try {
    for await (const chunk of queue) {
      options.signal?.throwIfAborted();
      yield* await transcript.add(chunk);
      if (filter.isStopped) break;
    }
  } finally {
    abortController.abort("reply stream closed");
    await settlePromise;
  }

  const { rounds, segments } = transcript;
  const finish = filter.isStopped ? "stop" : (await pendingTrace).finish;
  const { calls } = filter;
  for (const call of calls) yield { type: "tool_call", call };
  const reply: Reply = {
    prompt_ids: getTokenIds(prompt.context),
    text: segments.map(({ kind, text }) => (kind === "state" ? text : "")).join(""),
    tool_calls: calls,
    finish_reason: finish === "stop" && calls.length > 0 ? "tool_calls" : FINISH_REASONS[finish],
    segments,
    usage: computeUsage(replyStart, rounds),
  };
  return { reply, rounds };
}

export async function awaitReply(events: AsyncIterable<ReplyEvent>): Promise<Reply> {
  for await (const event of events) if (event.type === "done") return event.reply;
  throw new Error("The reply stream ended without a done event.");
}
