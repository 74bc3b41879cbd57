import { deriveSeed } from "../common/random.js";
import type { TrainOptions } from "../options/train.js";
import { countTokens, getSpans, type Span } from "../rollout/trace.js";
import { computeShapedReward, standardizeRewards } from "./hsco.js";
import type { Objective, PolicyLossOptions, RolloutGroup, RolloutTask } from "./objective.js";
import { createPolicyLoss, gradeRollout, mapRange } from "./objective.js";
import { createPolicySamples } from "./training-sample.js";

type RewardKey = "length_penalty" | "length_scale" | "failure_penalty";
type GrpoOptions = Pick<TrainOptions, "num_generations" | "erase" | RewardKey> & PolicyLossOptions;

interface GrpoGroup extends RolloutGroup {
  groupId: string;
  rollouts: { spans: Span[]; reward: number | null }[];
}

async function sampleGrpoGroup(task: RolloutTask, options: GrpoOptions): Promise<GrpoGroup> {
  const { sampler, seed, groupId } = task;
  const { maxThoughtTokens, maxStateTokens, maxRounds } = sampler.settings;
  const lengthScale = options.length_scale ?? maxRounds * (maxThoughtTokens + maxStateTokens);
  const shouldErase = options.erase === "exact";

  const rollouts = await mapRange(options.num_generations, async (index) => {
    const trace = await sampler.follow(sampler.start(shouldErase), deriveSeed(seed, index));
    const grade = await gradeRollout(task, trace);
    const thoughtTokens = countTokens(trace.rounds, "thought");
    const stateTokens = countTokens(trace.rounds, "state");
    const cost = options.length_penalty * Math.min(1, (thoughtTokens + stateTokens) / lengthScale);
    const reward = computeShapedReward(grade.score, cost, options.failure_penalty);
    return { ...trace, spans: getSpans(trace.rounds), grade, reward, thoughtTokens, stateTokens };
  });
  const metricValues = {
    reward: rollouts.map(({ reward }) => reward),
    [shouldErase ? "acc_erased" : "acc_full"]: rollouts.map(({ grade }) => grade.score),
    thought_tokens: rollouts.map((rollout) => rollout.thoughtTokens / rollout.rounds.length),
    state_tokens: rollouts.map((rollout) => rollout.stateTokens / rollout.rounds.length),
    finished_in_round_1: rollouts.map(
      ({ finish, rounds }) => +(finish === "stop" && rounds.length === 1),
    ),
    unfinished: rollouts.map(({ finish }) => +(finish === "rounds" || finish === "context")),
    malformed: rollouts.map(({ finish }) => +(finish === "malformed")),
  };
  return { groupId, rollouts, metricValues, grades: rollouts.map(({ grade }) => grade) };
}

/** Samples complete rollouts. Every span of a rollout receives that rollout's advantage. */
export function createGrpoObjective(options: GrpoOptions): Objective<GrpoGroup> {
  return {
    loss: createPolicyLoss(options),
    samplesRollouts: true,
    samplesFullPath: options.erase !== "exact",
    sampleGroup: (task) => sampleGrpoGroup(task, options),
    computeAdvantages({ groupId, rollouts }) {
      const credits = standardizeRewards(rollouts.map(({ reward }) => reward));
      return rollouts.flatMap(({ spans }, index) =>
        spans.flatMap((span) => createPolicySamples(span, groupId, credits[index])),
      );
    },
  };
}
