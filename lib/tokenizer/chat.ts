import { z } from "zod";
import { CerlError } from "../common/errors.js";
import { formatPythonJson, parsePythonJson, removeMarkers } from "../common/exact-json.js";
import { parseJson } from "../common/json.js";
import {
  CHAT_TEMPLATE,
  CONFIG,
  GENERATION_CONFIG,
  type ModelFiles,
  TOKENIZER_CONFIG,
} from "../hub/files.js";
import { compileTemplate, type RenderFunction } from "./template.js";
import { checkTextLength, type ModelTokenizer } from "./tokenizer.js";
import { PROBE_CALL, serializeTool, ToolFormat } from "./tool-format.js";
import type { Message, Tool, ToolCall } from "./types.js";

const MAX_MESSAGES = 10_000;
const PROBE_REPLY = "The reply ends here.";
const PROBE_MESSAGES: readonly Message[] = [
  { role: "user", content: "Hello." },
  { role: "assistant", content: PROBE_REPLY },
];

type MaskFunction = (text: string) => string;

interface Conversation {
  messages: readonly Message[];
  tools: readonly Tool[];
}

/** Fallback for a base model without a chat template. */
const FALLBACK_TEMPLATE = String.raw`{% for message in messages %}
{% if message.role == "system" %}{{ message.content + "\n\n" }}
{%- elif message.role == "assistant" %}{{ "Assistant:" + message.content + (eos_token or "") + "\n\n" }}
{%- else %}{{ (message.role | capitalize) + ": " + message.content + "\n\n" }}
{%- endif %}
{% endfor %}
{% if add_generation_prompt %}Assistant:{% endif %}
`;

const templateSchema = z.object({
  chat_template: z
    .union([z.string(), z.array(z.object({ name: z.string(), template: z.string() }))])
    .nullish(),
});
const stopSchema = z.object({ eos_token_id: z.union([z.int(), z.array(z.int())]).nullish() });

function getModelTemplate(model: ModelFiles): string | undefined {
  const fileTemplate = model.files.get(CHAT_TEMPLATE);
  if (fileTemplate) return fileTemplate;
  const sourceLocation = `${model.name}/${TOKENIZER_CONFIG}`;
  const text = model.files.get(TOKENIZER_CONFIG) ?? "{}";
  const templates = parseJson(templateSchema, text, sourceLocation).chat_template;
  if (!Array.isArray(templates)) return templates || undefined;
  const entry = templates.find(({ name }) => name === "default");
  if (!entry) throw new CerlError(`${sourceLocation} has no chat template named "default".`);
  return entry.template;
}

function countCharacters({ messages, tools }: Conversation): number {
  const texts = messages.flatMap(({ content, tool_calls = [] }) => [
    content,
    ...tool_calls.flatMap((call) => [call.name, call.arguments]),
  ]);
  return [...texts, ...tools.map(serializeTool)].reduce((sum, text) => sum + text.length, 0);
}

function parseArguments(call: ToolCall, maskText: MaskFunction): object {
  return parsePythonJson(call.arguments, `The arguments of a call of ${call.name}`, maskText);
}

/** Converts a message to the format that transformers passes to a template. */
function toTemplateMessage(
  { role, content, tool_calls = [] }: Message,
  maskText: MaskFunction,
): object {
  const calls = tool_calls.map((call) => ({
    type: "function",
    function: { name: maskText(call.name), arguments: parseArguments(call, maskText) },
  }));
  return { role, content: maskText(content), ...(calls.length > 0 ? { tool_calls: calls } : {}) };
}

/** Encodes conversations to token ids with the model's chat template. */
export class Chat {
  /** The fallback template, or undefined if the model has a chat template. */
  readonly fallbackTemplate: string | undefined;
  /** All declared stop token ids. The first is the assistant's end-of-turn token. */
  readonly stopTokenIds: readonly number[];
  readonly #model: ModelFiles;
  readonly #tokenizer: ModelTokenizer;
  readonly #render: RenderFunction;
  readonly #hasTurnEndToken: boolean;
  #toolFormat: ToolFormat | undefined;

  constructor(model: ModelFiles, tokenizer: ModelTokenizer) {
    // As in transformers, only the template adds BOS, so it is never duplicated.
    const fallback = (tokenizer.addsBos ? "{{ bos_token }}" : "") + FALLBACK_TEMPLATE;
    const modelTemplate = getModelTemplate(model);
    this.fallbackTemplate = modelTemplate ? undefined : fallback;
    this.#model = model;
    this.#tokenizer = tokenizer;
    this.#render = compileTemplate(modelTemplate ?? fallback, `The chat template of ${model.name}`);
    const declaredIds = this.#getDeclaredStopIds();
    const turnEndId = this.#getTokenIdsAfterReply().find((id) => declaredIds.includes(id));
    this.stopTokenIds = [...new Set([turnEndId ?? declaredIds[0], ...declaredIds])];
    this.#hasTurnEndToken = turnEndId !== undefined;
  }

