import type { ExecutionContext } from "../common/progress.js";
import { deriveSeed } from "../common/random.js";
import type { Engine } from "../engine/engine.js";
import type { ModelSource } from "../models/types.js";
import { checkBranchRound, type ProtocolOptions } from "../options/eval.js";
import type { Grader, Problem } from "../rewards/types.js";
import { mapInOrder, mapInOrderOnRanks } from "../rollout/in-order.js";
import { encodePrompt, type Prompt, requireTags } from "../rollout/prompt.js";
import { RoundSampler } from "../rollout/sampler.js";
import type { RoundSettings } from "../rollout/settings.js";
import { type Evaluation, MetricAccumulator } from "./evaluation.js";
import { type Branch, describeBranch, evaluatePaths, sampleBranch } from "./paths.js";
import type { EvalSample } from "./sample.js";

export interface ProtocolContext extends ExecutionContext {
  /** Called with each new sample, in order, and awaited. */
  onSample?: (sample: EvalSample) => void | Promise<void>;
  /** Contains the saved samples when an evaluation resumes. Only rank 0's value is used. */
  accumulator?: MetricAccumulator;
}

export function checkProtocol(
  model: ModelSource,
  { maxRounds }: RoundSettings,
  { branch_round }: Pick<ProtocolOptions, "branch_round">,
): void {
  requireTags(model);
  checkBranchRound(maxRounds, branch_round);
}

/** Runs the Erasure Dependence Protocol. Requires exclusive use of `engine`. */
export async function runProtocol(
  engine: Engine,
  problems: readonly Problem[],
  grader: Grader,
  settings: RoundSettings,
  options: ProtocolOptions,
  executionContext: ProtocolContext = {},
): Promise<Evaluation> {
  checkProtocol(engine.model, settings, options);
  const { ranks } = engine;
  const { num_samples: samplesPerProblem } = options;
  const { accumulator = new MetricAccumulator() } = executionContext;
  const controller = new AbortController();
  const signal = AbortSignal.any([controller.signal, executionContext.signal].filter((s) => !!s));

  // Encode all prompts first, so that batch composition is independent of tokenizer latency.
  const prompts: Prompt[] = [];
  const encodeProblem = (problem: Problem) => encodePrompt(engine.model, problem);
  for await (const prompt of mapInOrder(problems, encodeProblem)) {
    signal.throwIfAborted();
    prompts.push(prompt);
  }

  // Samples are indexed in problem-major order. A branch is cached until its sample completes,
  // because the previous problem's swapped path uses its state.
  const total = problems.length * samplesPerProblem;
  const branches = new Map<number, Promise<Branch>>();
  const startBranch = (sampleIndex: number): Promise<Branch> => {
    const priority = Math.floor(sampleIndex / samplesPerProblem);
    const sampler = new RoundSampler(engine, settings, prompts[priority], { priority, signal });
    const seed = deriveSeed(options.seed, "eval", priority, sampleIndex % samplesPerProblem);
    const branch = sampleBranch(sampler, options.branch_round, seed);
    branch.catch(() => undefined);
    return branch;
  };
  const canSwap = options.audits && problems.length > 1;
  const evaluateSample = async (sampleIndex: number): Promise<EvalSample> => {
    const index = Math.floor(sampleIndex / samplesPerProblem);
    const swapIndex = (sampleIndex + samplesPerProblem) % total;
    const pendingBranch = branches.getOrInsertComputed(sampleIndex, startBranch);
    const swapBranch = canSwap ? branches.getOrInsertComputed(swapIndex, startBranch) : undefined;
    const branch = await pendingBranch;
    const [description, results] = await Promise.all([
      describeBranch(branch, problems[index]),
      evaluatePaths(branch, problems[index], grader, options.audits ? { swapBranch } : undefined),
    ]);
    return { problem: index, sample: sampleIndex % samplesPerProblem, ...description, ...results };
  };

  // Cache contents affect batch composition, so clear the cache before and after the run.
  await engine.clearCache();
  try {
    const savedCount = await ranks.runOnMainProcess(() => accumulator.sampleCount);
    const sampleIndices = [...Array(total).keys()].slice(savedCount);
    executionContext.onProgress?.({ stage: "eval", done: savedCount, total });
    for await (const sample of mapInOrderOnRanks(ranks, sampleIndices, evaluateSample)) {
      // Retain the branches of problem 0: the last problem's swapped paths use them.
      if (sample.problem > 0) branches.delete(sample.problem * samplesPerProblem + sample.sample);
      accumulator.add(sample);
      await executionContext.onSample?.(sample);
      executionContext.onProgress?.({ stage: "eval", done: accumulator.sampleCount, total });
      signal.throwIfAborted();
    }
  } finally {
    controller.abort();
  }
  await engine.clearCache();
  return ranks.runOnMainProcess(() => accumulator.computeEvaluation(options));
}
