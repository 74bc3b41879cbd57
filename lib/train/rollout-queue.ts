import { computeMean } from "../algorithms/hsco.js";
import type { RolloutGroup } from "../algorithms/objective.js";
import { encodeDemonstration } from "../algorithms/sft.js";
import type { Metrics } from "../algorithms/training-sample.js";
import { deriveSeed, Random } from "../common/random.js";
import type { Engine } from "../engine/engine.js";
import type { Grader, Problem } from "../rewards/types.js";
import { encodePrompt } from "../rollout/prompt.js";
import { RoundSampler } from "../rollout/sampler.js";
import type { RunInputs } from "./inputs.js";

/** Reshuffles `rows` for each epoch. A batch depends only on `seed`, `label` and the step. */
class DataOrder {
  #epoch = -1;
  #order: number[] = [];

  constructor(
    readonly rows: readonly Problem[],
    readonly seed: number,
    readonly label: string,
  ) {}

  /** `step` is 1-based. */
  getBatch(step: number, batchSize: number): Problem[] {
    return Array.from({ length: this.rows.length > 0 ? batchSize : 0 }, (_, index) => {
      const offset = (step - 1) * batchSize + index;
      const epoch = Math.floor(offset / this.rows.length);
      if (epoch !== this.#epoch) {
        this.#epoch = epoch;
        this.#order = new Random(this.seed, this.label, epoch).toShuffled([...this.rows.keys()]);
      }
      return this.rows[this.#order[offset % this.rows.length]];
    });
  }
}

function computeMetrics(groups: readonly (RolloutGroup & { advantages: number[] })[]): Metrics {
  const names = Object.keys(groups[0].metricValues);
  const grades = groups.flatMap((group) => group.grades);
  const advantages = groups.flatMap((group) => group.advantages);
  return {
    ...Object.fromEntries(
      names.map((name) => [name, computeMean(groups.flatMap((group) => group.metricValues[name]))]),
    ),
    nonzero_advantages: computeMean(advantages.map((advantage) => +(advantage !== 0))),
    unscored: grades.filter(({ score }) => score === null).length,
    reward_timeouts: grades.filter(({ timedOut }) => timedOut).length,
  };
}

/** Produces each step's training batch, which depends only on the step, seed and weights. */
export class RolloutQueue {
  readonly #problemOrder: DataOrder;
  readonly #replayOrder: DataOrder;

  constructor(
    readonly engine: Engine,
    readonly inputs: RunInputs,
    readonly grader: Grader | undefined,
  ) {
    this.#problemOrder = new DataOrder(inputs.problems, inputs.options.seed, "problems");
    this.#replayOrder = new DataOrder(inputs.replay, inputs.options.seed, "replay");
  }

  /** Returns this rank's samples, with replay samples last, and the metrics of all ranks. */
  async collectBatch(step: number, progress: number, signal?: AbortSignal) {
    const { engine, grader } = this;
    const { ranks, model } = engine;
    const { objective, options, settings } = this.inputs;
    const problems = this.#problemOrder.getBatch(step, options.batch_size);
    const batch = ranks.getLocalShard([...problems.entries()]);
    // Encode every prompt first, so that request order does not depend on tokenizer latency.
    const prompts = await Promise.all(batch.map(([, problem]) => encodePrompt(model, problem)));
    const tasks = batch.map(([index, problem], localIndex) => ({
      problem,
      sampler: new RoundSampler(engine, settings, prompts[localIndex], { priority: index, signal }),
      grader,
      seed: deriveSeed(options.seed, "rollout", step, index),
      groupId: `${step}/${index}`,
      step,
      progress,
    }));
    const replayProblems = ranks.getLocalShard(
      this.#replayOrder.getBatch(step, options.replay_size),
    );
    const [groups, replaySamples] = await Promise.all([
      Promise.all(tasks.map((task) => objective.sampleGroup(task))),
      Promise.all(replayProblems.map((problem) => encodeDemonstration(model, problem, "replay"))),
    ]);
    const groupSamples = groups.map((group) => objective.computeAdvantages(group));
    const samples = [...groupSamples, ...replaySamples].flat();
    if (!objective.samplesRollouts) return { samples, metrics: {} };

    // Ranks exchange only the inputs of the metrics, not token ids.
    const summaries = groups.map(({ metricValues, grades }, index) => {
      const advantages = groupSamples[index].map(({ advantage }) => advantage);
      return { metricValues, grades, advantages };
    });
    return { samples, metrics: computeMetrics((await ranks.allGatherObject(summaries)).flat()) };
  }
}
