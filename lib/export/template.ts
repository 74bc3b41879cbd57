import { CerlError, getErrorMessage } from "../common/errors.js";
import { END_THINK, THINK } from "../rollout/tags.js";
import { compileTemplate } from "../tokenizer/template.js";
import type { Message } from "../tokenizer/types.js";

const HEADER = "{#- From cerl: an assistant's message keeps every state and no thought. -#}";

/** The text that a template inserts before a reply. */
interface ReplyLayout {
  /** The generation prompt, without a trailing `<think>`. */
  generationPrompt: string;
  /** An empty thought inserted after `generationPrompt` in previous replies only. */
  emptyThought: string;
  whitespace: string;
}

type ProbeRenderer = (messages: readonly Message[], addGenerationPrompt: boolean) => string;

const QUESTION: Message = { role: "user", content: "First question." };
const FOLLOW_UP: Message = { role: "user", content: "Second question." };
const REPLY: Message = { role: "assistant", content: "Plain reply." };
const THOUGHT = "Scratch work.";
const STATES = ["\nFirst state.\n", "Second state.\n", "Answer."];

/** Replaces each reply that has think tags with a marker, so the template cannot truncate it. */
const MASK_REPLIES_TEMPLATE = `
{%- set cerl = namespace(messages=[], replies=[], mark="", reply="", rewrites=false) %}
{#- One of these marks is in nobody's text. #}
{%- set cerl_given = [messages, tools if tools else none] | string %}
{%- for number in range(cerl_given.split("<cerl:") | length) %}
    {%- if not cerl.mark and ("<cerl:" ~ number ~ ">") not in cerl_given %}
        {%- set cerl.mark = "<cerl:" ~ number ~ ">" %}
    {%- endif %}
{%- endfor %}
{#- A list grows only by being copied, so one that needs no change is left alone. #}
{%- for message in messages if message.role == "assistant" %}
    {%- set has_more_fields = (message | length) > (3 if "tool_calls" in message else 2) %}
    {%- if has_more_fields or message.content is not string or "think>" in message.content %}
        {%- set cerl.rewrites = true %}
    {%- endif %}
{%- endfor %}
{%- for message in (messages if cerl.rewrites else []) %}
    {%- if message.role == "assistant" %}
        {%- set cerl.reply = message.content %}
        {%- if cerl.reply and cerl.reply is not string %}
            {%- set cerl.reply = cerl.reply | selectattr("type", "equalto", "text") | map(attribute="text") | join %}
        {%- endif %}
        {%- if cerl.reply and ("${THINK}" in cerl.reply or "${END_THINK}" in cerl.reply) %}
            {%- set states %}
                {%- for round in cerl.reply.split("${THINK}") %}
                    {%- if loop.first and "${END_THINK}" not in round %}
                        {{- round }}
                    {%- else %}
                        {{- round.split("${END_THINK}")[1:] | join }}
                    {%- endif %}
                {%- endfor %}
            {%- endset %}
            {%- set cerl.reply = (cerl.mark ~ (cerl.replies | length) ~ cerl.mark) if states else "" %}
            {%- set cerl.replies = cerl.replies + [states] %}
        {%- endif %}
        {#- Other fields, such as reasoning_content, are left out. #}
        {%- if "tool_calls" in message %}
            {%- set cerl.messages = cerl.messages + [{"role": "assistant", "content": cerl.reply, "tool_calls": message.tool_calls}] %}
        {%- else %}
            {%- set cerl.messages = cerl.messages + [{"role": "assistant", "content": cerl.reply}] %}
        {%- endif %}
    {%- else %}
        {%- set cerl.messages = cerl.messages + [message] %}
    {%- endif %}
{%- endfor %}
{%- set messages = cerl.messages if cerl.rewrites else messages %}
{#- The model's own template runs from here to the matching endset. #}
{%- set cerl_text %}
`;

const RESTORE_REPLIES_TEMPLATE = `
{%- for piece in cerl_text.split(cerl.mark) %}
    {{- piece if loop.index0 is even else cerl.replies[piece | int] }}
{%- endfor %}`;

