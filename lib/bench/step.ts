import { CerlError } from "../common/errors.js";
import type { ExecutionContext } from "../common/progress.js";
import type { PrefillChunk, SchedulerOutput } from "../engine/batch-planner.js";
import type { Engine } from "../engine/engine.js";
import type { ModelSource } from "../models/types.js";
import { stepBenchOptions } from "../options/bench.js";
import { type OptionsInput, parseOptions } from "../options/parse.js";
import { addThinkTags } from "../rollout/prompt.js";
import { checkTokenCounts, mergeSizes, setUpBenchmark } from "./benchmark-model.js";
import {
  createFixedStep,
  type FixedStep,
  parseStepOptions,
  type StepResult,
} from "./fixed-step.js";
import { type Benchmark, type Measurement, runBenchmark } from "./measurement.js";
import type { MachineLimits, Roofline } from "./roofline.js";

export interface StepSizes {
  prompts: number;
  prompt_tokens: number;
  thoughts: number;
  thought_tokens: number;
  states: number;
  state_tokens: number;
  continuation_tokens: number;
}

export type StepKind = "reference" | "default";

/** A step's seconds by phase. The device is idle during the last three. */
export interface StepTime {
  decode: number;
  prefill: number;
  erasure: number;
  update: number;
  rewards: number;
  typescript: number;
  idle: number;
}

export interface StepMeasurement extends Measurement {
  time: StepTime;
  trained_tokens: number;
  /** Number of rows computed by the update. */
  packed_tokens: number;
  preemptions: number;
}

export type StepBenchmark = Benchmark<StepSizes, StepMeasurement>;

/** The reference step with its lengths divided by `scale`. */
export function createReferenceSizes(prompts: number, scale: number): StepSizes {
  const scaleLength = (tokenCount: number): number => Math.ceil(tokenCount / scale);
  return {
    prompts,
    prompt_tokens: scaleLength(256),
    thoughts: 4,
    thought_tokens: scaleLength(768),
    states: 4,
    state_tokens: scaleLength(96),
    continuation_tokens: scaleLength(512),
  };
}

const DEFAULT_SIZES = { cuda: createReferenceSizes(16, 1), cpu: createReferenceSizes(2, 8) };

/** Number of think tag tokens that delimit each thought. */
const TAG_TOKEN_COUNT = 2;

/**
 * The reference step continues every state on both paths and has no KL term. The default step
 * matches `cerl train`: one full continuation for each thought, and the reference weights' pass.
 */
export function createCerlStep(sizes: StepSizes, kind: StepKind): FixedStep {
  const { state_tokens: state, continuation_tokens: continuationLength } = sizes;
  if (continuationLength < state) {
    throw new CerlError(
      `A continuation ends with a state, so continuation_tokens must be at least ${state}, ` +
        `not ${continuationLength}.`,
    );
  }
  return {
    prompts: sizes.prompts,
    promptTokens: sizes.prompt_tokens,
    branch: { thought: sizes.thought_tokens, state },
    last: { thought: continuationLength - state, state },
    options: {
      method: "cerl",
      num_generations: sizes.thoughts,
      num_states: sizes.states,
      ...(kind === "reference" && { monitor_continuations: 1, beta: 0 }),
    },
  };
}

/** Counts each shared token once, regardless of the `share` option. */
function computeLimitSeconds(roofline: Roofline, sizes: StepSizes, kind: StepKind): number {
  const prompts = { count: sizes.prompts, tokens: sizes.prompt_tokens, context: 0 };
  const thoughts = {
    count: prompts.count * sizes.thoughts,
    tokens: sizes.thought_tokens,
    context: prompts.tokens,
  };
  const states = {
    count: thoughts.count * sizes.states,
    tokens: sizes.state_tokens,
    context: prompts.tokens + thoughts.tokens,
  };
  const fullPathCount = kind === "reference" ? states.count : thoughts.count;
  const count = states.count + fullPathCount;
  const continuations = {
    count,
    tokens: sizes.continuation_tokens,
    context: prompts.tokens + states.tokens + (thoughts.tokens * fullPathCount) / count,
  };
  const tree = [prompts, thoughts, states];
  const [promptRowCount, thoughtRowCount, stateRowCount] = tree.map(
    ({ count, tokens }) => count * tokens,
  );
  const targetCount = thoughtRowCount + stateRowCount;
  return (
    roofline.computeForwardSeconds([prompts], prompts.count) +
    roofline.computeDecodeSeconds(thoughts, promptRowCount) +
    roofline.computeDecodeSeconds(states, promptRowCount + thoughtRowCount) +
    roofline.computeForwardSeconds([{ ...states, context: prompts.tokens }], 0) +
    roofline.computeDecodeSeconds(
      continuations,
      promptRowCount + thoughtRowCount + count * states.tokens,
    ) +
    (kind === "default" ? roofline.computeForwardSeconds(tree, targetCount) : 0) +
    roofline.computeGradientSeconds(tree, targetCount) +
    roofline.computeOptimizerSeconds()
  );
}

