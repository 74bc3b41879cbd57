import { deriveSeed, type Seed } from "../common/random.js";
import type { Context } from "../engine/context.js";
import type { Engine } from "../engine/engine.js";
import type { Sample, SampleRequest } from "../engine/request.js";
import { countSuffixOverlap } from "./overlap.js";
import { getTerminatorIds, getThinkTagIds, type Prompt, type ThinkTagIds } from "./prompt.js";
import type { RoundSettings } from "./settings.js";
import {
  commit,
  commitStateText,
  continues,
  getContextAfter,
  getFinishReason,
  type Path,
  type Round,
  type Span,
  type SpanKind,
  type Trace,
} from "./trace.js";
import { endTurn } from "./turns.js";

export interface SamplerContext {
  /** A lower value runs first. Use the problem index, so problems finish before memory is full. */
  priority?: number;
  /** Overrides the tags and the model's stop tokens. If empty, every span reaches its limit. */
  stopTokenIds?: readonly number[];
  signal?: AbortSignal | undefined;
  onToken?: ((kind: SpanKind, id: number, logprob: number) => void) | undefined;
  /** Called by `sampleRound` when a thought or state ends. */
  onSpan?: (span: Span) => void;
  /** The maximum total number of sampled tokens, for a sampler that samples one path. */
  maxTokens?: number | undefined;
  /** The forced prefix of the state of round 1. */
  statePrefixIds?: readonly number[] | undefined;
  /** Whether an environment may call the engine. */
  reentrant?: boolean;
}

type SpanRequest = Pick<SampleRequest, "context" | "forced" | "maxTokens" | "getCachedTokenIds">;

/** `deriveSeed` labels per span kind. Paths with the same seed use the same random numbers. */
const SEED_LABELS = { thought: 0, state: 1 };

/** A tool call that exceeds `maxStateTokens` by this many tokens is malformed. */
const MAX_CALL_TOKENS = 4096;

/** Samples the rounds of one problem. */
export class RoundSampler {
  readonly #tagIds: ThinkTagIds | undefined;
  readonly #stopTokenIds: readonly number[];
  #tokenBudget: number;

  constructor(
    readonly engine: Engine,
    readonly settings: RoundSettings,
    readonly prompt: Prompt,
    readonly executionContext: SamplerContext = {},
  ) {
    this.#tagIds = getThinkTagIds(engine.model);
    this.#stopTokenIds = executionContext.stopTokenIds ?? getTerminatorIds(engine.model);
    this.#tokenBudget = executionContext.maxTokens ?? Infinity;
  }

  start(erase: boolean): Path {
    const { context, environment } = this.prompt;
    const path = { context, round: 1, erase };
    return environment ? { ...path, episode: { environment, states: [] } } : path;
  }

  /** Returns the skip path: this round commits only the tool calls of a `state` that ends a turn. */
  skipRound(path: Path, state?: Span): Path {
    return commitStateText(path, this.settings.skipStates[path.round - 1], state);
  }

