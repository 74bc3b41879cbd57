import { z } from "zod";
import { CerlError } from "../common/errors.js";

/** Option schemas by snake_case name. Each defines a flag, a YAML key, a type and help text. */
export type OptionSchemas = Readonly<Record<string, z.ZodType>>;

/** `OptionsInput` is the caller's input; `ParsedOptions` has the defaults applied. */
export type OptionsInput<Shape extends OptionSchemas> = z.input<z.ZodObject<Shape>>;
export type ParsedOptions<Shape extends OptionSchemas> = z.output<z.ZodObject<Shape>>;

export const positiveCount = z.int().min(1);
export const optionalString = z.string().min(1).optional();
export const requiredPath = z.string().min(1).meta({ path: true });
export const optionalPath = optionalString.meta({ path: true });

export function formatFlag(key: string): string {
  return `--${key.replaceAll("_", "-")}`;
}

/** A comma-separated string. A config file or library call may pass an array instead. */
export function createCommaList(schema: z.ZodString) {
  const joinList = (list: string | readonly string[]) => (Array.isArray(list) ? list.join() : list);
  return z.preprocess(joinList, schema);
}

function formatIssue(issue: z.core.$ZodIssue): string {
  if (issue.code === "unrecognized_keys") return `Unknown option: ${issue.keys.join(", ")}.`;
  if (issue.path.length === 0) return `Expected an object of options: ${issue.message}.`;
  const key = String(issue.path[0]);
  if (issue.input === undefined) return `The option ${key} (${formatFlag(key)}) is required.`;
  const actual = typeof issue.input === "number" ? issue.input : JSON.stringify(issue.input);
  return `The option ${key} (${formatFlag(key)}) cannot be ${actual}. ${issue.message}.`;
}

export function parseOptions<Shape extends OptionSchemas>(
  schemas: Shape,
  input: unknown,
): ParsedOptions<Shape> {
  const result = z.strictObject(schemas).safeParse(input, { reportInput: true });
  if (!result.success) throw new CerlError(result.error.issues.map(formatIssue).join("\n"));
  return result.data as ParsedOptions<Shape>;
}

/** Returns the defined entries of `values` that `schemas` declares. */
export function pickOptions(schemas: OptionSchemas, values: object): Record<string, unknown> {
  const entries = Object.entries(values);
  return Object.fromEntries(
    entries.filter(([key, value]) => Object.hasOwn(schemas, key) && value !== undefined),
  );
}
