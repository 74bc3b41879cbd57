import { z } from "zod";
import { standardizeRewards } from "../algorithms/hsco.js";
import { createPolicyLoss } from "../algorithms/objective.js";
import { encodeDemonstration } from "../algorithms/sft.js";
import {
  createPolicySamples,
  type Metrics,
  type TrainingSample,
} from "../algorithms/training-sample.js";
import { CerlError } from "../common/errors.js";
import { parseWithSchema } from "../common/json.js";
import type { ExecutionContext } from "../common/progress.js";
import { deriveSeed, type Seed } from "../common/random.js";
import { roundsSchema } from "../data/problem.js";
import { Engine } from "../engine/engine.js";
import { WorkQueue } from "../engine/work-queue.js";
import { openModel } from "../models/open.js";
import { writeModel } from "../models/save.js";
import { rolloutOptions, stepOptions, trainerOptions } from "../options/library.js";
import { isLoraEnabled } from "../options/lora.js";
import { type OptionsInput, type ParsedOptions, parseOptions } from "../options/parse.js";
import { LORA_LEARNING_RATES, optimizerOptions } from "../options/train.js";
import type { DemonstrationRound } from "../rewards/types.js";
import type { Environment } from "../rollout/environment.js";
import { addThinkTags, encodePrompt } from "../rollout/prompt.js";
import { RoundSampler } from "../rollout/sampler.js";
import {
  applySystemPrompt,
  createRoundSettings,
  type RoundSettings,
  recordOptions,
} from "../rollout/settings.js";
import { decodeAnswer, getSpans, type Span, type Trace } from "../rollout/trace.js";
import { configureAdapter } from "../train/lora.js";
import { PolicyTrainer } from "../train/policy-trainer.js";
import { Model } from "./model.js";
import { RequestFactory } from "./request-factory.js";
import { toMessages } from "./start.js";
import type { ChatInput } from "./types.js";

export type TrainerOptions = OptionsInput<typeof trainerOptions>;
type ParsedTrainerOptions = ParsedOptions<typeof trainerOptions>;

export interface RolloutOptions {
  environment?: Environment;
  signal?: AbortSignal;
}

export interface Rollout extends Trace {
  /** The thoughts and states in order, each with its sampling context. */
  spans: Span[];
  /** The text of the last state. Undefined if the rollout is unfinished or malformed. */
  answer: string | undefined;
  /** The environment at the end of the episode. */
  environment: Environment | undefined;
}

/** Spans that share one advantage. A null `advantage` excludes them from the loss. */
export interface Reinforcement {
  spans: readonly Span[];
  advantage: number | null;
}

/** A supervised training example. */
export interface Example {
  prompt: ChatInput;
  rounds: readonly DemonstrationRound[];
  /** Provides the tool definitions for the prompt. */
  environment?: Environment;
}

export interface StepOptions {
  learning_rate?: number;
  signal?: AbortSignal;
}

const exampleSchema = z.object({ rounds: roundsSchema.min(1) });
const reinforcementSchema = z.object({
  spans: z.array(z.custom<Span>((span) => "actions" in Object(span), "Expected a sampled span")),
  advantage: z.number().nullable(),
});

/** Computes GRPO advantages by standardizing one group's rewards. A null reward maps to null. */
export function advantages(rewards: readonly (number | null)[]): (number | null)[] {
  const index = rewards.findIndex((reward) => reward !== null && !Number.isFinite(reward));
  if (index >= 0) throw new CerlError(`Rewards must be finite or null, got ${rewards[index]}.`);
  return standardizeRewards(rewards).map(({ advantage }) => advantage);
}

/** A model with an optimizer, for custom training loops. */
export class Trainer extends Model {
  readonly #requestFactory: RequestFactory;
  readonly #options: ParsedTrainerOptions;
  readonly #settings: RoundSettings;
  readonly #policyTrainer: PolicyTrainer;
  /** Serializes `step` and `save`, so that neither observes a partial update. */
  readonly #workQueue = new WorkQueue();

  /** Use `loadTrainer`. */
  constructor(engine: Engine, options: ParsedTrainerOptions, settings: RoundSettings) {
    const requestFactory = new RequestFactory(engine, options);
    super(requestFactory);
    this.#requestFactory = requestFactory;
    this.#options = options;
    this.#settings = settings;
    const defaults = parseOptions(optimizerOptions, {});
    const loss = createPolicyLoss(options);
    this.#policyTrainer = new PolicyTrainer(engine, { ...defaults, ...options, loss });
  }

