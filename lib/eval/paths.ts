import { deriveSeed, type Seed } from "../common/random.js";
import { getTokenIds } from "../engine/context.js";
import type { ModelSource } from "../models/types.js";
import { gradeTrace } from "../rewards/grade-trace.js";
import type { Grader, Problem } from "../rewards/types.js";
import type { RoundSampler } from "../rollout/sampler.js";
import {
  commit,
  commitStateText,
  continues,
  countTokens,
  decodeSpanText,
  getFinishReason,
  getStateTextIds,
  type Path,
  type Round,
  type Span,
  type Trace,
} from "../rollout/trace.js";
import { computeOverlap } from "./metrics.js";
import type { EvalSample, PathResult, RoundText } from "./sample.js";

/** The sampled thought and state from which all paths of a sample start. */
export interface Branch extends Round {
  sampler: RoundSampler;
  seed: Seed;
  prefix: Round[];
  /** The erased path before the thought. */
  path: Path;
  thought: Span;
}

type PathResults = Omit<EvalSample, "problem" | "sample" | keyof BranchDescription>;
type BranchDescription = Pick<EvalSample, "origin" | "prompt" | "answer" | "prefix" | "branch">;

export async function sampleBranch(
  sampler: RoundSampler,
  round: number,
  seed: Seed,
): Promise<Branch> {
  const { path, rounds: prefix } = await sampler.samplePrefix(round, seed);
  const thought = await sampler.thought(path, seed);
  const state = continues(thought)
    ? await sampler.state({ ...path, erase: false }, thought, seed)
    : undefined;
  // An episode branches at the end of a turn. The same seed reproduces the preceding rounds.
  const isMidTurn = path.episode && state && continues(state) && !state.turn;
  if (isMidTurn && round < sampler.settings.maxRounds) {
    sampler.erase(thought);
    return sampleBranch(sampler, round + 1, seed);
  }
  return { sampler, seed, prefix, path, thought, state };
}

/** Returns the branch's state, or undefined if the rollout ends at the branch. */
function getIntermediateState({ state }: Branch): Span | undefined {
  return state && continues(state) ? state : undefined;
}

async function decodeRound(model: ModelSource, { thought, state }: Round): Promise<RoundText> {
  return {
    thought: thought ? await decodeSpanText(model, thought) : "",
    state: state ? await decodeSpanText(model, state) : null,
  };
}

/**
 * Samples and grades every path from `branch`. `audits.swapBranch` is the next problem's branch, if
 * any. Sampling never waits for the grader or the tokenizer.
 */
export async function evaluatePaths(
  branch: Branch,
  problem: Problem,
  grader: Grader,
  audits: { swapBranch: Promise<Branch> | undefined } | undefined,
): Promise<PathResults> {
  const { sampler, seed, path } = branch;
  const gradePath = async (pendingTrace: Trace | Promise<Trace>, includeRounds = true) => {
    const trace = await pendingTrace;
    const rounds = includeRounds ? trace.rounds : [];
    const { score, extracted, timedOut } = await gradeTrace({ problem, sampler, grader }, trace);
    return {
      rounds: await Promise.all(rounds.map((round) => decodeRound(sampler.engine.model, round))),
      thought_tokens: countTokens(rounds, "thought"),
      state_tokens: countTokens(rounds, "state"),
      finish: trace.finish,
      score,
      extracted,
      timed_out: timedOut,
    };
  };

  const state = getIntermediateState(branch);
  const seeds = audits ? [seed, deriveSeed(seed, "independent")] : [seed];
  const samplePaths = (erase: boolean): Promise<Trace>[] =>
    state ? seeds.map((seed) => sampler.follow(commit({ ...path, erase }, state), seed)) : [];
  const fullTraces = samplePaths(false);
  const erasedTraces = samplePaths(true);
  void Promise.allSettled(fullTraces).then(() => sampler.erase(branch.thought));
  // A rollout that ends at the branch is graded once; both paths share the result.
  const sharedResult = state
    ? null
    : gradePath({ rounds: [branch], finish: getFinishReason(branch) }, false);
  const gradePaths = (traces: Promise<Trace>[]): Promise<PathResult[]> =>
    Promise.all(seeds.map((_, index) => sharedResult ?? gradePath(traces[index])));

  const hasNextRound = path.round < sampler.settings.maxRounds;
  const gradeSwappedPath = async (): Promise<PathResult | undefined> => {
    const swappedState = audits?.swapBranch && getIntermediateState(await audits.swapBranch);
    if (!swappedState) return undefined;
    const swappedPath = commitStateText(path, getStateTextIds(swappedState), state);
    return gradePath(sampler.follow(swappedPath, seed));
  };
  const [fullResults, erasedResults, skip, swapped] = await Promise.all([
    gradePaths(fullTraces),
    gradePaths(erasedTraces),
    hasNextRound ? gradePath(sampler.follow(sampler.skipRound(path, state), seed)) : undefined,
    hasNextRound ? gradeSwappedPath() : undefined,
  ]);
  const [full, full_independent] = fullResults;
  const [erased, erased_independent] = erasedResults;
  return { full, erased, skip, full_independent, erased_independent, swapped };
}

export async function describeBranch(branch: Branch, problem: Problem): Promise<BranchDescription> {
  const { sampler, path, thought, state } = branch;
  const { model } = sampler.engine;
  const question = problem.messages.findLast(({ role }) => role === "user")?.content;
  return {
    origin: problem.sourceLocation,
    prompt: question ?? (await model.tokenizer.decode(getTokenIds(sampler.prompt.context))),
    answer: problem.answer ?? null,
    prefix: await Promise.all(branch.prefix.map((round) => decodeRound(model, round))),
    branch: {
      ...(await decodeRound(model, branch)),
      round: path.round,
      thought_tokens: thought.tokens,
      state_tokens: state?.tokens ?? 0,
      ...computeOverlap(state?.ids.slice(0, state.tokens) ?? [], thought.ids),
      skip_state: await decodeSpanText(model, { ids: sampler.settings.skipStates[path.round - 1] }),
    },
  };
}
