import type { RoundSampler } from "../rollout/sampler.js";
import { decodeAnswer, type Trace } from "../rollout/trace.js";
import { createGrade } from "./runners/runner.js";
import type { Grade, Grader, Problem } from "./types.js";

/** An unfinished or malformed `trace` scores 0 without a call to `grader`. */
export async function gradeTrace(
  { problem, sampler, grader }: { problem: Problem; sampler: RoundSampler; grader: Grader },
  trace: Trace,
): Promise<Grade> {
  const environment = trace.rounds.at(-1)?.state?.environment;
  if (trace.finish === "stop" && environment?.score) return createGrade(environment.score());
  const answer = await decodeAnswer(sampler.engine.model, trace);
  return answer === undefined ? createGrade(0) : grader.grade(problem, answer);
}