const OPEN_THOUGHT_TEMPLATE = `
{#- In training the thought was opened for the model, so it has not learnt to open one. #}
{%- if add_generation_prompt and enable_thinking is not false %}
    {{- "${THINK}" }}
{%- endif %}`;

function createEmptyThoughtFilter({ generationPrompt, emptyThought }: ReplyLayout): string {
  if (!emptyThought) return "";
  const [prefix, thought] = [generationPrompt, emptyThought].map((text) => JSON.stringify(text));
  return `
{#- An empty thought stays only in the generation prompt, where it turns thinking off. #}
{%- set cerl_closed = add_generation_prompt and cerl_text.endswith(${prefix} ~ ${thought}) %}
{%- set cerl_text = cerl_text.replace(${prefix} ~ ${thought}, ${prefix}) ~ (${thought} if cerl_closed else "") %}`;
}

function createWhitespaceFilter({ whitespace }: ReplyLayout): string {
  if (!whitespace) return "";
  return `
{%- set cerl_text = cerl_text.replace(${JSON.stringify(whitespace)} ~ cerl.mark, cerl.mark) %}`;
}

/** Adapts `template` to a `set` block, replacing the position-dependent `generation` tags. */
function embedTemplate(template: string): string {
  const body = template
    .replace(/\r?\n$/, "")
    .replace(/(\{%[-+]?\s*)generation(\s*[-+]?%\})/g, "$1if true$2")
    .replace(/(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})/g, "$1endif$2");
  return `${body}{{ "" }}\n{%- endset %}`;
}

function compileProbe(template: string): ProbeRenderer {
  const renderPrompt = compileTemplate(template, "rendering");
  const defaultVariables = { tools: null, documents: null, bos_token: "", eos_token: "" };
  return (messages, addGenerationPrompt) =>
    renderPrompt({ ...defaultVariables, messages, add_generation_prompt: addGenerationPrompt }, 0);
}

function inferLayout(render: ProbeRenderer): ReplyLayout {
  const question = render([QUESTION], false);
  const prompt = render([QUESTION], true).replace(new RegExp(`${THINK}\\s*$`), "");
  const prefixes = [render([QUESTION, REPLY], false), render([QUESTION, REPLY, FOLLOW_UP], true)]
    .filter((text) => text.startsWith(prompt) && text.includes(REPLY.content))
    .map((text) => text.slice(prompt.length, text.indexOf(REPLY.content)));
  return {
    generationPrompt: prompt.startsWith(question) ? prompt.slice(question.length) : "",
    emptyThought: prefixes.find((prefix) => prefix.includes(END_THINK)) ?? "",
    whitespace: prefixes.find((prefix) => /^\s+$/.test(prefix)) ?? "",
  };
}

function checkStatesPreserved(renderPrompt: ProbeRenderer): void {
  const content = STATES.map((state) => THINK + THOUGHT + END_THINK + state).join("");
  const text = renderPrompt([QUESTION, { ...REPLY, content }, FOLLOW_UP], true);
  if (text.includes(STATES.join("")) && !text.includes(THOUGHT)) return;
  throw new Error("the prompt omits the previous reply");
}

/**
 * Wraps `template` to render an assistant message's states verbatim and omit its thoughts. The
 * original template still renders system messages and tools.
 */
export function wrapChatTemplate(template: string, modelName: string): string {
  if (template.startsWith(HEADER)) return template;
  try {
    const layout = inferLayout(compileProbe(template));
    const wrappedTemplate = [
      HEADER,
      MASK_REPLIES_TEMPLATE,
      embedTemplate(template),
      createEmptyThoughtFilter(layout),
      createWhitespaceFilter(layout),
      RESTORE_REPLIES_TEMPLATE,
      template.includes(THINK) || template.includes(END_THINK) ? "" : OPEN_THOUGHT_TEMPLATE,
    ].join("");
    checkStatesPreserved(compileProbe(wrappedTemplate));
    return wrappedTemplate;
  } catch (error) {
    throw new CerlError(
      `Cannot wrap the chat template of ${modelName}: ${getErrorMessage(error)}. ` +
        "Provide a chat_template.jinja that renders a user, assistant, user conversation.",
      { cause: error },
    );
  }
}
