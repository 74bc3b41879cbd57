// Runs one batch of traces under each erasure policy.
import { CerlError } from "../common/errors.js";
import { type Context, EMPTY_CONTEXT, extendContext } from "../engine/context.js";
import type { Engine } from "../engine/engine.js";
import { formatGib } from "../engine/memory-plan.js";
import { countPages } from "../engine/page-pool.js";
import { scoreSequences } from "../engine/passes.js";
import type { ErasurePolicy } from "../options/bench.js";
import { checkTokenCounts, createRandomIds, type RuntimeInfo } from "./benchmark-model.js";
import { type ForcedSequence, type SampledToken, TracePlayer } from "./trace-player.js";
import { computeMedian, measureSeconds, UNFILTERED_SAMPLING } from "./workloads.js";

export type Dimension = keyof TraceSizes;

export interface ErasureCase extends TraceSizes {
  /** The dimension that differs from the base case; null for the base case. */
  varies: Dimension | null;
  policies: PolicyResult[];
}

export interface ErasureBenchmark extends RuntimeInfo {
  cases: ErasureCase[];
}

export interface TraceSizes {
  prompt_tokens: number;
  thought_tokens: number;
  state_tokens: number;
  rounds: number;
  batch: number;
}

export interface PolicyResult {
  policy: ErasurePolicy;
  seconds: number;
  /** Counts thought and state tokens. */
  tokens_per_second: number;
  /** The median time from the batch's last state tokens to the next sampled tokens. */
  erasure_seconds: number;
  /** For `exact`: `erasure_seconds` divided by the time to prefill only the states. */
  erasure_over_prefill: number | null;
  recomputed_tokens: number;
  peak_kv_bytes: number;
  /** Mean and maximum absolute error against an uncached pass over the policy's context. */
  logprob_error: number;
  max_logprob_error: number;
}

interface Trace {
  prompt: number[];
  rounds: { thought: number[]; state: number[] }[];
}

/** The number of log-probabilities checked, at the start of the first trace's last thought. */
const CHECKED_TOKEN_COUNT = 32;

/** `firstId` differs between traces and between thought and state, so no KV page is shared. */
function createTrace(tokenizerSize: number, sizes: TraceSizes, rowIndex: number): Trace {
  const createSegment = (firstId: number, tokenCount: number, roundIndex: number): number[] => [
    firstId,
    ...createRandomIds(tokenizerSize, tokenCount - 1, "trace", rowIndex, roundIndex, firstId),
  ];
  return {
    prompt: createSegment(rowIndex, sizes.prompt_tokens, -1),
    rounds: Array.from({ length: sizes.rounds }, (_, roundIndex) => ({
      thought: createSegment(0, sizes.thought_tokens, roundIndex),
      state: createSegment(1, sizes.state_tokens, roundIndex),
    })),
  };
}

/** The page count that avoids preemption, including the scheduler's spare page per row. */
function countRequiredPages(sizes: TraceSizes, policy: ErasurePolicy): number {
  const thoughts = policy === "keep" ? sizes.rounds : 1;
  const pathPageCount =
    countPages(sizes.prompt_tokens) +
    thoughts * countPages(sizes.thought_tokens) +
    sizes.rounds * countPages(sizes.state_tokens);
  return sizes.batch * (pathPageCount + 2);
}

export function checkCase(
  engine: Engine,
  sizes: TraceSizes,
  policies: readonly ErasurePolicy[],
): void {
  const { prompt_tokens, thought_tokens, state_tokens, rounds, batch } = sizes;
  const thoughts = policies.includes("keep") || policies.includes("stale") ? rounds : 1;
  const pathLength = prompt_tokens + thoughts * thought_tokens + rounds * state_tokens + 1;
  const tokenCount = batch * (prompt_tokens + rounds * (thought_tokens + state_tokens));
  checkTokenCounts(engine.model, pathLength, tokenCount);
  if (batch > engine.tokenizerSize) {
    throw new CerlError(
      `batch is ${batch}; the limit is the vocabulary size, ${engine.tokenizerSize}.`,
    );
  }
  const { pages, pageBytes } = engine.plan;
  let requiredPageCount = 0;
  for (const policy of policies) requiredPageCount += countRequiredPages(sizes, policy);
  if (requiredPageCount <= pages) return;
  throw new CerlError(
    `The policies together require ${formatGib(requiredPageCount * pageBytes)} of KV cache, and ` +
      `the pool has ${formatGib(pages * pageBytes)}. Reduce the sizes or policies, or increase ` +
      "memory_gb.",
  );
}

class PolicyRun {
  /** The context of each trace's next round. */
  #contexts: Context[];
  seconds = 0;
  recomputedTokens = 0;
  readonly erasureSeconds: number[] = [];
  readonly prefillRatios: number[] = [];
  lastThought: ForcedSequence = { context: EMPTY_CONTEXT, ids: [] };
  lastThoughtSamples: SampledToken[] = [];