/** Attributes rollout time to phases. A mixed batch is divided in proportion to its rows. */
class RolloutTimer {
  seconds = { decode: 0, prefill: 0, erasure: 0 };

  constructor(readonly sizes: StepSizes) {}

  add({ batch, prefills }: SchedulerOutput, seconds: number): void {
    this.seconds.decode += seconds;
    for (const chunk of prefills) {
      const chunkSeconds = (seconds * chunk.tokens) / batch.tokens.length;
      this.seconds.decode -= chunkSeconds;
      this.seconds[this.#classifyChunk(chunk)] += chunkSeconds;
    }
  }

  #classifyChunk({ segment, tokens }: PrefillChunk): keyof RolloutTimer["seconds"] {
    const { prompt_tokens, state_tokens } = this.sizes;
    if (segment.start < prompt_tokens) return "prefill";
    if (segment.start === prompt_tokens && segment.ids.length === state_tokens) return "erasure";
    // A chunk longer than a thought's last token and tag is a recomputation after preemption.
    return tokens > TAG_TOKEN_COUNT ? "prefill" : "decode";
  }
}

async function timeStep(engine: Engine, timer: RolloutTimer, runStep: () => Promise<StepResult>) {
  timer.seconds = { decode: 0, prefill: 0, erasure: 0 };
  const initialStats = engine.stats;
  const loopUsage = performance.eventLoopUtilization();
  const startTimeMs = performance.now();
  const { sampledTokens: tokens, rewardSeconds: rewards, metrics } = await runStep();
  const seconds = (performance.now() - startTimeMs) / 1000;

  const { decode, prefill, erasure } = timer.seconds;
  const update = engine.stats.updateSeconds - initialStats.updateSeconds;
  const remainder = seconds - decode - prefill - erasure - update - rewards;
  const typescript = Math.min(remainder, performance.eventLoopUtilization(loopUsage).active / 1000);
  return {
    tokens,
    seconds,
    tokensPerSecond: tokens / seconds,
    time: { decode, prefill, erasure, update, rewards, typescript, idle: remainder - typescript },
    trained_tokens: metrics.trained_tokens ?? 0,
    packed_tokens: metrics.packed_tokens ?? 0,
    preemptions: engine.stats.preemptions - initialStats.preemptions,
  };
}

function checkSizes(model: ModelSource, sizes: StepSizes): void {
  const { prompts, thoughts, states, thought_tokens, state_tokens, continuation_tokens } = sizes;
  const pathLength = sizes.prompt_tokens + thought_tokens + state_tokens + continuation_tokens;
  checkTokenCounts(
    model,
    pathLength + 2 * TAG_TOKEN_COUNT,
    prompts * thoughts * states * pathLength,
  );
}

/** Times complete CERL steps, from the prompts to the new weights, and reports the time per phase. */
export async function benchStep(
  rawOptions: OptionsInput<typeof stepBenchOptions> = {},
  executionContext: ExecutionContext = {},
): Promise<StepBenchmark> {
  const options = parseOptions(stepBenchOptions, rawOptions);
  const setup = await setUpBenchmark(options, executionContext);
  setup.model = await addThinkTags(setup.model);
  const sizes = mergeSizes(DEFAULT_SIZES[setup.device.kind], options);
  checkSizes(setup.model, sizes);
  const { share } = options;

  const measureStep = (kind: StepKind, limits?: MachineLimits): Promise<StepBenchmark> => {
    const step = { ...createCerlStep(sizes, kind), share };
    const timer = new RolloutTimer(sizes);
    const reference = parseStepOptions(step.options).beta > 0;
    const settings = { optimizer: true, reference, share, onStep: timer.add.bind(timer) };
    return runBenchmark({ ...setup, limits }, sizes, settings, (engine, roofline) => {
      const runStep = createFixedStep(engine, step, executionContext.signal);
      const workload = () => timeStep(engine, timer, runStep);
      const limitSeconds = computeLimitSeconds(roofline, sizes, kind);
      return [{ name: `${kind} step`, workload, limitSeconds }];
    });
  };
  if (options.kind !== "both") return measureStep(options.kind);
  const benchmark = await measureStep("reference");
  const { results } = await measureStep("default", benchmark.limits);
  return { ...benchmark, results: [...benchmark.results, ...results] };
}
