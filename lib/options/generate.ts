import { z } from "zod";
import { dataOptions } from "./data.js";
import { modelOptions, seedOptions } from "./engine.js";
import { eraseOptions, roundOptions, samplingOptions } from "./rollout.js";

const { skip_state, ...roundLimits } = roundOptions;

export const replyOptions = {
  ...seedOptions,
  ...samplingOptions,
  ...roundLimits,
  ...eraseOptions,
};

export const generateOptions = {
  ...modelOptions,
  prompt: z.string().optional().describe("Single user message; replaces data"),
  ...dataOptions,
  data: dataOptions.data.optional().meta({ path: true }).describe("Prompts, as for train"),
  ...replyOptions,
};
