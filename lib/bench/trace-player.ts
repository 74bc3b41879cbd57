import { type Context, extendContext, getSegments } from "../engine/context.js";
import type { ModelRunner } from "../engine/model-runner.js";
import type { SampleRequest } from "../engine/request.js";
import { Scheduler, type SchedulerLimits } from "../engine/scheduler.js";
import type { Segment } from "../engine/segment-tree.js";
import { createRequest } from "./workloads.js";

/** The model's sample at one position, before the trace's token replaces it. */
export interface SampledToken {
  id: number;
  logprob: number;
}

/** The token `ids` to force-decode after `context`. */
export interface ForcedSequence {
  context: Context;
  ids: readonly number[];
}

/**
 * Decodes fixed tokens, one per step and at the full cost of sampling, so that several policies
 * can run one trace. Each player has a separate scheduler and page range.
 */
export class TracePlayer {
  readonly #scheduler: Scheduler;

  constructor(
    readonly runner: ModelRunner,
    limits: SchedulerLimits,
    readonly firstPage: number,
    readonly signal?: AbortSignal,
  ) {
    this.#scheduler = new Scheduler({ ...limits, maxIdlePages: limits.pages });
    for (let pageIndex = 0; pageIndex < firstPage; pageIndex++)
      this.#scheduler.tree.pool.allocate();
  }

  get peakPages(): number {
    return this.#scheduler.tree.pool.peak - this.firstPage;
  }

  get prefillTokens(): number {
    return this.#scheduler.counts.prefillTokens;
  }

  /**
   * Prefills each context's uncached tokens, then decodes and caches `ids`. Returns the sample
   * before each id and after the last, so empty `ids` yield a prefill and one sample.
   */
  async play(sequences: readonly ForcedSequence[]): Promise<SampledToken[][]> {
    const pending = new Map<SampleRequest, { ids: readonly number[]; samples: SampledToken[] }>();
    for (const [rowIndex, { context, ids }] of sequences.entries()) {
      const request: SampleRequest = {
        ...createRequest(context, ids.length + 1, rowIndex),
        getCachedTokenIds: () => ids,
        // Streaming limits a batch to one step, so that each token can be replaced.
        onToken: () => undefined,
      };
      pending.set(request, { ids, samples: [] });
      void this.#scheduler.addRequest(request);
    }

    for (let step = this.#scheduler.schedule(); step; step = this.#scheduler.schedule()) {
      this.signal?.throwIfAborted();
      const output = await this.runner.executeModel(step);
      for (const [index, { sequence }] of step.sampledSequences.entries()) {
        const tokenIds = output.sampledTokenIds[index];
        const forcedSequence = pending.get(sequence.request);
        if (!forcedSequence || tokenIds.length === 0) continue;
        forcedSequence.samples.push({ id: tokenIds[0], logprob: output.logprobs[index][0] });
        tokenIds[0] = forcedSequence.ids[sequence.ids.length] ?? tokenIds[0];
      }
      this.#scheduler.updateFromOutput(step, output);
    }
    return [...pending.values()].map(({ samples }) => samples);
  }

  /** Frees the context's last segment and its descendants, as the engine's `erase` does. */
  erase(context: Context): void {
    this.#scheduler.tree.erase(context);
  }

  clear(): void {
    this.#scheduler.tree.clear();
  }

  /**
   * Frees a thought and reparents its state to `context`, with the stale keys and values that
   * attended to the thought, at their old positions. This is not erasure.
   */
  evictKeepingState(context: Context, thought: readonly number[]): void {
    const thoughtContext = extendContext(context, thought);
    const parent = this.#findLastSegment(context);
    const evictedSegment = this.#findLastSegment(thoughtContext);
    const states = [...(evictedSegment.children?.values() ?? [])];
    evictedSegment.children?.clear();
    for (const state of states) {
      state.parent = parent;
      parent.children?.set(state.key, state);
    }
    this.erase(thoughtContext);
  }

  /** The traces share no page, so no segment of the tree has been split. */
  #findLastSegment(context: Context): Segment {
    let segment = this.#scheduler.tree.root;
    for (const ids of getSegments(context)) {
      const children = [...(segment.children?.values() ?? [])];
      const child = children.find((candidate) => candidate.ids[0] === ids[0]);
      if (!child) throw new Error("A segment of the trace was evicted from the cache.");
      segment = child;
    }
    return segment;
  }
}
