import { PAGE_TOKENS } from "../addon/types.js";
import { CerlError, EngineError } from "../common/errors.js";
import type { AttentionLimits } from "./attention-plan.js";
import {
  BatchPlanner,
  countTokensAfter,
  type RunningSequence,
  type SchedulerOutput,
  type Sequence,
} from "./batch-planner.js";
import { getSegments } from "./context.js";
import type { ModelRunnerOutput } from "./model-runner.js";
import { countPages, PagePool } from "./page-pool.js";
import type { Sample, SampleRequest } from "./request.js";
import { SegmentTree } from "./segment-tree.js";

export interface SchedulerLimits {
  pages: number;
  maxIdlePages: number;
  /** The token budget per step. Must exceed `maxNumSeqs`. */
  maxNumBatchedTokens: number;
  maxNumSeqs: number;
  contextLength: number;
  attention: AttentionLimits;
}

/** The maximum number of decode steps per `executeModel` call. */
const MAX_DECODE_STEPS = 16;

/** Continuous batching over token ids and page indices, independent of the addon. */
export class Scheduler {
  readonly tree: SegmentTree;
  /** Both queues are ordered by priority, then by arrival. */
  #waiting: Sequence[] = [];
  #running: RunningSequence[] = [];
  readonly counts = { sampledTokens: 0, prefillTokens: 0, preemptions: 0 };

  constructor(readonly limits: SchedulerLimits) {
    this.tree = new SegmentTree(new PagePool(limits.pages), limits.maxIdlePages);
  }

  get hasUnfinishedRequests(): boolean {
    return this.#waiting.length + this.#running.length > 0;
  }

  get signals(): Set<AbortSignal> {
    const sequences = [...this.#waiting, ...this.#running.map(({ sequence }) => sequence)];
    return new Set(sequences.flatMap(({ request }) => request.signal ?? []));
  }

  /** Throws synchronously if `request` has no input tokens or exceeds the KV cache. */
  addRequest(request: SampleRequest): Promise<Sample> {
    const { promise, resolve, reject } = Promise.withResolvers<Sample>();
    const ids = [...request.forced];
    const maxLength = this.#computeMaxLength(request);
    const sequence = { request, ids, logprobs: ids.map(() => null), maxLength, resolve, reject };
    const index = this.#waiting.findLastIndex((seq) => seq.request.priority <= request.priority);
    if (maxLength <= ids.length) resolve(createSample(sequence));
    else this.#waiting.splice(index + 1, 0, sequence);
    return promise;
  }

  #computeMaxLength({ context, forced, maxTokens }: SampleRequest): number {
    if (context.length + forced.length === 0) throw new CerlError("The prompt is empty.");
    const { pages, contextLength } = this.limits;
    const contextPageCount = getSegments(context).reduce(
      (sum, ids) => sum + countPages(ids.length),
      0,
    );
    const freeSlotCount = (pages - contextPageCount) * PAGE_TOKENS;
    const limit = Math.min(forced.length + maxTokens, contextLength - context.length);
    const minLength = Number.isFinite(maxTokens) ? limit : Math.min(limit, forced.length + 1);
    if (minLength > Math.max(freeSlotCount, 0) && limit > forced.length) {
      throw new CerlError(
        `${context.length} context tokens and ${minLength} new tokens exceed the KV cache of ` +
          `${pages * PAGE_TOKENS} tokens. Reduce the token limits or increase memory_gb.`,
      );
    }
    return Math.min(limit, Math.max(freeSlotCount, forced.length));
  }

