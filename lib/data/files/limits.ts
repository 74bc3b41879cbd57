import { CerlError } from "../../common/errors.js";
import { MEBIBYTE } from "../../hub/files.js";

export const LIMITS = {
  rowCharacters: 16 * MEBIBYTE,
  jsonCharacters: 256 * MEBIBYTE,
  nesting: 64,
  columns: 4096,
  rowGroupBytes: 2048 * MEBIBYTE,
} as const;

export function createReadError(location: string, reason: string): CerlError {
  return new CerlError(`Cannot read ${location}: ${reason}`);
}

export function createSizeError(location: string): CerlError {
  return createReadError(location, `row length exceeds ${LIMITS.rowCharacters} characters.`);
}
