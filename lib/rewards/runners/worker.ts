/** Worker entry point: runs the built-in verifiers or a custom reward module. */
import { parentPort, workerData } from "node:worker_threads";
import { getErrorMessage } from "../../common/errors.js";
import type { Grade, RewardFunction, RewardSample } from "../types.js";
import { Algebra } from "../verifiers/algebra.js";
import { type VerifierInput, verifyAnswer } from "../verifiers/verify.js";
import { createGrade } from "./runner.js";
import { Stopwatch } from "./stopwatch.js";

export interface WorkerConfig {
  modulePath: string | undefined;
  stopwatch: SharedArrayBuffer;
}

/** An empty `grades` signals that the worker is ready. */
export type WorkerReply = { grades: Grade[] } | { failure: string };

const config: WorkerConfig = workerData;
const stopwatch = new Stopwatch(config.stopwatch);
let algebra: Algebra | undefined;

/** Stops the stopwatch during loading, which must not count toward the timeout of job `index`. */
function loadAlgebra(index: number): Algebra {
  if (!algebra) {
    stopwatch.stop();
    algebra = new Algebra();
    stopwatch.start(index);
  }
  return algebra;
}

function runVerifier(input: VerifierInput, index: number): Grade {
  stopwatch.start(index);
  return verifyAnswer(input, () => loadAlgebra(index));
}

async function loadReward(modulePath: string): Promise<RewardFunction> {
  // stdout is reserved for the CLI's JSON output.
  process.stdout.write = process.stderr.write.bind(process.stderr);
  const { createJiti } = await import("jiti");
  const jiti = createJiti(import.meta.url, { fsCache: false });
  const moduleExports = await jiti.import<{ default?: unknown; reward?: unknown }>(modulePath);
  const candidates = [moduleExports, moduleExports.default, moduleExports.reward];
  const reward = candidates.find((candidate) => typeof candidate === "function");
  if (!reward) throw new Error("the module must export a function as `default` or `reward`");
  return reward as RewardFunction;
}

async function sendReply(computeGrades: () => Promise<Grade[]>): Promise<void> {
  const message: WorkerReply = await computeGrades().then(
    (grades) => ({ grades }),
    (error: unknown) => ({ failure: getErrorMessage(error) }),
  );
  stopwatch.stop();
  parentPort?.postMessage(message);
}

await sendReply(async () => {
  const reward = config.modulePath === undefined ? undefined : await loadReward(config.modulePath);
  parentPort?.on("message", (batch: unknown[]) =>
    sendReply(async () => {
      if (!reward) return (batch as VerifierInput[]).map(runVerifier);
      stopwatch.start(0);
      return [createGrade(await reward(batch[0] as RewardSample))];
    }),
  );
  return [];
});
