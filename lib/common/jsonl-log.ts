import { appendFileSync } from "node:fs";
import { type FileHandle, open } from "node:fs/promises";
import { CerlError } from "./errors.js";
import { wrapWriteError } from "./write-file.js";

const SCAN_CHUNK_BYTES = 2 ** 16;

/** Escapes U+2028 and U+2029, which JSON allows in strings but `readline` splits on. */
function formatLine(record: object): string {
  const text = JSON.stringify(record);
  return `${text.replaceAll("\u2028", "\\u2028").replaceAll("\u2029", "\\u2029")}\n`;
}

/** Returns the offset after the last newline in the first `length` bytes, or 0. */
async function findLastLineEnd(file: FileHandle, length: number): Promise<number> {
  const buffer = Buffer.alloc(SCAN_CHUNK_BYTES);
  for (let endOffset = length; endOffset > 0; endOffset -= SCAN_CHUNK_BYTES) {
    const startOffset = Math.max(0, endOffset - SCAN_CHUNK_BYTES);
    const { bytesRead } = await file.read(buffer, 0, endOffset - startOffset, startOffset);
    const newlineIndex = buffer.subarray(0, bytesRead).lastIndexOf("\n");
    if (newlineIndex >= 0) return startOffset + newlineIndex + 1;
  }
  return 0;
}

/** An append-only JSONL file that can be truncated to an earlier length when it is opened. */
export class JsonlLog implements AsyncDisposable {
  readonly #file: FileHandle;
  #length: number;

  /** Creates `path`, or truncates it to the complete lines in its first `length` bytes. */
  static async open(path: string, length = Infinity): Promise<JsonlLog> {
    let file: FileHandle | undefined;
    try {
      file = await open(path, "a+");
      const { size } = await file.stat();
      const validLength = await findLastLineEnd(file, Math.min(size, length));
      if (validLength < size) await file.truncate(validLength);
      return new JsonlLog(path, file, validLength);
    } catch (error) {
      await file?.close();
      throw wrapWriteError(path, error);
    }
  }

  private constructor(
    readonly path: string,
    file: FileHandle,
    length: number,
  ) {
    this.#file = file;
    this.#length = length;
  }

  /** File length in bytes. */
  get length(): number {
    return this.#length;
  }

  /** Appended records survive a process crash immediately, and a power failure after `flush`. */
  append(records: readonly object[]): void {
    const bytes = Buffer.from(records.map(formatLine).join(""));
    try {
      // A synchronous write to the page cache is faster than a dispatch to the thread pool.
      appendFileSync(this.#file.fd, bytes);
    } catch (error) {
      throw wrapWriteError(this.path, error);
    }
    this.#length += bytes.length;
  }

  async *readRecords(): AsyncGenerator<unknown> {
    await using file = await open(this.path);
    let lineNumber = 0;
    for await (const line of file.readLines()) {
      lineNumber++;
      try {
        yield JSON.parse(line);
      } catch (cause) {
        const errorHint = "Remove it and all subsequent lines, then rerun the command.";
        throw new CerlError(`Line ${this.path}:${lineNumber} is corrupt. ${errorHint}`, { cause });
      }
    }
  }

  async flush(): Promise<void> {
    await this.#file.datasync().catch((error: unknown) => {
      throw wrapWriteError(this.path, error);
    });
  }

  close(): Promise<void> {
    return this.#file.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
