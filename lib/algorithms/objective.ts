import assert from "node:assert";
import type { LossSpec } from "../addon/types.js";
import type { Seed } from "../common/random.js";
import type { LossOptions } from "../options/train.js";
import { gradeTrace } from "../rewards/grade-trace.js";
import type { Grade, Grader, Problem } from "../rewards/types.js";
import type { RoundSampler } from "../rollout/sampler.js";
import type { Trace } from "../rollout/trace.js";
import type { TrainingSample } from "./training-sample.js";

/** One problem in one training step. */
export interface RolloutTask {
  problem: Problem;
  sampler: RoundSampler;
  /** Required if the objective sets `samplesRollouts`. */
  grader?: Grader;
  seed: Seed;
  /** Unique within the run. The prefix of each resulting sample's `group`. */
  groupId: string;
  /** 1-based. */
  step: number;
  /** The fraction of the run completed before `step`. */
  progress: number;
}

/** Each objective extends this with the input of its `computeAdvantages`. */
export interface RolloutGroup {
  /** By metric name, the values to average over the step's problems. Null values are ignored. */
  metricValues: Record<string, readonly (number | null)[]>;
  /** One per rollout that contributes to a reward, including unscored rollouts. */
  grades: Grade[];
}

/** A training method. The training loop depends on this interface, never on `options.method`. */
export interface Objective<Group extends RolloutGroup = RolloutGroup> {
  /** `loss.beta > 0` requires reference weights. */
  readonly loss: LossSpec;
  /** False if it trains on demonstrations, and so uses no grader, replay or token budget. */
  readonly samplesRollouts: boolean;
  /** True if any rollout retains its thoughts. Determines the KV cache requirement. */
  readonly samplesFullPath?: boolean;
  readonly requiresThinkTags?: boolean;
  /** The last round that can be trained. Defaults to `maxRounds`. */
  readonly maxTrainedRound?: number;
  /** True if sampling depends on `task.progress`, and therefore on the run's length. */
  readonly hasProgressCurriculum?: boolean;
  sampleGroup(task: RolloutTask): Promise<Group>;
  /** A pure function. Returns the samples in training order. */
  computeAdvantages(group: Group): TrainingSample[];
}

export type PolicyLossOptions = Pick<LossOptions, "beta" | "epsilon" | "epsilon_high">;

export function createPolicyLoss({ beta, epsilon, epsilon_high }: PolicyLossOptions): LossSpec {
  return { epsilonLow: epsilon, epsilonHigh: epsilon_high ?? epsilon, beta };
}

export function gradeRollout({ grader, ...task }: RolloutTask, trace: Trace): Promise<Grade> {
  assert(grader, "gradeRollout: task.grader is required when samplesRollouts is true");
  return gradeTrace({ ...task, grader }, trace);
}

/** Calls `callback` concurrently for each index in [0, count). */
export function mapRange<T>(count: number, callback: (index: number) => Promise<T>): Promise<T[]> {
  return Promise.all(Array.from({ length: count }, (_, index) => callback(index)));
}
