import { z } from "zod";
import { dataOptions, rewardOptions } from "./data.js";
import { modelOptions, seedOptions } from "./engine.js";
import { optionalPath, type ParsedOptions, positiveCount, requiredPath } from "./parse.js";
import { roundOptions, samplingOptions } from "./rollout.js";

const MAX_ATTEMPTS = 256;

export const coldStartOptions = {
  source: z
    .enum(["auto", "solutions", "traces", "scaffold"])
    .default("auto")
    .describe("Source of rounds; auto tries traces, solutions, then scaffold"),
  num_attempts: positiveCount
    .max(MAX_ATTEMPTS)
    .default(4)
    .describe("Scaffolded rollouts per problem; the shortest correct one is used"),
};

export const prepareOptions = {
  ...modelOptions,
  ...dataOptions,
  output: requiredPath.describe("Output file"),
  output_long: optionalPath.describe(
    "Output file for the long-answer baseline, whose states repeat their thoughts",
  ),
  ...coldStartOptions,
  ...seedOptions,
  ...samplingOptions,
  ...roundOptions,
  ...rewardOptions,
};

export type PrepareOptions = ParsedOptions<typeof prepareOptions>;
