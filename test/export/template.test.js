import test from "ava";
import * as fc from "fast-check";
import { wrapChatTemplate } from "../../dist/lib/export/template.js";
import { compileTemplate } from "../../dist/lib/tokenizer/template.js";
import {
  CALLS,
  createReply,
  createUserMessage,
  SPACE_PREFIXED,
  THINK_PREFIXED,
  TOOLS,
  TRUNCATING,
} from "./templates.js";

function compileChat(template) {
  const render = compileTemplate(template, "The template");
  return (messages, overrides) =>
    render({ messages, tools: null, add_generation_prompt: false, ...overrides }, 0);
}

const compileWrapped = (template) => compileChat(wrapChatTemplate(template, "m"));
const renderOriginal = compileChat(TRUNCATING);
const renderWrapped = compileWrapped(TRUNCATING);
const QUESTION = createUserMessage("q");
const FOLLOW_UP = createUserMessage("r");
const PROMPT = { add_generation_prompt: true };
const TWO_ROUNDS = "<think>H1</think>A1\n<think>H2</think>A2";

test("wrapping a template that keeps only the last state preserves all states", (t) => {
  const messages = [QUESTION, createReply(TWO_ROUNDS), FOLLOW_UP];
  t.false(renderOriginal(messages).includes("A1"));
  t.is(renderWrapped(messages), renderOriginal([QUESTION, createReply("A1\nA2"), FOLLOW_UP]));
});

test("states follow the generation prompt verbatim, for any number of rounds", async (t) => {
  const atoms = fc.constantFrom("a", " ", "\n", "é", "<cerl:0>", "<cerl:1>", "0", "{{ 1 }}", "<");
  const text = fc.array(atoms, { minLength: 1, maxLength: 5 }).map((parts) => parts.join(""));
  const rounds = fc.array(fc.tuple(text, text), { minLength: 1, maxLength: 6 });
  for (const [template, end] of [
    [TRUNCATING, "<|im_end|>\n"],
    [THINK_PREFIXED, "\n"],
    [SPACE_PREFIXED, ";"],
  ]) {
    const render = compileWrapped(template);
    const checkRendering = (question, pairs, isOpened) => {
      const prompt = compileChat(template)([createUserMessage(question)], PROMPT).replace(
        /<think>\n$/,
        "",
      );
      const reply = pairs.map(([thought, state]) => `<think>${thought}</think>${state}`).join("");
      const content = isOpened ? reply.slice("<think>".length) : reply;
      const messages = [createUserMessage(question), createReply(content)];
      const expected = prompt + pairs.map(([, state]) => state).join("") + end;
      return render(messages) === expected && render([...messages, FOLLOW_UP]).startsWith(expected);
    };
    const property = fc.property(text, rounds, fc.boolean(), checkRendering);
    await t.notThrowsAsync(fc.assert(property, { seed: 1 }));
  }
});

test("a thought is removed if unclosed, in reasoning_content or in content parts", (t) => {
  const render = (reply) => renderWrapped([QUESTION, reply, FOLLOW_UP]);
  const expected = render(createReply("A1"));
  t.is(render(createReply("<think>H1</think>A1<think>H2")), expected);
  t.is(render(createReply("A1", { reasoning_content: "H1" })), expected);
  t.is(render(createReply([{ type: "text", text: "<think>H1</think>A1" }])), expected);
  t.is(render(createReply("<think>H1")), render(createReply("")));
});

test("system messages, tools and tags in user text render unchanged", (t) => {
  const createMessages = (first) => [
    { role: "system", content: "Be brief." },
    createUserMessage("Is <think>this</think> kept?"),
    createReply(first, { tool_calls: CALLS }),
    { role: "tool", content: "<think>3</think>" },
    createReply(null, { tool_calls: CALLS }),
    { role: "tool", content: "4" },
  ];
  for (const overrides of [{}, { enable_thinking: false }]) {
    const variables = { ...PROMPT, tools: TOOLS, ...overrides };
    const expected = renderOriginal(createMessages("A1\nA2"), variables);
    t.is(renderWrapped(createMessages(TWO_ROUNDS), variables), expected);
  }
});

test("no empty thought precedes the last reply or tool call", (t) => {
  for (const reply of [createReply("A"), createReply("", { tool_calls: CALLS })]) {
    t.regex(renderOriginal([QUESTION, reply]), /<think>/);
    t.notRegex(renderWrapped([QUESTION, reply]), /think>/);
  }
});

test("<think> is appended only if the original template has no think tags", (t) => {
  const render = compileWrapped(SPACE_PREFIXED);
  t.is(render([QUESTION], PROMPT), "[user] q;[assistant]<think>");
  t.is(render([QUESTION], { ...PROMPT, enable_thinking: false }), "[user] q;[assistant]");
  for (const template of [TRUNCATING, THINK_PREFIXED]) {
    t.is(compileWrapped(template)([QUESTION], PROMPT), compileChat(template)([QUESTION], PROMPT));
  }
});

test("wrapping a template is idempotent", (t) => {
  const wrapped = wrapChatTemplate(TRUNCATING, "m");
  t.is(wrapChatTemplate(wrapped, "m"), wrapped);
});

test("wrapping a template that omits replies or raises an exception throws", (t) => {
  t.throws(() => wrapChatTemplate("{{ messages[-1].content }}", "m"), {
    name: "CerlError",
    message: /template of m: the prompt omits the previous reply/,
  });
  t.throws(() => wrapChatTemplate('{{ raise_exception("No.") }}', "m"), { message: /failed: No/ });
});