  /** The thought's KV stays cached until `erase`. */
  async thought(path: Path, seed: Seed): Promise<Span> {
    const { context, thoughtPrefixIds: prefixIds = this.prompt.thoughtPrefixIds } = path;
    const parseSpan = (sample: Sample): Span => this.#parseThought(context, prefixIds, sample);
    const sample = await this.#sampleSpan("thought", path, seed, {
      context,
      forced: prefixIds,
      maxTokens: this.settings.maxThoughtTokens,
      getCachedTokenIds: (sample) => parseSpan(sample).ids,
    });
    return parseSpan(sample);
  }

  /** If `path.erase` is set, the state's KV is not cached, since it attended to the thought. */
  async state(path: Path, thought: Span | undefined, seed: Seed): Promise<Span> {
    const context = thought ? getContextAfter(thought) : path.context;
    const scaffold = thought?.end === "cap" ? this.settings.scaffold : undefined;
    const isLastRound = path.round === this.settings.maxRounds;
    const isInterim = !!scaffold && !isLastRound;
    const parseSpan = (sample: Sample): Span => this.#parseState(context, sample, isInterim);
    const firstPrefixIds = path.round === 1 ? this.executionContext.statePrefixIds : undefined;
    const scaffoldIds = isLastRound ? scaffold?.answerPrefixIds : scaffold?.statePrefixIds;
    const request: SpanRequest = {
      context,
      forced: firstPrefixIds ?? scaffoldIds ?? [],
      maxTokens: this.settings.maxStateTokens,
      getCachedTokenIds: (sample) => (path.erase && thought ? undefined : parseSpan(sample).ids),
    };
    const sample = await this.#sampleSpan("state", path, seed, request);
    let state = parseSpan(sample);
    if (state.end === "cap" && this.prompt.hasTools && (await this.#hasToolCall(state))) {
      const callRequest = { ...request, forced: sample.ids, maxTokens: MAX_CALL_TOKENS };
      const extended = await this.#sampleSpan("state", path, deriveSeed(seed, "call"), callRequest);
      const logprobs = [...sample.logprobs, ...extended.logprobs.slice(sample.ids.length)];
      state = parseSpan({ ...extended, logprobs });
      if (state.end === "cap") state.end = "malformed";
    }
    const { episode } = path;
    if (!episode || state.end !== "stop") return state;
    const { engine, prompt } = this;
    const { signal, reentrant } = this.executionContext;
    const runTurn = (): Promise<Span> => endTurn(engine.model, prompt, episode, state, signal);
    return engine.waitFor(reentrant ? engine.runReentrant(runTurn) : runTurn(), signal);
  }

  erase(thought: Span): void {
    this.engine.erase(getContextAfter(thought));
  }

  async sampleRound(path: Path, seed: Seed): Promise<Round> {
    const hasThought = this.#tagIds && path.thoughtPrefixIds?.length !== 0;
    const thought = hasThought ? await this.thought(path, seed) : undefined;
    if (thought) this.executionContext.onSpan?.(thought);
    try {
      if (thought && !continues(thought)) return { thought, state: undefined };
      const state = await this.state(path, thought, seed);
      this.executionContext.onSpan?.(state);
      return { thought, state };
    } finally {
      if (thought && path.erase) this.erase(thought);
    }
  }

  /** Samples rounds until the answer or through `lastRound`. `paths[i]` precedes `rounds[i]`. */
  async follow(
    startPath: Path,
    seed: Seed,
    lastRound = this.settings.maxRounds,
  ): Promise<Trace & { paths: Path[] }> {
    const rounds: Round[] = [];
    const paths = [startPath];
    for (let path = startPath; path.round <= lastRound; paths.push(path)) {
      const round = await this.sampleRound(path, seed);
      rounds.push(round);
      if (!round.state || !continues(round.state) || !(this.#tagIds || round.state.turn)) {
        return { rounds, finish: getFinishReason(round), paths };
      }
      path = commit(path, round.state);
    }
    return { rounds, finish: "rounds", paths };
  }

  /**
   * Samples an erased prefix and returns the branch point before `round`, with the preceding
   * rounds. A prefix that finishes earlier branches at its last round.
   */
  async samplePrefix(round: number, seed: Seed): Promise<{ path: Path; rounds: Round[] }> {
    const { rounds, paths } = await this.follow(this.start(true), seed, round - 1);
    return { path: paths[paths.length - 1], rounds: rounds.slice(0, paths.length - 1) };
  }

  /** Whether `state` contains a tool call opener, or ends with a prefix of one. */
  async #hasToolCall(state: Span): Promise<boolean> {
    const { tokenizer, chat } = this.engine.model;
    const text = await this.engine.waitFor(tokenizer.decode(state.ids));
    const { callPrefix } = chat.toolFormat;
    return text.includes(callPrefix) || countSuffixOverlap(text, callPrefix) > 0;
  }

  #sampleSpan(kind: SpanKind, path: Path, seed: Seed, request: SpanRequest): Promise<Sample> {
    const { priority = 0, signal, onToken } = this.executionContext;
    const sample = this.engine.sample({
      ...request,
      maxTokens: Math.min(request.maxTokens, this.#tokenBudget),
      stopTokenIds: this.#stopTokenIds,
      sampling: this.settings.sampling,
      seed: deriveSeed(seed, path.round, SEED_LABELS[kind]),
      priority,
      signal,
      onToken: onToken && ((id, logprob) => onToken(kind, id, logprob)),
    });
    if (this.#tokenBudget === Infinity) return sample;
    return sample.then((result): Sample => {
      this.#tokenBudget -= result.ids.length - request.forced.length;
      // An exhausted token budget ends the rollout like a full context.
      const isExhausted = this.#tokenBudget === 0 && result.finish === "length";
      return isExhausted ? { ...result, finish: "context" } : result;
    });
  }

  #parseThought(context: Context, prefixIds: readonly number[], sample: Sample): Span {
    const { ids, logprobs, finish } = sample;
    const tokens = ids.length - prefixIds.length;
    const span = { kind: "thought", context, ids, actions: ids, logprobs, tokens } as const;
    if (finish === "length" && this.#tagIds) {
      const closedIds = [...ids, this.#tagIds.endThink];
      return {
        ...span,
        ids: closedIds,
        actions: closedIds,
        logprobs: [...logprobs, null],
        end: "cap",
      };
    }
    if (finish !== "stop") return { ...span, end: "context" };
    const end = ids.at(-1) === this.#tagIds?.endThink ? "tag" : "malformed";
    return { ...span, end, tokens: tokens - 1 };
  }

  /** With `isInterim`, the scaffold forced this state, so a stop token ends only the round. */
  #parseState(context: Context, { ids, logprobs, finish }: Sample, isInterim: boolean): Span {
    const tokens = finish === "stop" ? ids.length - 1 : ids.length;
    const span = { kind: "state", context, ids, actions: ids, logprobs, tokens } as const;
    if (finish !== "stop") return { ...span, end: finish === "length" ? "cap" : "context" };
    if (ids.at(-1) === this.#tagIds?.endThink) return { ...span, end: "malformed" };
    const endsRound = isInterim || ids.at(-1) === this.#tagIds?.think;
    return endsRound ? { ...span, ids: ids.slice(0, -1), end: "tag" } : { ...span, end: "stop" };
  }
}
