import { createReadStream } from "node:fs";
import { pipeline } from "node:stream";
import { createGunzip } from "node:zlib";
import { getErrorMessage } from "../../common/errors.js";
import type { DataFile } from "../types.js";
import { createReadError, createSizeError, LIMITS } from "./limits.js";

/** Yields text chunks, with the byte-order mark removed and line endings normalized to `\n`. */
export async function* readText({ path, name }: DataFile): AsyncGenerator<string> {
  const file = createReadStream(path);
  const bytes = /\.gz$/i.test(name) ? pipeline(file, createGunzip(), () => undefined) : file;
  const decoder = new TextDecoder("utf-8", { fatal: true });
  let endsWithCr = false;
  try {
    for await (const chunk of bytes) {
      const text = decoder.decode(chunk, { stream: true });
      if (text.includes("\0")) throw new TypeError("unexpected NUL byte");
      yield (endsWithCr ? text.replace(/^\n/, "") : text).replace(/\r\n?/g, "\n");
      endsWithCr = text.endsWith("\r");
    }
    decoder.decode();
  } catch (error) {
    const reason =
      error instanceof TypeError ? "not UTF-8. Save it as UTF-8." : getErrorMessage(error);
    throw createReadError(name, reason);
  }
}

/** Yields the complete lines of each chunk. `firstLine` is the 1-based number of `lines[0]`. */
export async function* readLines(
  file: DataFile,
): AsyncGenerator<{ lines: string[]; firstLine: number }> {
  let firstLine = 1;
  let partialLine = "";
  for await (const text of readText(file)) {
    const lines = text.split("\n");
    lines[0] = partialLine + lines[0];
    if (lines[0].length > LIMITS.rowCharacters) throw createSizeError(`${file.name}:${firstLine}`);
    partialLine = lines.pop() ?? "";
    yield { lines, firstLine };
    firstLine += lines.length;
  }
  yield { lines: [partialLine], firstLine };
}
