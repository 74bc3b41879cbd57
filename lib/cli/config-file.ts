import { isUtf8 } from "node:buffer";
import { createReadStream, existsSync } from "node:fs";
import { homedir } from "node:os";
import { dirname, resolve } from "node:path";
import { buffer } from "node:stream/consumers";
import { CerlError, getErrorMessage } from "../common/errors.js";
import { type FieldInfo, parseScalar } from "./flags.js";

const MAX_KIB = 128;
const MAX_BYTES = MAX_KIB * 1024;
const NULL_PATTERN = /^(|~|null)$/i;
const BOOLEAN_PATTERN = /^(true|yes|on|false|no|off)$/;
const TRUE_PATTERN = /^(true|yes|on)$/;
const SYNTAX_HINT =
  "Expected lines of the form `option: value`; a title or a comment starts with #.";

interface ConfigEntry {
  /** File path and line number. */
  location: string;
  name: string;
  /** Undefined if the value is null or empty. */
  text: string | string[] | undefined;
}

async function readText(filePath: string): Promise<string> {
  const bytes = await buffer(createReadStream(filePath, { end: MAX_BYTES })).catch((cause) => {
    throw new CerlError(`Cannot read the config ${filePath}: ${getErrorMessage(cause)}`, { cause });
  });
  if (bytes.length > MAX_BYTES) {
    throw new CerlError(`${filePath} exceeds the config size limit of ${MAX_KIB} KiB.`);
  }
  if (!isUtf8(bytes)) throw new CerlError(`${filePath} is not UTF-8 text. Save it as UTF-8.`);
  return new TextDecoder().decode(bytes);
}

/**
 * Parses every scalar as a string and lets the option's type convert it, so `007` and `no` remain
 * strings for string options. Nested values are never constructed, which prevents alias expansion.
 */
async function* readEntries(filePath: string): AsyncGenerator<ConfigEntry> {
  const yaml = await import("yaml");
  const lineCounter = new yaml.LineCounter();
  const yamlOptions = { schema: "failsafe", uniqueKeys: false, prettyErrors: false, lineCounter };
  const document = yaml.parseDocument(await readText(filePath), yamlOptions);
  const formatLocation = (offset = 0): string => `${filePath}:${lineCounter.linePos(offset).line}`;
  const [error] = document.errors;
  if (error)
    throw new CerlError(`${formatLocation(error.pos[0])}: ${error.message}. ${SYNTAX_HINT}`);
  const { contents } = document;
  if (contents === null || (yaml.isScalar(contents) && contents.value === "")) return;
  if (!yaml.isMap(contents)) throw new CerlError(`${filePath}: ${SYNTAX_HINT}`);

  for (const { key, value } of contents.items) {
    const location = formatLocation(yaml.isNode(key) ? key.range?.[0] : 0);
    if (!yaml.isScalar(key)) throw new CerlError(`${location}: ${SYNTAX_HINT}`);
    const name = String(key.value);
    const node = yaml.isAlias(value) ? value.resolve(document) : value;
    if (node === undefined)
      throw new CerlError(`${location}: the alias for ${name} has no anchor.`);
    if (yaml.isSeq(node) && node.items.every(yaml.isScalar)) {
      yield { location, name, text: node.items.map(String) };
      continue;
    }
    if (node !== null && !yaml.isScalar(node)) {
      throw new CerlError(
        `${location}: ${name} is a mapping or nested list. Options do not nest; quote the value if it is a string.`,
      );
    }
    const text = String(node?.value ?? "");
    const isUnset = node === null || (node.type === "PLAIN" && NULL_PATTERN.test(text));
    yield { location, name, text: isUnset ? undefined : text };
  }
}

/** Normalizes `Max-Steps`, `max steps` and `--max-steps` to `max_steps`. */
function normalizeKey(name: string): string {
  return name.trim().replace(/^--/, "").replace(/[ -]+/g, "_").toLowerCase();
}

/** A `value` that does not exist in `directory` may be a hub id or a built-in task. */
function resolvePath(directory: string, key: string, value: string): string {
  if (value.startsWith("~/")) return resolve(homedir(), value.slice("~/".length));
  const filePath = resolve(directory, value);
  const isLocal = key.startsWith("output") || value.startsWith(".") || existsSync(filePath);
  return isLocal ? filePath : value;
}

/** An invalid value remains a string, so that the schema reports it with the option name. */
function parseOptionValue(directory: string, field: FieldInfo, text: string): unknown {
  const normalizedText = text.trim().toLowerCase();
  if (field.isPath) return text && resolvePath(directory, field.key, text);
  if (field.type === "boolean")
    return BOOLEAN_PATTERN.test(normalizedText) ? TRUE_PATTERN.test(normalizedText) : text;
  return field.choices?.includes(normalizedText) ? normalizedText : parseScalar(field, text);
}

/** Reads the options in `fields`. The file may also set other commands' options (`allKeys`). */
export async function readConfigFile(
  filePath: string,
  fields: readonly FieldInfo[],
  allKeys: ReadonlySet<string>,
): Promise<Record<string, unknown>> {
  const options: Record<string, unknown> = {};
  const seenKeys = new Set<string>();
  for await (const { location, name, text } of readEntries(filePath)) {
    const key = normalizeKey(name);
    if (!allKeys.has(key)) {
      const hint = "`cerl COMMAND --help` lists them.";
      throw new CerlError(`${location}: unknown option ${name}. ${hint}`);
    }
    if (seenKeys.has(key)) throw new CerlError(`${location}: ${key} is set twice. Remove one.`);
    seenKeys.add(key);
    const field = fields.find((candidate) => candidate.key === key);
    if (!field || text === undefined) continue;
    options[key] = Array.isArray(text) ? text : parseOptionValue(dirname(filePath), field, text);
  }
  return options;
}