  constructor(
    readonly policy: ErasurePolicy,
    readonly player: TracePlayer,
    readonly traces: readonly Trace[],
  ) {
    this.#contexts = traces.map(({ prompt }) => extendContext(EMPTY_CONTEXT, prompt));
  }

  async runRound(roundIndex: number): Promise<void> {
    const rounds = this.traces.map((trace) => trace.rounds[roundIndex]);
    const thoughts = rounds.map(({ thought }, rowIndex) => ({
      context: this.#contexts[rowIndex],
      ids: thought,
    }));
    const states = thoughts.map(({ context, ids }, rowIndex) => ({
      context: extendContext(context, ids),
      ids: rounds[rowIndex].state,
    }));
    this.lastThought = thoughts[0];
    this.seconds += await measureSeconds(async () => {
      [this.lastThoughtSamples] = await this.player.play(thoughts);
      await this.player.play(states);
    });
    if (roundIndex + 1 === this.traces[0].rounds.length) return;

    const initialPrefillTokens = this.player.prefillTokens;
    const seconds = await measureSeconds(() => {
      this.#contexts = this.#commitStates(thoughts, states);
      return this.#sampleFirstTokens();
    });
    this.seconds += seconds;
    this.erasureSeconds.push(seconds);
    this.recomputedTokens += this.player.prefillTokens - initialPrefillTokens;
    if (this.policy !== "exact") return;
    for (const context of this.#contexts) this.player.erase(context);
    this.prefillRatios.push(seconds / (await measureSeconds(() => this.#sampleFirstTokens())));
  }

  /** Frees the policy's pages. Uncached tokens of the returned contexts are prefilled lazily. */
  #commitStates(thoughts: readonly ForcedSequence[], states: readonly ForcedSequence[]): Context[] {
    if (this.policy === "keep")
      return states.map(({ context, ids }) => extendContext(context, ids));
    if (this.policy === "reprefill") this.player.clear();
    return thoughts.map(({ context, ids }, rowIndex) => {
      if (this.policy === "exact") this.player.erase(states[rowIndex].context);
      if (this.policy === "stale") this.player.evictKeepingState(context, ids);
      return extendContext(context, states[rowIndex].ids);
    });
  }

  #sampleFirstTokens(): Promise<unknown> {
    return this.player.play(this.#contexts.map((context) => ({ context, ids: [] })));
  }
}

async function computeLogprobErrors(engine: Engine, run: PolicyRun): Promise<number[]> {
  const { context, ids } = run.lastThought;
  const samples = run.lastThoughtSamples.slice(0, CHECKED_TOKEN_COUNT);
  const sequences = samples.map(({ id }, index) => ({
    context: extendContext(context, ids.slice(0, index)),
    ids: [id],
  }));
  const expectedLogprobs = await scoreSequences(engine, sequences, UNFILTERED_SAMPLING.temperature);
  return samples.map(({ logprob }, index) => Math.abs(logprob - expectedLogprobs[index][0]));
}

/** Interleaves the policies by round, so that drift in the machine's speed affects all equally. */
export async function runCase(
  engine: Engine,
  sizes: TraceSizes,
  policies: readonly ErasurePolicy[],
  { signal, onRound }: { signal?: AbortSignal | undefined; onRound?: () => void } = {},
): Promise<PolicyResult[]> {
  const traces = Array.from({ length: sizes.batch }, (_, rowIndex) =>
    createTrace(engine.tokenizerSize, sizes, rowIndex),
  );
  const runs = await engine.withKvCache(async (runner, limits) => {
    let pages = 0;
    const runs = policies.map((policy) => {
      const firstPageIndex = pages;
      pages += countRequiredPages(sizes, policy);
      const player = new TracePlayer(runner, { ...limits, pages }, firstPageIndex, signal);
      return new PolicyRun(policy, player, traces);
    });
    for (let roundIndex = 0; roundIndex < sizes.rounds; roundIndex++) {
      for (const run of runs) {
        await run.runRound(roundIndex);
        onRound?.();
      }
    }
    return runs;
  });

  const tokenCount = sizes.batch * sizes.rounds * (sizes.thought_tokens + sizes.state_tokens);
  const results: PolicyResult[] = [];
  for (const run of runs) {
    const errors = await computeLogprobErrors(engine, run);
    results.push({
      policy: run.policy,
      seconds: run.seconds,
      tokens_per_second: tokenCount / run.seconds,
      erasure_seconds: computeMedian(run.erasureSeconds),
      erasure_over_prefill: run.prefillRatios.length > 0 ? computeMedian(run.prefillRatios) : null,
      recomputed_tokens: run.recomputedTokens,
      peak_kv_bytes: run.player.peakPages * engine.plan.pageBytes,
      logprob_error: errors.reduce((sum, error) => sum + error, 0) / errors.length,
      max_logprob_error: Math.max(...errors),
    });
  }
  return results;
}
