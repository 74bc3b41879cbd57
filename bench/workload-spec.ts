// The workloads and systems of a peer comparison.

export const WORKLOAD_NAMES = ["group", "single", "prefill", "train"] as const;

export type WorkloadSpec =
  | { kind: "decode"; samples: number; promptTokens: number; newTokens: number }
  | { kind: "prefill"; promptTokens: number }
  | { kind: "train"; sequences: number; tokens: number };

/** A longer prompt takes minutes to prefill, so a warm-up truncates it to this length. */
const MAX_WARM_UP_TOKENS = 1024;

export function createWarmUp<Spec extends WorkloadSpec>(spec: Spec): Spec {
  if (spec.kind === "train") return spec;
  return { ...spec, promptTokens: Math.min(spec.promptTokens, MAX_WARM_UP_TOKENS) };
}

export interface Candidate {
  name: string;
  /** Of a peer's settings, the one with the best median is reported. */
  setting: string;
  /** Called once before the timed runs, unless `run` includes its own warm-up. */
  warmUp?: () => Promise<unknown>;
  /** One timed run, in tokens per second. */
  run(): Promise<number>;
}

/** A system with a model loaded. It has no candidates for an unsupported workload. */
export interface System {
  listCandidates(spec: WorkloadSpec): Candidate[];
  close(): Promise<void>;
}

export function describeWorkload(spec: WorkloadSpec): string {
  switch (spec.kind) {
    case "decode":
      return `Decode ${spec.samples} x ${spec.newTokens} after ${spec.promptTokens}`;
    case "prefill":
      return `Prefill ${spec.promptTokens}`;
    case "train":
      return `Forward and backward ${spec.sequences} x ${spec.tokens}`;
  }
}
