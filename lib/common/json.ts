import type { z } from "zod";
import { CerlError, getErrorMessage } from "./errors.js";

export type JsonObject = Record<string, unknown>;

const MAX_DEPTH = 64;

/** JSON has a single number type, but transformers requires float literals for these keys. */
const FLOAT_KEY_PATTERN =
  /("(?:\w*factor|\w+_dropout|\w+_penalty|beta_fast|beta_slow|initializer_range|mscale\w*|rms_norm_eps|rope_theta|temperature|top_p)": -?\d+)(?=,?\n)/g;

export function isObject(value: unknown): value is JsonObject {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

function exceedsMaxDepth(text: string): boolean {
  let depth = 0;
  let inString = false;
  for (let index = 0; index < text.length; index++) {
    const character = text[index];
    if (character === "\\") index++;
    else if (character === '"') inString = !inString;
    else if (inString) continue;
    else if (character === "]" || character === "}") depth--;
    else if ((character === "[" || character === "{") && ++depth > MAX_DEPTH) return true;
  }
  return false;
}

/** `sourceLocation` identifies the input in error messages. */
export function parseObject(text: string, sourceLocation: string): JsonObject {
  if (exceedsMaxDepth(text)) {
    throw new CerlError(`${sourceLocation} nests deeper than the limit of ${MAX_DEPTH} levels.`);
  }
  let value: unknown;
  try {
    value = JSON.parse(text);
  } catch (error) {
    throw new CerlError(`${sourceLocation} is not valid JSON: ${getErrorMessage(error)}`);
  }
  if (!isObject(value)) throw new CerlError(`${sourceLocation} must contain a JSON object.`);
  return value;
}

export function parseWithSchema<Value>(
  schema: z.ZodType<Value>,
  value: unknown,
  sourceLocation: string,
): Value {
  const result = schema.safeParse(value);
  if (result.success) return result.data;
  const [{ path, message }] = result.error.issues;
  throw new CerlError(`${sourceLocation} has an invalid ${path.join(".") || "value"}. ${message}.`);
}

export function parseJson<Value>(schema: z.ZodType<Value>, text: string, location: string): Value {
  return parseWithSchema(schema, parseObject(text, location), location);
}

export function formatConfig(config: JsonObject): string {
  return `${JSON.stringify(config, null, 2).replace(FLOAT_KEY_PATTERN, "$1.0")}\n`;
}
