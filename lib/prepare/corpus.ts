import { stat } from "node:fs/promises";
import { isDeepStrictEqual } from "node:util";
import { CerlError } from "../common/errors.js";
import { fingerprintRows } from "../common/fingerprint.js";
import { type ExecutionContext, suppressWarnings } from "../common/progress.js";
import { streamProblems } from "../data/load.js";
import type { PrepareOptions } from "../options/prepare.js";
import type { Problem } from "../rewards/types.js";
import type { RoundSource } from "./summary.js";

/** The dataset to prepare. Traces can total gigabytes, so they are re-read on demand. */
export interface Corpus {
  /** The problems with `trace`, `rounds` and `row` stripped. */
  questions: Problem[];
  fingerprint: string;
  /** The source that at least half of the rows provide. */
  source: RoundSource;
  /** Yields the complete problems from `startIndex` on, in batches of `batchSize`. */
  readBatches(startIndex: number, batchSize: number): AsyncGenerator<Problem[]>;
}

function stripSolution({ trace, rounds, row, ...question }: Problem): Problem {
  return { ...question, row: {} };
}

export async function readCorpus(
  options: PrepareOptions,
  executionContext: ExecutionContext,
): Promise<Corpus> {
  const field = options.source === "traces" ? "trace" : "prompt";
  const loadOptions = { ...options, withTraces: options.source === "auto" };
  const readProblems = (context: ExecutionContext) => streamProblems(loadOptions, field, context);
  const stats = await stat(options.data).catch(() => undefined);
  // A pipe can be read only once, so its problems are buffered.
  const buffer = stats && !stats.isFile() && !stats.isDirectory() ? ([] as Problem[]) : undefined;
  const questions: Problem[] = [];
  const counts = { traces: 0, solutions: 0 };
  async function* scanProblems(): AsyncGenerator<Problem> {
    for await (const problem of readProblems(executionContext)) {
      buffer?.push(problem);
      questions.push(stripSolution(problem));
      if (problem.trace) counts.traces++;
      if (problem.rounds) counts.solutions++;
      yield problem;
    }
  }

  async function* readBatches(startIndex: number, batchSize: number): AsyncGenerator<Problem[]> {
    const batch: Problem[] = [];
    let readCount = 0;
    for await (const problem of buffer ?? readProblems(suppressWarnings(executionContext))) {
      if (!isDeepStrictEqual(stripSolution(problem), questions[readCount])) break;
      if (readCount++ >= startIndex && batch.push(problem) === batchSize) yield batch.splice(0);
    }
    if (readCount < questions.length) {
      throw new CerlError(`Cannot prepare ${options.data}: the data changed between reads.`);
    }
    yield batch;
  }

  const fingerprint = await fingerprintRows(scanProblems());
  const isMajority = (count: number): boolean => count * 2 >= questions.length;
  const source =
    (["traces", "solutions"] as const).find((name) => isMajority(counts[name])) ?? "scaffold";
  return { questions, fingerprint, source, readBatches };
}
