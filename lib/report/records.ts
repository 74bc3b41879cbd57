import { open } from "node:fs/promises";
import type { z } from "zod";
import { parseObject, parseWithSchema } from "../common/json.js";

/** Yields the records of a JSONL file, or none if it is missing. Skips an incomplete last line. */
export async function* readRecords<Value>(
  path: string,
  schema: z.ZodType<Value>,
  signal: AbortSignal | undefined,
): AsyncGenerator<Value> {
  await using file = await open(path).catch((error: NodeJS.ErrnoException) => {
    if (error.code !== "ENOENT") throw error;
    return undefined;
  });
  let lineNumber = 0;
  let parseError: unknown;
  for await (const line of file?.readLines() ?? []) {
    signal?.throwIfAborted();
    const location = `${path}:${++lineNumber}`;
    if (line.trim() === "") continue;
    if (parseError) throw parseError;
    let record: object;
    try {
      record = parseObject(line, location);
    } catch (error) {
      parseError = error;
      continue;
    }
    yield parseWithSchema(schema, record, location);
  }
}
