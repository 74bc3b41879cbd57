import {
  asyncBufferFromFile,
  parquetMetadataAsync,
  parquetReadObjects,
  parquetSchema,
} from "hyparquet";
import { compressors } from "hyparquet-compressors";
import { getErrorMessage } from "../../common/errors.js";
import { isObject } from "../../common/json.js";
import type { DataFile, ReadHints, Row, SourceRow } from "../types.js";
import { createReadError, LIMITS } from "./limits.js";

/** Converts BigInt (INT64 columns), which cannot be serialized as JSON for a custom reward. */
function convertBigInts(value: unknown): unknown {
  if (typeof value === "bigint") {
    return Number.isSafeInteger(Number(value)) ? Number(value) : String(value);
  }
  if (Array.isArray(value)) return value.map(convertBigInts);
  if (!isObject(value) || value instanceof Date || ArrayBuffer.isView(value)) return value;
  const entries = Object.entries(value).map(([key, fieldValue]) => [
    key,
    convertBigInts(fieldValue),
  ]);
  return Object.fromEntries(entries);
}

/** Reads one row group at a time. */
export async function* readParquet(source: DataFile, hints: ReadHints): AsyncGenerator<SourceRow> {
  try {
    const file = await asyncBufferFromFile(source.path);
    const metadata = await parquetMetadataAsync(file);
    const columns = parquetSchema(metadata)
      .children.map((child) => child.element.name)
      .filter((name) => !hints.isExcluded(name));
    let rowStart = 0;
    for (const rowGroup of metadata.row_groups) {
      if (rowGroup.total_byte_size > LIMITS.rowGroupBytes) {
        throw new Error(`row group size exceeds the limit of ${LIMITS.rowGroupBytes} bytes`);
      }
      const rowEnd = rowStart + Number(rowGroup.num_rows);
      const readOptions = { file, metadata, columns, compressors, rowStart, rowEnd };
      for (const [index, row] of (await parquetReadObjects(readOptions)).entries()) {
        const sourceLocation = `${source.name}:row ${rowStart + index + 1}`;
        yield { sourceLocation, row: convertBigInts(row) as Row };
      }
      rowStart = rowEnd;
    }
  } catch (error) {
    const reason = `${getErrorMessage(error)}. Expected a complete Parquet file.`;
    throw createReadError(source.name, reason);
  }
}