  get toolFormat(): ToolFormat {
    const reply: Message = { role: "assistant", content: "", tool_calls: [PROBE_CALL] };
    const probeMessages = [PROBE_MESSAGES[0], reply];
    this.#toolFormat ??= ToolFormat.infer(
      this.#renderText(probeMessages, [], false),
      this.#model.name,
    );
    return this.#toolFormat;
  }

  async encodePrompt(messages: readonly Message[], tools: readonly Tool[] = []): Promise<number[]> {
    const conversation = this.#prepareConversation(messages, tools);
    return this.#tokenizer.encodeTemplate((maskText) =>
      this.#renderText(conversation.messages, conversation.tools, true, maskText),
    );
  }

  /** Encodes `messages` and the delimiters between a reply's stop token and the next reply. */
  async encodeTurn(messages: readonly Message[]): Promise<number[]> {
    const probeMessages = [...PROBE_MESSAGES, ...this.#prepareConversation(messages, []).messages];
    const ids = await this.#tokenizer.encodeTemplate((maskText) => {
      const text = this.#renderText(probeMessages, [], true, maskText);
      const replyIndex = text.indexOf(PROBE_REPLY);
      if (replyIndex >= 0) return text.slice(replyIndex + PROBE_REPLY.length);
      throw new CerlError(`The chat template of ${this.#model.name} omits previous replies.`);
    });
    return this.#hasTurnEndToken ? ids.slice(ids.indexOf(this.stopTokenIds[0]) + 1) : ids;
  }

  /** Encodes a state and its tool `calls` in the model's format, without the stop token. */
  encodeReply(content: string, calls: readonly ToolCall[]): Promise<number[]> {
    return this.#tokenizer.encodeTemplate((maskText) => {
      const maskedCalls = calls.map((call) => ({
        name: maskText(call.name),
        arguments: formatPythonJson(parseArguments(call, maskText)),
      }));
      return this.toolFormat.formatReply(maskText(content), maskedCalls);
    });
  }

  /** Encodes the prefix of a tool call: up to its name, or up to its arguments if `name` is set. */
  encodeCallStart(name: string | undefined): Promise<number[]> {
    return this.#tokenizer.encodeTemplate((maskText) =>
      this.toolFormat.formatCallPrefix(name && maskText(name)),
    );
  }

  #getDeclaredStopIds(): number[] {
    const { name, files } = this.#model;
    const { specialTokens, size } = this.#tokenizer;
    const configIds = [GENERATION_CONFIG, CONFIG].flatMap(
      (fileName) =>
        parseJson(stopSchema, files.get(fileName) ?? "{}", `${name}/${fileName}`).eos_token_id,
    );
    const eosId = specialTokens.eos_token && this.#tokenizer.tokenToId(specialTokens.eos_token);
    const declaredIds = [eosId, ...configIds].filter(
      (id): id is number => typeof id === "number" && id >= 0 && id < size,
    );
    if (declaredIds.length === 0) {
      throw new CerlError(
        `${name} declares no stop token. Set eos_token_id in its ${GENERATION_CONFIG}.`,
      );
    }
    return declaredIds;
  }

  #getTokenIdsAfterReply(): number[] {
    try {
      const [, suffix = ""] = this.#renderText(PROBE_MESSAGES, [], false).split(PROBE_REPLY);
      return this.#tokenizer.splitAddedTokens(suffix).filter((part) => typeof part === "number");
    } catch {
      // A template may throw on `PROBE_MESSAGES` only, for example if it requires a system message.
      return [];
    }
  }

  /** Inlines tools as plain messages if the template would silently drop them. */
  #prepareConversation(messages: readonly Message[], tools: readonly Tool[]): Conversation {
    if (messages.length === 0 || messages.length > MAX_MESSAGES) {
      throw new CerlError(`Expected 1 to ${MAX_MESSAGES} messages, got ${messages.length}.`);
    }
    checkTextLength(countCharacters({ messages, tools }));
    const hasCalls = messages.some(({ role, tool_calls }) => role === "tool" || tool_calls?.length);
    const usesTools = tools.length > 0 || hasCalls;
    if (!usesTools || this.toolFormat.isTemplateSupported) return { messages, tools };
    return { messages: this.toolFormat.toPlainMessages(messages, tools), tools: [] };
  }

  #renderText(
    messages: readonly Message[],
    tools: readonly Tool[],
    addGenerationPrompt: boolean,
    maskText: MaskFunction = (text) => text,
  ): string {
    const definitions = tools.map((tool) =>
      parsePythonJson(serializeTool(tool), "A tool", maskText),
    );
    const variables = {
      messages: messages.map((message) => toTemplateMessage(message, maskText)),
      add_generation_prompt: addGenerationPrompt,
      tools: tools.length > 0 ? definitions : null,
      documents: null,
      ...this.#tokenizer.specialTokens,
    };
    return removeMarkers(this.#render(variables, countCharacters({ messages, tools })));
  }
}
