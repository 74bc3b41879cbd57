import { z } from "zod";
import { CerlError } from "../common/errors.js";
import { dataOptions, rewardOptions } from "./data.js";
import { modelOptions, seedOptions } from "./engine.js";
import { optionalPath, type ParsedOptions, positiveCount } from "./parse.js";
import { roundOptions, samplingOptions, scaffoldOptions } from "./rollout.js";

const MAX_SAMPLES = 1024;

export const protocolOptions = {
  num_samples: positiveCount
    .max(MAX_SAMPLES)
    .default(1)
    .describe("Thought and state samples per problem; the paper uses 8"),
  branch_round: positiveCount.default(1).describe("Round after which the paths branch"),
  margin: z
    .number()
    .min(0)
    .max(1)
    .default(0.05)
    .describe("Maximum ASG at which states count as sufficient"),
  audits: z
    .boolean()
    .default(true)
    .describe("Also measure the noise floor and swapped states; doubles the cost"),
};

export const evalOptions = {
  ...modelOptions,
  ...dataOptions,
  output_dir: optionalPath.describe("Directory for eval.json and samples.jsonl; enables resuming"),
  ...protocolOptions,
  ...seedOptions,
  ...samplingOptions,
  ...roundOptions,
  ...scaffoldOptions,
  ...rewardOptions,
};

export function checkBranchRound(maxRounds: number, branchRound: number): void {
  if (branchRound <= maxRounds) return;
  throw new CerlError(
    `branch_round is ${branchRound}, but a rollout has at most ${maxRounds} rounds. ` +
      "Reduce branch_round or increase max_rounds.",
  );
}

export type ProtocolOptions = ParsedOptions<typeof protocolOptions & typeof seedOptions>;
export type EvalOptions = ParsedOptions<typeof evalOptions>;
