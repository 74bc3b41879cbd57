import { mkdir } from "node:fs/promises";
import { dirname } from "node:path";
import { writeFileAtomic } from "../common/write-file.js";
import type { Problem } from "../rewards/types.js";
import { serializeProblem } from "./problem.js";

type Problems = Iterable<Problem> | AsyncIterable<Problem>;

const CHARACTERS_PER_WRITE = 2 ** 18;

async function* formatLines(problems: Problems): AsyncGenerator<string> {
  let chunk = "";
  for await (const problem of problems) {
    chunk += `${JSON.stringify(serializeProblem(problem))}\n`;
    if (chunk.length < CHARACTERS_PER_WRITE) continue;
    yield chunk;
    chunk = "";
  }
  yield chunk;
}

/** Writes a JSONL file that deserializes to `problems`. */
export async function writeProblems(filePath: string, problems: Problems): Promise<void> {
  await mkdir(dirname(filePath), { recursive: true });
  await writeFileAtomic(filePath, formatLines(problems));
}