  /** Samples `count` complete rollouts of `prompt` under the training token limits. */
  async rollout(
    prompt: ChatInput,
    count: number,
    options: RolloutOptions = {},
  ): Promise<Rollout[]> {
    if (!(Number.isInteger(count) && count >= 1)) {
      throw new CerlError(`rollout: count must be an integer >= 1, got ${count}.`);
    }
    const seed = this.nextSeed();
    const sampler = await this.sampler(prompt, options);
    const initialPath = sampler.start(this.#options.erase === "exact");
    const sampleRollout = async (_: unknown, index: number): Promise<Rollout> => {
      const { rounds, finish } = await sampler.follow(initialPath, deriveSeed(seed, index));
      const spans = getSpans(rounds);
      const answer = await decodeAnswer(sampler.engine.model, { rounds, finish });
      const { environment } = spans.findLast((span) => span.environment) ?? options;
      return { rounds, finish, spans, answer, environment };
    };
    const rollouts = Array.from({ length: count }, sampleRollout);
    // Wait for all rollouts to settle, so that none is still running when an error is thrown.
    await Promise.allSettled(rollouts);
    return Promise.all(rollouts);
  }

  /** Creates a sampler of individual thoughts, states and continuations, for custom trees. */
  async sampler(prompt: ChatInput, options: RolloutOptions = {}): Promise<RoundSampler> {
    parseOptions(rolloutOptions, options);
    const { environment, signal } = options;
    const { engine } = this.#requestFactory;
    const input = { messages: toMessages(prompt), environment };
    // `waitFor` keeps the order of requests in a batch independent of tokenizer latency.
    const encodedPrompt = await engine.waitFor(encodePrompt(engine.model, input));
    return new RoundSampler(engine, this.#settings, encodedPrompt, { signal, reentrant: true });
  }

  /** Returns a seed for one sampler call. Paths with the same seed share their sampling noise. */
  nextSeed(): Seed {
    return this.#requestFactory.nextSeed();
  }

  /** Runs one update: GRPO's clipped loss for reinforcements, cross-entropy for examples. */
  step(batch: readonly (Reinforcement | Example)[], options: StepOptions = {}): Promise<Metrics> {
    return this.#workQueue.add(async () => {
      const learning_rate = options.learning_rate ?? this.#options.learning_rate;
      const parsedOptions = parseOptions(stepOptions, { ...options, learning_rate });
      parseWithSchema(z.array(z.object({})), batch, "The batch");
      const samples = (await Promise.all(batch.map(this.#createSamples, this))).flat();
      options.signal?.throwIfAborted();
      return (await this.#policyTrainer.trainStep(samples, parsedOptions.learning_rate)).metrics;
    });
  }

  /** Writes the model or adapter weights to `directory`, without the optimizer state. */
  save(directory: string): Promise<void> {
    const { engine } = this.#requestFactory;
    const { model, dtype } = engine;
    return this.#workQueue.add(() =>
      writeModel(directory, model, { tensors: engine.getTensors("weights"), dtype }),
    );
  }

  async #createSamples(item: Reinforcement | Example, index: number): Promise<TrainingSample[]> {
    const sourceLocation = `Item ${index} of the batch`;
    if ("prompt" in item) {
      const { rounds } = parseWithSchema(exampleSchema, item, sourceLocation);
      const { environment } = item;
      const example = { sourceLocation, messages: toMessages(item.prompt), rounds, environment };
      return encodeDemonstration(this.#requestFactory.engine.model, example, "sft");
    }
    const { spans, advantage } = parseWithSchema(reinforcementSchema, item, sourceLocation);
    if (this.#options.temperature === 0) {
      throw new CerlError("Reinforcement requires temperature > 0, got 0: all samples are equal.");
    }
    return spans.flatMap((span) =>
      createPolicySamples(span, sourceLocation, { reward: null, advantage }),
    );
  }
}

/** Adds `<think>` and `</think>` tokens if missing. The model must learn them from examples. */
export async function loadTrainer(
  rawOptions: TrainerOptions,
  executionContext: ExecutionContext = {},
): Promise<Trainer> {
  const options = parseOptions(trainerOptions, rawOptions);
  if (isLoraEnabled(options)) {
    options.learning_rate = rawOptions.learning_rate ?? LORA_LEARNING_RATES.grpo;
  }
  const sourceModel = await openModel(options.model, executionContext);
  const taggedModel = await addThinkTags(sourceModel);
  const adaptedModel = await configureAdapter(sourceModel, taggedModel, options, executionContext);
  const model = applySystemPrompt(recordOptions(adaptedModel, options), options);
  const settings = await createRoundSettings(model, options, "always");
  const requirements = { optimizer: true, reference: options.beta > 0, offload: options.offload };
  const engine = await Engine.open(model, options, requirements, executionContext);
  return new Trainer(engine, options, settings);
}
