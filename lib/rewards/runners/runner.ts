import { inspect } from "node:util";
import type { Grade, Problem, RewardSample } from "../types.js";

export interface Job {
  problem: Problem;
  completion: string;
}

/** Grades one batch at a time. */
export interface Runner {
  /** The maximum length of `jobs` in `run`. */
  readonly batchSize: number;
  /** An undefined grade means that the job must be requeued. */
  run(jobs: readonly Job[]): Promise<(Grade | undefined)[]>;
  close(): Promise<void>;
}

export const TIMEOUT_GRADE: Grade = { score: null, extracted: null, timedOut: true };

export function createSample({ problem, completion }: Job): RewardSample {
  const { messages, answer = null, row } = problem;
  const prompt = messages.findLast((message) => message.role === "user")?.content ?? "";
  return { completion, prompt, messages, answer, row };
}

/** Validates the return value of a custom reward and converts it to a grade. */
export function createGrade(value: unknown): Grade {
  const score = typeof value === "boolean" ? Number(value) : value;
  if (score === null || (typeof score === "number" && score >= 0 && score <= 1)) {
    return { score, extracted: null, timedOut: false };
  }
  const actual = inspect(value, { depth: 1, maxStringLength: 200, maxArrayLength: 5 });
  throw new Error(`expected a number in [0, 1], true, false or null (to abstain), got ${actual}`);
}
