import { deriveSeed, type Seed } from "../common/random.js";
import { gradeTrace } from "../rewards/grade-trace.js";
import type { Grader, Problem } from "../rewards/types.js";
import type { RoundSampler } from "../rollout/sampler.js";
import { countTokens, type Trace } from "../rollout/trace.js";
import { checkLimits, decodeSampledText, type PrepareResult } from "./result.js";

function countTraceTokens({ rounds }: Trace): number {
  return countTokens(rounds, "thought") + countTokens(rounds, "state");
}

/** Samples `attemptCount` rollouts with erasure and returns the shortest one with score 1. */
export async function sampleScaffoldRounds(
  sampler: RoundSampler,
  grader: Grader,
  problem: Problem,
  seed: Seed,
  attemptCount: number,
): Promise<PrepareResult> {
  const { model } = sampler.engine;
  const sampleAttempt = async (_: unknown, index: number): Promise<Trace[]> => {
    const trace = await sampler.follow(sampler.start(true), deriveSeed(seed, index));
    return (await gradeTrace({ problem, sampler, grader }, trace)).score === 1 ? [trace] : [];
  };
  const correct = (await Promise.all(Array.from({ length: attemptCount }, sampleAttempt))).flat();
  if (correct.length === 0) return { dropped: "never_right" };
  const [shortestTrace] = correct.sort(
    (left, right) => countTraceTokens(left) - countTraceTokens(right),
  );
  const rounds = shortestTrace.rounds.map(async ({ thought, state }) => ({
    thought: thought ? await decodeSampledText(model, thought) : "",
    state: state ? await decodeSampledText(model, state) : "",
  }));
  return checkLimits(model, sampler.settings, await Promise.all(rounds));
}
