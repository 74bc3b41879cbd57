import type { ModelSource } from "../models/types.js";
import { type CompletionSegment, createSegment } from "../rollout/completion.js";
import { getTerminatorIds } from "../rollout/prompt.js";
import {
  commit,
  getContextAfter,
  type Path,
  type Round,
  type Span,
  type SpanKind,
} from "../rollout/trace.js";
import type { StateFilter } from "./state-filter.js";
import { TextStream } from "./text-stream.js";
import type { ReplyEvent } from "./types.js";

/** New tokens of the current span, or a complete span once it has ended. */
export type OutputChunk = { kind: SpanKind; ids: number[]; logprobs: number[] } | Span;

/** A raw completion continues the prompt text, so it is decoded after this many prompt tokens. */
const PREFIX_TOKEN_COUNT = 4;

/** Converts sampler output into the events, rounds and segments of a reply. */
export class Transcript {
  readonly rounds: Round[] = [];
  /** A segment's `text` is the concatenation of its events' text. */
  readonly segments: CompletionSegment[] = [];
  readonly #controlIds: ReadonlySet<number>;
  readonly #streams: Record<SpanKind, TextStream>;
  #path: Path;
  #thought: Span | undefined;
  /** `#ids`, `#logprobs` and `#text` accumulate the current span. */
  #ids: number[] = [];
  #logprobs: (number | null)[] = [];
  #text: string | undefined;

  /** `getForcedIds` returns the forced prefix of a span. */
  constructor(
    readonly model: ModelSource,
    path: Path,
    readonly filter: StateFilter,
    readonly getForcedIds: (kind: SpanKind, path: Path) => readonly number[],
  ) {
    this.#path = path;
    this.#controlIds = new Set(getTerminatorIds(model));
    const { tokenizer } = model;
    const prefixIds =
      path.thoughtPrefixIds?.length === 0 ? path.context.ids.slice(-PREFIX_TOKEN_COUNT) : [];
    this.#streams = {
      thought: new TextStream(tokenizer),
      state: new TextStream(tokenizer, prefixIds),
    };
  }

  async add(chunk: OutputChunk): Promise<ReplyEvent[]> {
    const { kind } = chunk;
    const span = "end" in chunk ? chunk : undefined;
    let readOffset = this.#ids.length;
    if (readOffset === 0) {
      this.#ids = [...this.getForcedIds(kind, this.#path)];
      this.#logprobs = this.#ids.map(() => null);
      // A thought's forced prefix belongs to the prompt and is not emitted.
      if (kind === "thought") readOffset = this.#ids.length;
    }
    for (let index = span ? this.#ids.length : 0; index < chunk.ids.length; index++) {
      this.#ids.push(chunk.ids[index]);
      this.#logprobs.push(chunk.logprobs[index]);
    }

    const newIds = this.#ids.slice(readOffset).filter((id) => !this.#controlIds.has(id));
    let text = await this.#streams[kind].push(newIds, span !== undefined);
    if (kind === "state") text = this.filter.push(text, span !== undefined);
    const shouldEmit = text !== "" || this.#text === undefined;
    const events: ReplyEvent[] = shouldEmit ? [{ type: kind, round: this.#path.round, text }] : [];
    this.#text = (this.#text ?? "") + text;
    const endedSpan = span ?? (this.filter.isStopped ? this.#createPartialState() : undefined);
    return endedSpan ? [...events, ...this.#finishSpan(endedSpan)] : events;
  }

  #createPartialState(): Span {
    const ids = this.#ids;
    return {
      kind: "state",
      context: this.#thought ? getContextAfter(this.#thought) : this.#path.context,
      ids,
      actions: ids,
      logprobs: this.#logprobs,
      end: "stop",
      tokens: ids.length,
    };
  }

  #finishSpan(span: Span): ReplyEvent[] {
    this.segments.push(createSegment(span, this.#text ?? ""));
    this.#ids = [];
    this.#text = undefined;
    if (span.kind === "thought") {
      this.#streams.thought = new TextStream(this.model.tokenizer);
      this.#thought = span;
      this.rounds.push({ thought: span, state: undefined });
      return [];
    }
    const thought = this.#thought;
    const { round, erase } = this.#path;
    if (thought) this.rounds.pop();
    this.rounds.push({ thought, state: span });
    this.#path = commit(this.#path, span);
    return thought && erase ? [{ type: "erasure", round, tokens: thought.tokens }] : [];
  }
}
