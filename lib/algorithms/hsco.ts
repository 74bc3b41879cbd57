/**
 * The CERL objective, as pure functions: Hierarchical State-Commitment Optimization.
 * Indices follow docs/method.md: thought i, state j, erased continuation k.
 */

/** An erased continuation, or a state that contains the final answer. */
export interface ContinuationResult {
  /** c: 1 if correct, 0 if incorrect, null if the reward function returned no score. */
  score: number | null;
  /** D: thought tokens after the branch. */
  laterThoughtTokens: number;
}

export interface StateResult {
  /** |A|: the state's token count. */
  tokens: number;
  continuations: readonly ContinuationResult[];
}

export interface ThoughtResult {
  /** Empty if the thought is malformed. */
  states: readonly StateResult[];
  /** D: thought tokens after the branch, in one full continuation. */
  fullThoughtTokens: number;
}

export interface RewardShape {
  rule: "default" | "paper";
  lengthPenalty: number;
  lengthScale: number;
  postponementPenalty: number;
  postponementScale: number;
  postponementReference: "full" | "shortest";
  failurePenalty: number;
}

/** Both fields are null for an unscored sample. */
export interface Credit {
  reward: number | null;
  advantage: number | null;
}

export interface ThoughtCredit extends Credit {
  states: Credit[];
}

const STD_EPSILON = 1e-4;

function clampToUnitInterval(value: number): number {
  return Math.min(1, Math.max(0, value));
}

/** Ignores null values. Returns null if all values are null. */
export function computeMean(values: readonly (number | null)[]): number | null {
  const nonNullValues = values.filter((value) => value !== null);
  if (nonNullValues.length === 0) return null;
  return nonNullValues.reduce((sum, value) => sum + value, 0) / nonNullValues.length;
}

/** GRPO advantages. Equal rewards yield exactly 0, regardless of rounding in their mean. */
export function standardizeRewards(rewards: readonly (number | null)[]): Credit[] {
  const nonNullValues = rewards.filter((reward) => reward !== null);
  const areEqual = nonNullValues.every((reward) => reward === nonNullValues[0]);
  const baseline = areEqual ? nonNullValues[0] : (computeMean(nonNullValues) ?? 0);
  const std = Math.sqrt(computeMean(nonNullValues.map((reward) => (reward - baseline) ** 2)) ?? 0);
  return rewards.map((reward) => ({
    reward,
    advantage: reward === null ? null : (reward - baseline) / (std + STD_EPSILON),
  }));
}

/** `penalty` applies only to a success. A `score` in (0, 1) interpolates linearly. */
export function computeShapedReward(
  score: number | null,
  penalty: number,
  failurePenalty: number,
): number | null {
  return score === null ? null : score * (1 - penalty) - (1 - score) * failurePenalty;
}

/** In [0, 1]: relative to `lengthScale`, or min-max normalized over the sibling states. */
function computeLengthCost(state: StateResult, thought: ThoughtResult, shape: RewardShape) {
  if (shape.rule === "default") return clampToUnitInterval(state.tokens / shape.lengthScale);
  const lengths = thought.states.map((sibling) => sibling.tokens);
  const minLength = Math.min(...lengths);
  return (state.tokens - minLength) / Math.max(1, Math.max(...lengths) - minLength);
}

/** r(i, j), for each state of thought i. `referenceTokens` is D_ref(i). */
function computeStateRewards(
  thought: ThoughtResult,
  referenceTokens: number,
  shape: RewardShape,
): (number | null)[] {
  return thought.states.map((state) => {
    const lengthCost = shape.lengthPenalty * computeLengthCost(state, thought, shape);
    return computeMean(
      state.continuations.map(({ score, laterThoughtTokens }) => {
        const postponement = (laterThoughtTokens - referenceTokens) / shape.postponementScale;
        const penalty = lengthCost + shape.postponementPenalty * clampToUnitInterval(postponement);
        return computeShapedReward(score, penalty, shape.failurePenalty);
      }),
    );
  });
}

/** R(i): the reward of thought i, given the `rewards` of its states. */
function computeThoughtReward(
  thought: ThoughtResult,
  rewards: readonly (number | null)[],
  shape: RewardShape,
): number | null {
  if (thought.states.length === 0) return 0 - shape.failurePenalty;
  if (shape.rule === "default") return computeMean(rewards);
  const scores = thought.states.map((state) => state.continuations.map(({ score }) => score));
  return computeMean(scores.map(computeMean));
}

/** Standardizes state rewards within each thought, and thought rewards within the problem. */
export function assignCredit(
  thoughts: readonly ThoughtResult[],
  shape: RewardShape,
): ThoughtCredit[] {
  const minCorrectTokens = thoughts
    .flatMap((thought) => thought.states.flatMap((state) => state.continuations))
    .filter(({ score }) => score === 1)
    .reduce((min, { laterThoughtTokens }) => Math.min(min, laterThoughtTokens), Infinity);
  const isFull = shape.postponementReference === "full";
  const rewards = thoughts.map((thought) =>
    computeStateRewards(thought, isFull ? thought.fullThoughtTokens : minCorrectTokens, shape),
  );
  const totals = thoughts.map((thought, i) => computeThoughtReward(thought, rewards[i], shape));
  const stateCredits = rewards.map(standardizeRewards);
  return standardizeRewards(totals).map((credit, i) => ({ ...credit, states: stateCredits[i] }));
}
