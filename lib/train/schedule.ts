import type { OptimizerOptions, TrainOptions } from "../options/train.js";
import type { TrainerState } from "./run-state.js";

/** A run ends when it reaches either limit. Either may be Infinity. */
export interface Budget {
  steps: number;
  sampledTokens: number;
}

export function computeBudget(
  options: TrainOptions,
  rowCount: number,
  maxTokenCount?: number,
): Budget {
  const epochStepCount = Math.ceil((options.num_train_epochs * rowCount) / options.batch_size);
  const steps = options.max_steps ?? (maxTokenCount ? Infinity : epochStepCount);
  return { steps, sampledTokens: maxTokenCount ?? Infinity };
}

/** The fraction of `budget` used. At least 1 when the run is complete. */
export function computeProgress({ step, sampledTokens }: TrainerState, budget: Budget): number {
  return Math.max(step / budget.steps, sampledTokens / budget.sampledTokens);
}

/** `step` is 1-based. `progress` is the fraction of the run completed before it. */
export function computeLearningRate(options: OptimizerOptions, step: number, progress: number) {
  const warmupFactor = Math.min(1, step / Math.max(1, options.warmup_steps));
  const linear = Math.min(1, (1 - progress) / options.lr_decay_share);
  const decayFactors = { constant: 1, linear, cosine: (1 - Math.cos(Math.PI * linear)) / 2 };
  return options.learning_rate * warmupFactor * decayFactors[options.lr_scheduler_type];
}
