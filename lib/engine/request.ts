import type { Seed } from "../common/random.js";
import type { Context } from "./context.js";

export interface SamplingParams {
  /** 0 selects the most likely token. */
  temperature: number;
  /** 0 disables top-k filtering. */
  topK: number;
  topP: number;
}

export interface Sample {
  /** The forced ids, then the sampled ids, including the stop token. */
  ids: number[];
  /** Null for a forced id. */
  logprobs: (number | null)[];
  /** Ended by a stop token, by `maxTokens`, or by the context length or KV cache capacity. */
  finish: "stop" | "length" | "context";
}

/** A request for one new segment under `context`. */
export interface SampleRequest {
  context: Context;
  /** The segment's initial token ids, which are not sampled. */
  forced: readonly number[];
  /** Counts sampled tokens only. Infinity samples until the context or the KV cache is full. */
  maxTokens: number;
  stopTokenIds: readonly number[];
  sampling: SamplingParams;
  seed: Seed;
  /** A lower value is scheduled first and preempted last. */
  priority: number;
  /** Returns the token ids under which the segment is cached. If none, its pages are freed. */
  getCachedTokenIds?: (sample: Sample) => readonly number[] | undefined;
  /** Called per sampled token. While a decoding request sets it, each batch has one step. */
  onToken?: ((id: number, logprob: number) => void) | undefined;
  signal?: AbortSignal | undefined;
}
