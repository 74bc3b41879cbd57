import type { SpanKind } from "../rollout/trace.js";
import type { OutputChunk } from "./transcript.js";

/** Tokens sampled within this interval are coalesced, to reduce decode calls and writes. */
const MIN_READ_INTERVAL_MS = 40;

/** Buffers sampler output until the consumer reads it, so that sampling never blocks. */
export class OutputQueue {
  #chunks: OutputChunk[] = [];
  #notifyReader: (() => void) | undefined;
  #lastReadMs = -Infinity;
  #isClosed = false;

  /** If `coalesce` is true, consecutive tokens are merged into one chunk. */
  constructor(readonly coalesce: boolean) {}

  addToken(kind: SpanKind, id: number, logprob: number): void {
    const lastChunk = this.#chunks.at(-1);
    if (this.coalesce && lastChunk && !("end" in lastChunk)) {
      lastChunk.ids.push(id);
      lastChunk.logprobs.push(logprob);
    } else {
      this.#chunks.push({ kind, ids: [id], logprobs: [logprob] });
    }
    const elapsedMs = performance.now() - this.#lastReadMs;
    if (!this.coalesce || elapsedMs >= MIN_READ_INTERVAL_MS) this.#notifyReader?.();
  }

  add(chunk: OutputChunk): void {
    this.#chunks.push(chunk);
    this.#notifyReader?.();
  }

  close(): void {
    this.#isClosed = true;
    this.#notifyReader?.();
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<OutputChunk> {
    while (this.#chunks.length > 0 || !this.#isClosed) {
      if (this.#chunks.length === 0) {
        const { promise, resolve } = Promise.withResolvers<void>();
        this.#notifyReader = resolve;
        await promise;
      }
      this.#lastReadMs = performance.now();
      yield* this.#chunks.splice(0);
    }
  }
}
