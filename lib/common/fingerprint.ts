import { createHash } from "node:crypto";
import { createReadStream } from "node:fs";
import { setImmediate } from "node:timers/promises";

const CHUNK_BYTES = 2 ** 20;
/** Rows hashed per event loop iteration. */
const ROWS_PER_YIELD = 1024;

/** Returns the SHA-256 of `chunks` in hexadecimal. */
export async function fingerprintBytes(
  chunks: AsyncIterable<string | Uint8Array> | Iterable<string | Uint8Array>,
): Promise<string> {
  const hash = createHash("sha256");
  for await (const chunk of chunks) hash.update(chunk);
  return hash.digest("hex");
}

export function fingerprintFile(path: string): Promise<string> {
  return fingerprintBytes(createReadStream(path, { highWaterMark: CHUNK_BYTES }));
}

/** Excludes each row's source location, so renaming a file preserves the fingerprint. */
export function fingerprintRows(rows: Iterable<object> | AsyncIterable<object>): Promise<string> {
  const replacer = (_: string, value: unknown) => (typeof value === "bigint" ? `${value}` : value);
  async function* serializeRows(): AsyncGenerator<string> {
    let rowCount = 0;
    for await (const row of rows) {
      yield `${JSON.stringify({ ...row, sourceLocation: undefined }, replacer)}\n`;
      if (rowCount++ % ROWS_PER_YIELD === 0) await setImmediate();
    }
  }
  return fingerprintBytes(serializeRows());
}
