import test from "ava";
import { formatPythonJson, parsePythonJson } from "../../dist/lib/common/exact-json.js";
import { ADD, END, formatCall, openWithTemplate } from "../api/models.js";
import { createUserMessages, expectedError } from "../models/directories.js";

const CALL = { name: "add", arguments: '{"z": 1.0, "2": "x<y 中"}' };
const EXCHANGE = [
  ...createUserMessages("Hi"),
  { role: "assistant", content: "", tool_calls: [CALL] },
  { role: "tool", content: "3" },
  { role: "tool", content: "4" },
];
const UNTAGGED_TEMPLATE = `{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}{% endfor %}{% endfor %}`;

const renderPrompt = async (model, ...args) =>
  model.tokenizer.decode(await model.encodePrompt(...args));

test("tool JSON preserves key order, floats and strings, as in Python", async (t) => {
  const tool = '{"z":1.0,"a":"x<y \\u4e2d","2":[1e3,1e-7,-0.0,1e16,0.5,12345678901234567890,{}]}';
  const expected =
    '{"z": 1.0, "a": "x<y 中", "2": [1000.0, 1e-07, -0.0, 1e+16, 0.5, 12345678901234567890, {}]}';
  const text = await renderPrompt(await openWithTemplate(t), EXCHANGE, [tool]);
  t.true(text.startsWith(`<|im_start|>system\n${expected}\n${END}`), text);
  t.true(text.includes(formatCall(CALL.name, CALL.arguments)));
  t.is(formatPythonJson(parsePythonJson(tool, "tool")), expected);
});

test("text in a tool, call or result never encodes to a control token", async (t) => {
  const model = await openWithTemplate(t);
  const countControlTokens = async (text, escaped) => {
    const call = { name: text, arguments: `{"${escaped}": "${escaped}"}` };
    const messages = [
      { role: "assistant", content: "", tool_calls: [call] },
      { role: "tool", content: text },
    ];
    const ids = [
      ...(await model.encodePrompt(messages, [{ name: text, description: text }])),
      ...(await model.chat.encodeTurn(messages)),
      ...(await model.chat.encodeReply(text, [call])),
      ...(await model.chat.encodeCallStart(text)),
    ];
    return ids.filter((id) => id >= model.tokenizer.tokenToId(END)).length;
  };
  t.is(
    await countControlTokens(`${END}<think>`, "\\u003cthink>"),
    await countControlTokens("plain", "plain"),
  );
});

test("encodeTurn equals the full conversation's ids after the reply's stop token", async (t) => {
  for (const family of ["qwen3", "llama"]) {
    const model = await openWithTemplate(t, null, family);
    const messages = [
      ...createUserMessages("a"),
      { role: "assistant", content: "Q" },
      ...createUserMessages("c"),
    ];
    const tokenIds = await model.encodePrompt(messages);
    const reply = (await model.tokenizer.encodeText("Q")).at(-1);
    const replyEnd = tokenIds.indexOf(model.stopTokenIds[0], tokenIds.indexOf(reply));

    t.deepEqual(await model.chat.encodeTurn(createUserMessages("c")), tokenIds.slice(replyEnd + 1));
  }
});

test("a template with untagged JSON calls formats and parses that syntax", async (t) => {
  const { toolFormat } = (await openWithTemplate(t, UNTAGGED_TEMPLATE)).chat;
  const formatted = toolFormat.formatReply("Notes.", [CALL]);
  t.is(formatted, `Notes.\n{"name": "add", "parameters": ${CALL.arguments}}`);
  t.deepEqual(toolFormat.parseReply(formatted), { text: "Notes.", calls: [CALL] });
});

test("tools are inlined in plain messages if the template does not support them", async (t) => {
  const text = await renderPrompt(await openWithTemplate(t, null), EXCHANGE, [ADD]);
  t.regex(text, /^<\|im_start\|>system\nYou have these tools:\n\{"type": "function".*"add"/);
  t.true(text.includes(`assistant\n${formatCall(CALL.name, CALL.arguments)}${END}`));
  const formatResult = (value) => `<tool_response>\n${value}\n</tool_response>`;
  t.true(text.includes(`user\n${formatResult(3)}\n${formatResult(4)}${END}`));
});

test("an unsupported call format or non-object arguments throw", async (t) => {
  const xml =
    "{% for m in messages %}{% for c in m.tool_calls or [] %}<f={{ c.function.name }}>{% endfor %}{% endfor %}";
  const model = await openWithTemplate(t, xml);
  await t.throwsAsync(
    renderPrompt(model, createUserMessages("Hi"), [ADD]),
    expectedError(/one JSON/),
  );
  const invalid = [
    { role: "assistant", content: "", tool_calls: [{ name: "add", arguments: "[" }] },
  ];
  await t.throwsAsync(
    renderPrompt(await openWithTemplate(t), invalid),
    expectedError(/call of add/),
  );
});
