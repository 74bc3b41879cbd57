import type { Grade, RewardFunction } from "../types.js";
import { createGrade, createSample, type Runner, TIMEOUT_GRADE } from "./runner.js";

/** Calls `reward` on this thread. The timeout cannot interrupt synchronous code. */
export function createFunctionRunner(reward: RewardFunction, timeoutSeconds: number): Runner {
  let timer: NodeJS.Timeout | undefined;
  const run: Runner["run"] = async ([job]) => {
    const { promise: timeout, resolve } = Promise.withResolvers<Grade>();
    timer = setTimeout(resolve, timeoutSeconds * 1000, TIMEOUT_GRADE);
    try {
      const grade = Promise.resolve(reward(createSample(job))).then(createGrade);
      return [await Promise.race([grade, timeout])];
    } finally {
      clearTimeout(timer);
    }
  };
  return { batchSize: 1, run, close: async () => clearTimeout(timer) };
}
