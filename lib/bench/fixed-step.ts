/** The step of `cerl train`, on random prompts and with every length fixed by a token limit. */

import { mapRange } from "../algorithms/objective.js";
import { createObjective } from "../algorithms/registry.js";
import type { Metrics } from "../algorithms/training-sample.js";
import { deriveSeed, Random, type Seed } from "../common/random.js";
import type { Engine } from "../engine/engine.js";
import { rewardOptions } from "../options/data.js";
import { parseOptions } from "../options/parse.js";
import { parseTrainOptions, type TrainOptions, type TrainOptionsInput } from "../options/train.js";
import { openGrader } from "../rewards/grader.js";
import type { Problem, RewardFunction } from "../rewards/types.js";
import { getThinkTagIds, type Prompt } from "../rollout/prompt.js";
import { RoundSampler, type SamplerContext } from "../rollout/sampler.js";
import type { RoundSettings } from "../rollout/settings.js";
import type { Path, Trace } from "../rollout/trace.js";
import { PolicyTrainer } from "../train/policy-trainer.js";
import { createRandomPrompt } from "./benchmark-model.js";
import { UNFILTERED_SAMPLING } from "./workloads.js";

export interface RoundLengths {
  thought: number;
  state: number;
}

export interface FixedStep {
  prompts: number;
  promptTokens: number;
  /** The lengths of the round at which CERL branches. */
  branch: RoundLengths;
  /** The lengths of a continuation's, or a GRPO rollout's, single round. */
  last: RoundLengths;
  /** The method and its group sizes. Omitted options use the training defaults. */
  options: Partial<TrainOptionsInput>;
  share?: boolean;
}

export interface StepResult {
  sampledTokens: number;
  /** From the last sampled token to the start of the update. */
  rewardSeconds: number;
  metrics: Metrics;
}

const PROBLEM: Problem = {
  sourceLocation: "the benchmark",
  messages: [],
  verifier: "exact",
  row: {},
};

/** Equal rewards have zero advantage, and the update skips such a group. */
const computeRandomReward: RewardFunction = ({ completion }) =>
  new Random(0, completion).nextFloat();

function createRoundSettings({ thought, state }: RoundLengths): RoundSettings {
  return {
    sampling: UNFILTERED_SAMPLING,
    maxThoughtTokens: thought,
    maxStateTokens: state,
    maxRounds: 1,
    skipStates: [],
    scaffold: undefined,
  };
}

class FixedSampler extends RoundSampler {
  readonly #lastRoundSampler: RoundSampler;
  /** The `performance.now()` at which the last sample ended. */
  endTimeMs = 0;

  constructor(engine: Engine, step: FixedStep, prompt: Prompt, samplerContext: SamplerContext) {
    const contextWithoutStopTokens = { ...samplerContext, stopTokenIds: [] };
    super(engine, createRoundSettings(step.branch), prompt, contextWithoutStopTokens);
    const settings = createRoundSettings(step.last);
    this.#lastRoundSampler = new RoundSampler(engine, settings, prompt, contextWithoutStopTokens);
  }

  /** Benchmark steps have no skip path. */
  override skipRound(path: Path): Path {
    return { ...path, round: Infinity };
  }

  /** Samples one round and sets `finish` to "stop", so that its state is graded. */
  override async follow(from: Path, seed: Seed, lastRound = 2): Promise<Trace & { paths: Path[] }> {
    const trace = await this.#lastRoundSampler.follow(from, seed, Math.min(from.round, lastRound));
    this.endTimeMs = performance.now();
    return { ...trace, finish: "stop" };
  }
}

export function parseStepOptions(options: FixedStep["options"]): TrainOptions {
  return parseTrainOptions({ ...options, model: "unused", data: "unused", output_dir: "unused" });
}

/** Each call samples, grades and updates once. */
export function createFixedStep(
  engine: Engine,
  step: FixedStep,
  signal?: AbortSignal,
): () => Promise<StepResult> {
  const options = parseStepOptions(step.options);
  const objective = createObjective(options);
  const trainerOptions = { ...options, loss: objective.loss, sharePrefixes: step.share ?? true };
  const policyTrainer = new PolicyTrainer(engine, trainerOptions);
  const tagIds = getThinkTagIds(engine.model);

  return async () => {
    const sampledBefore = engine.stats.sampledTokens;
    const rewards = { ...parseOptions(rewardOptions, {}), rewardFunction: computeRandomReward };
    const grader = await openGrader(rewards);
    const samplers = Array.from({ length: step.prompts }, (_, index) => {
      const context = createRandomPrompt(engine, step.promptTokens, index);
      const prompt = { context, thoughtPrefixIds: tagIds ? [tagIds.think] : [] };
      return new FixedSampler(engine, step, prompt, { priority: index, signal });
    });
    const groups = await mapRange(step.prompts, (index) => {
      const seed = deriveSeed(options.seed, policyTrainer.counts.updates, index);
      const sampler = samplers[index];
      const task = { problem: PROBLEM, sampler, grader, seed, groupId: `${index}` };
      return objective.sampleGroup({ ...task, step: 1, progress: 0 });
    }).finally(() => grader.close());
    const samples = groups.flatMap((group) => objective.computeAdvantages(group));
    const endTimeMs = Math.max(...samplers.map((sampler) => sampler.endTimeMs));
    const rewardSeconds = (performance.now() - endTimeMs) / 1000;

    const { metrics } = await policyTrainer.trainStep(samples, options.learning_rate);
    return { sampledTokens: engine.stats.sampledTokens - sampledBefore, rewardSeconds, metrics };
  };
}