  /** Returns the next batch. Pass its output to `updateFromOutput` before scheduling another. */
  schedule(): SchedulerOutput | undefined {
    this.#removeAbortedSequences();
    this.#reserveDecodeSlots();
    this.#admitWaitingSequences();
    if (this.#running.length === 0) return undefined;

    const { maxNumBatchedTokens, attention } = this.limits;
    const planner = new BatchPlanner(this.tree.root, this.#running, maxNumBatchedTokens);
    const isStreaming = planner.decodes.some(({ sequence }) => sequence.request.onToken);
    const reserveSteps = (running: RunningSequence): boolean =>
      this.tree.reservePages(running.segment, countTokensAfter(running, MAX_DECODE_STEPS));
    const isMultiStep = planner.isDecodeOnly && !isStreaming && planner.decodes.every(reserveSteps);
    return planner.buildBatch(isMultiStep ? MAX_DECODE_STEPS : 1, attention);
  }

  #removeAbortedSequences(): void {
    const rejectIfAborted = ({ request, reject }: Sequence): boolean => {
      if (request.signal?.aborted) reject(request.signal.reason);
      return request.signal?.aborted ?? false;
    };
    this.#waiting = this.#waiting.filter((sequence) => !rejectIfAborted(sequence));
    this.#running = this.#running.filter(({ sequence, segment }) => {
      if (!rejectIfAborted(sequence)) return true;
      this.tree.close(segment);
      return false;
    });
  }

  /** Reserves one KV slot per running sequence. Preempts by priority when no page is available. */
  #reserveDecodeSlots(): void {
    for (let index = 0; index < this.#running.length;) {
      const { segment } = this.#running[index];
      if (this.tree.reservePages(segment, segment.ids.length)) index++;
      else this.#preemptLastSequence();
    }
  }

  #preemptLastSequence(): void {
    const runningSequence = this.#running.pop();
    if (!runningSequence) return;
    this.counts.preemptions++;
    this.tree.close(runningSequence.segment);
    const { priority } = runningSequence.sequence.request;
    const index = this.#waiting.findLastIndex(({ request }) => request.priority < priority);
    this.#waiting.splice(index + 1, 0, runningSequence.sequence);
  }

  #admitWaitingSequences(): void {
    let admittedCount = 0;
    for (const sequence of this.#waiting) {
      if (this.#running.length === this.limits.maxNumSeqs) break;
      const { context, priority } = sequence.request;
      // Without one spare page per running sequence, `sequence` would soon be preempted.
      const segment = this.tree.open(context, sequence.ids, this.#running.length);
      if (!segment) break;
      const index = this.#running.findLastIndex((seq) => seq.sequence.request.priority <= priority);
      this.#running.splice(index + 1, 0, { sequence, segment });
      admittedCount++;
    }
    this.#waiting.splice(0, admittedCount);
  }

  /** Appends the sampled tokens and resolves the requests that finished. */
  updateFromOutput(batch: SchedulerOutput, output: ModelRunnerOutput): void {
    for (const { segment, tokens } of batch.prefills) {
      segment.numComputedTokens += tokens;
      this.counts.prefillTokens += tokens;
    }
    const finished = new Set<RunningSequence>();
    for (const [index, runningSequence] of batch.sampledSequences.entries()) {
      const { ids, logprobs, request, maxLength } = runningSequence.sequence;
      for (const [stepIndex, tokenId] of output.sampledTokenIds[index].entries()) {
        const logprob = output.logprobs[index][stepIndex];
        if (Number.isNaN(logprob)) {
          throw new EngineError("Cannot sample: the logits are not finite. Check the weights.");
        }
        ids.push(tokenId);
        logprobs.push(logprob);
        this.counts.sampledTokens++;
        request.onToken?.(tokenId, logprob);
      }
      runningSequence.segment.numComputedTokens = ids.length - 1;
      const isStopped = request.stopTokenIds.includes(ids[ids.length - 1]);
      if (isStopped || ids.length === maxLength) finished.add(runningSequence);
    }

    if (finished.size > 0) this.#running = this.#running.filter((seq) => !finished.has(seq));
    for (const { sequence, segment } of finished) {
      const sample = createSample(sequence);
      this.tree.close(segment, sequence.request.getCachedTokenIds?.(sample));
      sequence.resolve(sample);
    }
  }

  /** Frees every page. Running sequences retain their token ids and are recomputed later. */
  preemptAll(): void {
    while (this.#running.length > 0) this.#preemptLastSequence();
    this.tree.clear();
  }

  rejectAll(error: unknown): void {
    this.preemptAll();
    for (const sequence of this.#waiting.splice(0)) sequence.reject(error);
  }
}

function createSample({ request, ids, logprobs }: Sequence): Sample {
  const sampledCount = ids.length - request.forced.length;
  const isStopped = sampledCount > 0 && request.stopTokenIds.includes(ids[ids.length - 1]);
  if (isStopped) return { ids, logprobs, finish: "stop" };
  return { ids, logprobs, finish: sampledCount === request.maxTokens ? "length" : "context" };
}
