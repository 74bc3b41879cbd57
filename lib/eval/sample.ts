import { z } from "zod";

/** The rollout paths defined in the paper. */
export const PATHS = ["full", "erased", "skip"] as const;
export type PathName = (typeof PATHS)[number];

const countSchema = z.int().min(0);

/** Text without think tags. `state` is null if the thought failed. */
const roundSchema = z.object({ thought: z.string(), state: z.string().nullable() });

/** The continuation of one path. `rounds` is empty if the rollout ended at the branch. */
const pathResultSchema = z.object({
  rounds: z.array(roundSchema),
  thought_tokens: countSchema,
  state_tokens: countSchema,
  finish: z.enum(["stop", "rounds", "malformed", "context"]),
  /** Null if the reward function returned no score or timed out. */
  score: z.number().min(0).max(1).nullable(),
  extracted: z.string().nullable(),
  timed_out: z.boolean(),
});

/** A line of samples.jsonl: one sampled thought and state, and every path from it. */
export const sampleSchema = z.object({
  /** Zero-based indices. */
  problem: countSchema,
  sample: countSchema,
  origin: z.string(),
  prompt: z.string(),
  answer: z.string().nullable(),
  /** The rounds before the branch, whose thoughts are erased on every path. */
  prefix: z.array(roundSchema),
  branch: roundSchema.extend({
    round: countSchema,
    thought_tokens: countSchema,
    state_tokens: countSchema,
    /** The number of token n-grams in the state, and of those that also occur in the thought. */
    state_ngrams: countSchema,
    shared_ngrams: countSchema,
    skip_state: z.string(),
  }),
  full: pathResultSchema,
  erased: pathResultSchema,
  /** Absent if the branch is in the last allowed round. */
  skip: pathResultSchema.optional(),
  /** Audit paths. The `_independent` paths use a separate seed. */
  full_independent: pathResultSchema.optional(),
  erased_independent: pathResultSchema.optional(),
  swapped: pathResultSchema.optional(),
});

export type RoundText = z.output<typeof roundSchema>;
export type PathResult = z.output<typeof pathResultSchema>;
export type EvalSample = z.output<typeof sampleSchema>;

/** True if no round was sampled after the branch, so the erasure had no effect. */
export function isFinishedAtBranch(sample: EvalSample): boolean {
  return sample.erased.rounds.length === 0;
}
