import type { LossSpec } from "../addon/types.js";
import type { PolicyLossOptions } from "../algorithms/objective.js";
import type { Metrics, TrainingSample } from "../algorithms/training-sample.js";
import { CerlError } from "../common/errors.js";
import type { Engine } from "../engine/engine.js";
import { type MicroBatch, packSequences, type TrainingSequence } from "../engine/pack.js";
import { computePassMetrics, runPass, scoreReference } from "../engine/passes.js";
import type { LossOptions, OptimizerOptions } from "../options/train.js";
import { createTrainerState } from "./run-state.js";

interface PolicyTrainerOptions extends Omit<LossOptions, keyof PolicyLossOptions> {
  loss: LossSpec;
  /** The sampling temperature of the policy samples. */
  temperature: number;
  /** False disables prefix sharing in packed batches, to benchmark its effect. */
  sharePrefixes?: boolean;
}

/** `weight` scales each token's loss. If `supervised`, `logprobs` come from the forward pass. */
export interface WeightedSample extends TrainingSample {
  weight: number;
}

const MAX_CONSECUTIVE_SKIPS = 3;

/** Updates an engine's weights. Each rank passes its local samples. */
export class PolicyTrainer {
  constructor(
    readonly engine: Engine,
    readonly options: PolicyTrainerOptions & OptimizerOptions,
    readonly counts = createTrainerState().counts,
  ) {}

  /** `clip_share` is from the last iteration, and the other loss metrics from the first. */
  async trainStep(
    samples: readonly TrainingSample[],
    learningRate: number,
  ): Promise<{ samples: WeightedSample[]; metrics: Metrics }> {
    const { ranks } = this.engine;
    const { sequences, tokens } = await this.#createSequences(samples);
    const batches = packSequences(sequences, this.engine.plan, this.options.sharePrefixes);
    const localRowCount = batches.reduce((sum, { batch }) => sum + batch.tokens.length, 0);
    const rowCount = await ranks.allReduceSum(localRowCount);
    const policySamples = samples.filter(({ supervised }) => !supervised);
    const policySampleCount = await ranks.allReduceSum(policySamples.length);
    const beta = policySampleCount > 0 ? this.options.loss.beta : 0;
    if (beta > 0) await scoreReference(this.engine, batches);

    const runIteration = () =>
      this.#runIteration(sequences, batches, beta, learningRate, rowCount > 0);
    const firstResult = await runIteration();
    let lastResult = firstResult;
    for (let iteration = 1; iteration < this.options.num_iterations; iteration++) {
      lastResult = await runIteration();
    }
    return {
      samples: samples.map((sample, index) => ({
        ...sample,
        logprobs: sample.supervised ? firstResult.logprobs[index] : sample.logprobs,
        weight: sequences[index].weight,
      })),
      metrics: {
        loss: firstResult.loss,
        grad_norm: firstResult.norm,
        learning_rate: learningRate,
        kl: beta > 0 ? firstResult.kl : null,
        entropy: firstResult.entropy,
        clip_share: lastResult.clipShare,
        logprob_gap: firstResult.logprobGap,
        logprob_gap_max: firstResult.maxLogprobGap,
        trained_tokens: tokens,
        packed_tokens: rowCount,
        skipped_updates: this.counts.skipped,
      },
    };
  }

  /** Tokens have equal weight across segments and ranks. `replay_weight` scales replay tokens. */
  async #createSequences(samples: readonly TrainingSample[]) {
    const { loss, temperature, loss_denominator, replay_weight } = this.options;
    const nonReplaySamples = samples.filter((sample) => sample.kind !== "replay");
    const countTokens = (subset: readonly TrainingSample[]): Promise<number> => {
      const logprobs = subset.flatMap((sample) => sample.logprobs);
      return this.engine.ranks.allReduceSum(logprobs.filter((logprob) => logprob !== null).length);
    };
    const tokens = await countTokens(nonReplaySamples);
    const scale = 1 / (loss_denominator ?? (tokens || (await countTokens(samples)) || 1));
    const sequences = samples.map(({ kind, context, ids, logprobs, supervised, advantage }) => ({
      context,
      ids,
      // With zero advantage and no KL term the gradient is 0, so the tokens are masked.
      logprobs: supervised || advantage !== 0 || loss.beta > 0 ? logprobs : [],
      supervised,
      temperature: supervised ? 1 : temperature,
      weight: kind === "replay" ? replay_weight * scale : scale,
      advantage,
    }));
    return { sequences, tokens };
  }

  async #runIteration(
    sequences: readonly TrainingSequence[],
    batches: readonly MicroBatch[],
    beta: number,
    learningRate: number,
    hasTokens: boolean,
  ) {
    const loss = { ...this.options.loss, beta };
    try {
      const result = await runPass(this.engine, sequences, batches, "gradient", loss);
      if (!hasTokens) return { ...result, norm: 0 };
      const norm = await this.engine.computeGradientNorm();
      await (Number.isFinite(norm) ? this.#stepOptimizer(norm, learningRate) : this.#skipUpdate());
      const metrics = computePassMetrics(await this.engine.ranks.allGatherObject(result.sums));
      return { ...result, ...metrics, norm };
    } catch (error) {
      // A partial gradient must not accumulate into the next step.
      await this.engine.clearGradients().catch(() => undefined);
      throw error;
    }
  }

  async #stepOptimizer(norm: number, learningRate: number): Promise<void> {
    const { adam_beta1, adam_beta2, adam_epsilon, weight_decay, max_grad_norm } = this.options;
    const step = this.counts.updates + 1;
    await this.engine.stepOptimizer({
      gradientScale: max_grad_norm > 0 && norm > max_grad_norm ? max_grad_norm / norm : 1,
      beta1: adam_beta1,
      beta2: adam_beta2,
      stepSize: learningRate / (1 - adam_beta1 ** step),
      rootCorrection2: 1 / Math.sqrt(1 - adam_beta2 ** step),
      epsilon: adam_epsilon,
      decay: learningRate * weight_decay,
    });
    this.counts.updates = step;
    this.counts.skippedInARow = 0;
  }

  async #skipUpdate(): Promise<void> {
    await this.engine.clearGradients();
    this.counts.skipped++;
    if (++this.counts.skippedInARow < MAX_CONSECUTIVE_SKIPS) return;
    throw new CerlError(
      `The gradient was not finite in ${MAX_CONSECUTIVE_SKIPS} consecutive updates. The updates ` +
        "were skipped. Reduce learning_rate, or check the model's weights.",
    );
  }
}
