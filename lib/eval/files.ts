import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { parseObject, parseWithSchema } from "../common/json.js";
import { type Evaluation, evaluationSchema } from "./evaluation.js";

/** Written last, so its presence marks a finished evaluation. */
export const EVALUATION_FILE_NAME = "eval.json";
export const SAMPLES_FILE_NAME = "samples.jsonl";

/** Returns undefined unless `directory` contains a finished evaluation. */
export async function readEvaluation(directory: string): Promise<Evaluation | undefined> {
  const filePath = join(directory, EVALUATION_FILE_NAME);
  const text = await readFile(filePath, "utf8").catch((error: NodeJS.ErrnoException) => {
    if (error.code !== "ENOENT") throw error;
  });
  if (text === undefined) return undefined;
  return parseWithSchema(evaluationSchema, parseObject(text, filePath), filePath);
}
