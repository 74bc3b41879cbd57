import { CerlError } from "../common/errors.js";
import { formatPythonJson, parsePythonJson } from "../common/exact-json.js";
import { isObject } from "../common/json.js";
import type { Message, Tool, ToolCall } from "./types.js";

export const PROBE_CALL: ToolCall = { name: "probe_tool", arguments: '{"probe": 1}' };
const PROBE_CALL_PATTERN =
  /(<([^<>\s]+)>\s*)?\{"name": "probe_tool", "(\w+)": \{\s*"probe": 1\s*\}\}(\s*<\/\2>)?/;
const NAME_KEY = '{"name"';

/** Serializes `tool` in the format that chat templates expect. */
export function serializeTool(tool: Tool): string {
  if (typeof tool === "string") return tool;
  const { name, description, parameters } = tool;
  return JSON.stringify({ type: "function", function: { name, description, parameters } });
}

/** A model's tool call syntax: one JSON object, optionally enclosed in tags. */
export class ToolFormat {
  /** The prefix of every tool call. */
  readonly callPrefix: string;

  private constructor(
    /** False if the template does not support tools, which are then inlined in plain messages. */
    readonly isTemplateSupported: boolean,
    readonly openTag: string,
    readonly closeTag: string,
    readonly argumentsKey: string,
  ) {
    this.callPrefix = openTag.trim() || NAME_KEY;
  }

  /** Infers the format from `renderedText`, the template's output for `PROBE_CALL`. */
  static infer(renderedText: string, modelName: string): ToolFormat {
    if (!renderedText.includes(PROBE_CALL.name)) {
      return new ToolFormat(false, "<tool_call>\n", "\n</tool_call>", "arguments");
    }
    const [match, openTag, , argumentsKey, closeTag] = PROBE_CALL_PATTERN.exec(renderedText) ?? [];
    if (match)
      return new ToolFormat(true, (closeTag && openTag) ?? "", closeTag ?? "", argumentsKey);
    throw new CerlError(
      `The chat template of ${modelName} has an unsupported tool call format. ` +
        "Expected one JSON object with a name and arguments.",
    );
  }

  /** Formats a call's prefix up to the name value, or up to the arguments if `name` is set. */
  formatCallPrefix(name?: string): string {
    const suffix = name === undefined ? "" : ` ${JSON.stringify(name)}, "${this.argumentsKey}":`;
    return `${this.openTag}${NAME_KEY}:${suffix}`;
  }

  formatReply(content: string, calls: readonly ToolCall[] = []): string {
    const formattedCalls = calls.map(
      (call) => `${this.formatCallPrefix(call.name)} ${call.arguments}}${this.closeTag}`,
    );
    return [content, ...formattedCalls].filter(Boolean).join("\n");
  }

  /** Splits `state` into tool calls and text. An incomplete or invalid call remains text. */
  parseReply(state: string): { text: string; calls: ToolCall[] } {
    const closingTag = this.closeTag.trim();
    const prefix = this.callPrefix;
    const [leadingText, ...rest] = closingTag ? state.split(prefix) : splitOnce(state, prefix);
    const calls: ToolCall[] = [];
    let text = leadingText;
    for (const part of rest) {
      const [json, suffix] = closingTag ? splitOnce(part, closingTag) : [prefix + part, ""];
      const call = suffix === undefined ? undefined : parseCall(json);
      if (call) calls.push(call);
      text = call ? text.trimEnd() + suffix.trimEnd() : text + prefix + part;
    }
    return { text, calls };
  }

  /** Converts tools, calls and results to plain messages, which any template can render. */
  toPlainMessages(messages: readonly Message[], tools: readonly Tool[]): Message[] {
    const plainMessages: Message[] = [];
    for (const [index, { role, content, tool_calls }] of messages.entries()) {
      if (role !== "tool") {
        plainMessages.push({ role, content: this.formatReply(content, tool_calls) });
        continue;
      }
      const previousResults =
        messages[index - 1]?.role === "tool" ? `${plainMessages.pop()?.content}\n` : "";
      const result = `<tool_response>\n${content}\n</tool_response>`;
      plainMessages.push({ role: "user", content: previousResults + result });
    }
    if (tools.length === 0) return plainMessages;
    const systemPrefix =
      plainMessages[0]?.role === "system" ? `${plainMessages.shift()?.content}\n\n` : "";
    const definitions = tools.map((tool) =>
      formatPythonJson(parsePythonJson(serializeTool(tool), "A tool")),
    );
    const usage = this.formatReply("To call one, write:", [{ name: "NAME", arguments: "{...}" }]);
    const content = `${systemPrefix}You have these tools:\n${definitions.join("\n")}\n\n${usage}`;
    return [{ role: "system", content }, ...plainMessages];
  }
}

function splitOnce(text: string, separator: string): string[] {
  const index = text.indexOf(separator);
  return index < 0 ? [text] : [text.slice(0, index), text.slice(index + separator.length)];
}

function parseCall(json: string): ToolCall | undefined {
  try {
    const { name, ...rest } = parsePythonJson(json, "A tool call");
    const callArguments = rest.arguments ?? rest.parameters ?? {};
    if (typeof name !== "string" || !isObject(callArguments)) return undefined;
    return { name, arguments: formatPythonJson(callArguments) };
  } catch {
    return undefined;
  }
}
