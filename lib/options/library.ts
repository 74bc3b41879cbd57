import { z } from "zod";
import { dataOptions } from "./data.js";
import { modelOptions, offloadOptions } from "./engine.js";
import { replyOptions } from "./generate.js";
import { loraOptions } from "./lora.js";
import { positiveCount } from "./parse.js";
import { roundOptions } from "./rollout.js";
import { lossOptions, optimizerOptions } from "./train.js";

const MAX_STOP_STRINGS = 16;
const MAX_STOP_LENGTH = 256;

const maxTokensOptions = {
  max_tokens: positiveCount
    .optional()
    .describe("Maximum tokens per reply, including thoughts (round limits only)"),
};

export const loadOptions = {
  ...modelOptions,
  system_prompt: dataOptions.system_prompt,
  ...replyOptions,
  ...maxTokensOptions,
};

export const toolsSchema = z.array(
  z.union([
    z.string(),
    z.object({
      name: z.string().min(1),
      description: z.string().optional(),
      parameters: z.custom<object>((value) => typeof value === "object").optional(),
    }),
  ]),
);

const signal = z.instanceof(AbortSignal).optional();

/** Per-request options. Omitted options default to the values passed to `loadModel`. */
export const requestOptions = {
  ...replyOptions,
  ...maxTokensOptions,
  stop: z
    .array(z.string().min(1).max(MAX_STOP_LENGTH))
    .max(MAX_STOP_STRINGS)
    .readonly()
    .default([]),
  tools: toolsSchema.readonly().default([]),
  tool_choice: z
    .union([z.enum(["auto", "required"]), z.object({ name: z.string().min(1) })])
    .default("auto"),
  signal,
};

const { lr_scheduler_type, lr_decay_share, warmup_steps, ...updateOptions } = optimizerOptions;

export const trainerOptions = {
  ...loadOptions,
  ...offloadOptions,
  ...loraOptions,
  ...roundOptions,
  ...lossOptions,
  ...updateOptions,
};

const isEnvironment = (value: unknown): boolean =>
  ["respond", "fork"].every((method) => typeof Object(value)[method] === "function");

/** Per-call options of `Trainer` methods. */
export const rolloutOptions = {
  environment: z.custom(isEnvironment, "Expected the methods respond and fork").optional(),
  signal,
};
export const stepOptions = { learning_rate: updateOptions.learning_rate, signal };
