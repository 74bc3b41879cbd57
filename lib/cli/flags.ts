import { Option } from "commander";
import { z } from "zod";
import { formatFlag, type OptionSchemas } from "../options/parse.js";

/** Option metadata for the help text, the flags and the reference page. */
export interface FieldInfo {
  key: string;
  type: "boolean" | "integer" | "number" | "string";
  choices: string[] | undefined;
  required: boolean;
  defaultValue: unknown;
  description: string;
  isPath: boolean;
}

export function describeFields(fields: OptionSchemas): FieldInfo[] {
  const { properties = {}, required = [] } = z.toJSONSchema(z.object(fields), { io: "input" });
  const schemas = properties as Record<string, z.core.JSONSchema.JSONSchema>;
  return Object.entries(schemas).map(([key, schema]) => ({
    key,
    type: schema.type as FieldInfo["type"],
    choices: schema.enum?.map(String),
    required: required.includes(key),
    defaultValue: schema.default,
    description: schema.description ?? "",
    isPath: schema.path === true,
  }));
}

export function formatPlaceholder({ type, choices, isPath }: FieldInfo): string {
  if (type === "boolean") return "";
  const typeName = { integer: "n", number: "x", string: isPath ? "path" : "text" }[type];
  return `<${choices?.join("|") ?? typeName}>`;
}

/** Non-numeric `text` remains a string, so that the schema reports it with the option name. */
export function parseScalar({ type }: FieldInfo, text: string): string | number {
  const isNumeric = type === "integer" || type === "number";
  return isNumeric && text.trim() !== "" && !Number.isNaN(Number(text)) ? Number(text) : text;
}

/** Flags have no default values, because an omitted flag must not override the config file. */
export function createFlags(field: FieldInfo): Option[] {
  const flag = formatFlag(field.key);
  if (field.type === "boolean") {
    const negatedFlag = new Option(flag.replace("--", "--no-")).hideHelp(
      field.defaultValue !== true,
    );
    return [new Option(flag, field.description), negatedFlag];
  }
  const defaultSuffix = field.defaultValue === undefined ? "" : ` [${field.defaultValue}]`;
  const helpText = field.description + (field.required ? " [required]" : defaultSuffix);
  const option = new Option(`${flag} ${formatPlaceholder(field)}`, helpText);
  return [option.argParser((text) => parseScalar(field, text))];
}
