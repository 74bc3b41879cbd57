import { z } from "zod";
import { type ParsedOptions, positiveCount } from "./parse.js";

/** Minimum nonzero temperature and top_p. Dividing logits by a smaller value overflows float32. */
export const MIN_SAMPLING_VALUE = 1e-4;
const MAX_TEMPERATURE = 100;
const MAX_TOKENS = 2 ** 24;
const MAX_ROUNDS = 1000;

export const DEFAULT_TOKEN_LIMITS = {
  max_thought_tokens: 1024,
  max_state_tokens: 256,
  max_rounds: 8,
};
const { max_thought_tokens, max_state_tokens, max_rounds } = DEFAULT_TOKEN_LIMITS;

const tokenCountSchema = z.int().min(0).max(MAX_TOKENS);

export const samplingOptions = {
  temperature: z
    .number()
    .max(MAX_TEMPERATURE)
    .refine((value) => value === 0 || value >= MIN_SAMPLING_VALUE, "Expected 0, or at least 0.0001")
    .default(1)
    .describe("Sampling temperature; 0 is greedy"),
  top_k: tokenCountSchema.default(0).describe("Top-k cutoff; 0 disables"),
  top_p: z.number().min(MIN_SAMPLING_VALUE).max(1).default(1).describe("Top-p cutoff; 1 disables"),
};

/** Recorded in a checkpoint and used as its defaults. */
export const roundOptions = {
  max_thought_tokens: tokenCountSchema
    .optional()
    .describe(`Token limit per thought (as trained, or ${max_thought_tokens})`),
  max_state_tokens: positiveCount
    .max(MAX_TOKENS)
    .optional()
    .describe(
      `Token limit per state; then the next round starts (as trained, or ${max_state_tokens}; ` +
        "max_thought_tokens without think tags; unlimited in generate, serve and replies)",
    ),
  max_rounds: positiveCount
    .max(MAX_ROUNDS)
    .optional()
    .describe(`Round limit per rollout (as trained, or ${max_rounds})`),
  skip_state: z
    .string()
    .optional()
    .describe("Skip-path state; {round} is the round number (as trained, or empty)"),
};

export const eraseOptions = {
  erase: z
    .enum(["exact", "none"])
    .default("exact")
    .describe("Erase each thought from the context after its state"),
};

export const scaffoldOptions = {
  scaffold: z
    .enum(["auto", "on", "off"])
    .default("auto")
    .describe("Prompt for a state after a truncated thought; auto: stock thinking models"),
};

export type SamplingOptions = ParsedOptions<typeof samplingOptions>;
export type RoundOptions = ParsedOptions<typeof roundOptions>;
