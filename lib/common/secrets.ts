import { CerlError } from "./errors.js";

const REDACTION_PLACEHOLDER = "[hidden]";
const SECRET_NAME_PATTERN = "(?:token|secret|password|passwd|credentials?|key|auth|signature|sig)";
/** Redacting shorter values, such as "1" or "true", would also redact unrelated text. */
const MIN_SECRET_LENGTH = 6;

const MODEL_INPUT_OPTIONS = ["instruction", "system_prompt", "skip_state"];

const SECRET_VARIABLE = new RegExp(`${SECRET_NAME_PATTERN}(?:_|$)`, "i");

/** Patterns that precede the value of a variable, a flag, and a header or JSON field. */
const SECRET_PREFIXES = [
  `${SECRET_NAME_PATTERN}=`,
  `(?<![\\w-])-[\\w-]*${SECRET_NAME_PATTERN} +`,
  `(?:-|(?:["']|-H ?)[\\w-]{0,64})${SECRET_NAME_PATTERN}["']?: *`,
];

/** Capture group 1 of each pattern is the secret. */
const SECRET_PATTERNS = [
  /:\/\/(?:[^\s/@:]*:)?([^\s/@]+)@/g,
  /\b(?:Bearer|Authorization: ?(?:Basic|token)) ([^\s"']+)/gi,
  new RegExp(`(?:${SECRET_PREFIXES.join("|")})["']?([^\\s"'&;]+)`, "gi"),
  /\b((?:hf_|sk-|gh[pousr]_)[\w-]{20,})/g,
];

/** Redacts every occurrence of a `SECRET_PATTERNS` match or secret environment value. */
export function redactSecrets(text: string): string {
  const variables = Object.entries(process.env).filter(([name]) => SECRET_VARIABLE.test(name));
  const matches = SECRET_PATTERNS.flatMap((pattern) => [...text.matchAll(pattern)]);
  const secrets = [...variables, ...matches].map(([, secret = ""]) => secret);
  return secrets
    .filter((secret) => secret.length >= MIN_SECRET_LENGTH)
    .sort((a, b) => b.length - a.length)
    .reduce((redactedText, secret) => redactedText.replaceAll(secret, REDACTION_PLACEHOLDER), text);
}

/** Model input is not redacted, so that a run can be reproduced from its job record. */
export function redactOption(name: string, value: unknown): unknown {
  if (typeof value !== "string" || MODEL_INPUT_OPTIONS.includes(name)) return value;
  return redactSecrets(value);
}

/** If the message contains a secret, drops the stack and cause, which also contain it. */
export function throwRedacted(error: unknown): never {
  if (!(error instanceof CerlError)) throw error;
  const message = redactSecrets(error.message);
  throw message === error.message ? error : new CerlError(message);
}
