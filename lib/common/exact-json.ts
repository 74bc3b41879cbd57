/**
 * Python-compatible JSON. JavaScript reorders integer keys, serializes 1.0 as 1 and rounds large
 * integers, so such keys and numbers are encoded as marker strings until serialization.
 */
import { randomBytes } from "node:crypto";
import { type JsonObject, parseObject } from "./json.js";

const NONCE_BYTES = 12;
const MARKER = `\uE001${randomBytes(NONCE_BYTES).toString("hex")}`;
const TOKEN_PATTERN = /("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?|-?\d[\d.eE+-]*/g;
const MARKER_PATTERN = new RegExp(`${MARKER}key|"${MARKER}([^";]+);"|${MARKER}([^";]+);`, "g");
/** Python uses scientific notation for floats whose decimal exponent is outside this range. */
const FIXED_EXPONENT_RANGE = { min: -4, max: 15 };

function formatPythonNumber(source: string): string {
  if (!/[.eE]/.test(source)) return source === "-0" ? "0" : source;
  const value = Number(source);
  if (!Number.isFinite(value)) return source;
  const [digits, exponent] = value.toExponential().split("e");
  if (Number(exponent) < FIXED_EXPONENT_RANGE.min || Number(exponent) > FIXED_EXPONENT_RANGE.max) {
    return `${digits}e${exponent[0]}${exponent.slice(1).padStart(2, "0")}`;
  }
  if (Object.is(value, -0)) return "-0.0";
  return Number.isInteger(value) ? `${value}.0` : String(value);
}

/** `mapString` is applied to every key and string. */
export function parsePythonJson(
  text: string,
  sourceLocation: string,
  mapString = (string: string): string => string,
): JsonObject {
  parseObject(text, sourceLocation);
  const markedText = text.replace(TOKEN_PATTERN, (source, stringLiteral?: string, colon = "") => {
    if (stringLiteral === undefined) {
      const formattedNumber = formatPythonNumber(source);
      return formattedNumber === String(Number(source)) ? source : `"${MARKER}${formattedNumber};"`;
    }
    const string = mapString(JSON.parse(stringLiteral));
    return JSON.stringify(colon && /^\d+$/.test(string) ? `${MARKER}key${string}` : string) + colon;
  });
  return JSON.parse(markedText);
}

/** Removes the markers from `text`, which was rendered from a `parsePythonJson` result. */
export function removeMarkers(text: string): string {
  return text.replace(MARKER_PATTERN, "$1$2");
}

/** Serializes `value` with the separators of Python's `json.dumps`. */
export function formatPythonJson(value: unknown): string {
  const indentedText = JSON.stringify(value, null, 1);
  return removeMarkers(indentedText.replace(/(,?)\n */g, (_, comma: string) => comma && ", "));
}
