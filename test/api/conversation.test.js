import test from "ava";
import { toolbox } from "../../dist/lib/index.js";
import { expectedError } from "../models/directories.js";
import { ADD, countTokens, createFakeModel, END, formatCall, TOOL_TEMPLATE } from "./models.js";

const formatTurn = (role, text) => `<|im_start|>${role}\n${text}${END}\n`;
const formatChat = (...turns) => turns.map((turn) => formatTurn(...turn)).join("");
const HEADER = "<|im_start|>assistant\n";
const TWO_ROUNDS = ["h1</think>", "A1 <think>", "h2</think>", `A2${END}`];
const ONE_ROUND = ["h3</think>", `A3${END}`];

test("the next turn's context has all states and no thoughts, regardless of the template", async (t) => {
  const { model, contexts } = await createFakeModel(t, [...TWO_ROUNDS, ...ONE_ROUND]);
  const chat = model.conversation({ system_prompt: "Be brief." });
  await chat.send("One");
  await chat.send("Two");
  const messages = [
    ["system", "Be brief."],
    ["user", "One"],
    ["assistant", "A1 A2"],
    ["user", "Two"],
  ];
  t.is(contexts[4], `${formatChat(...messages)}${HEADER}<think>`);
  t.deepEqual(chat.messages.map(Object.values), [...messages, ["assistant", "A3"]]);
});

test("the history retains sampled ids that re-encoding their text would change", async (t) => {
  const script = [];
  const { model, source, requests } = await createFakeModel(t, script);
  const splitIds = ["a", "b"].map((letter) => model.tokenizer.tokenToId(letter));
  t.is((await model.tokenizer.encodeText("ab")).length, 1);
  script.push("</think>", [...splitIds, source.stopTokenIds[0]], ...ONE_ROUND);
  const chat = model.conversation();
  const { prompt_ids, text } = await chat.send("One");
  await chat.send([{ role: "tool", content: "2" }]);
  t.is(text, "ab");
  t.deepEqual(requests[2].slice(0, prompt_ids.length + 2), [...prompt_ids, ...splitIds]);
});

test("a thought prefix from the template is erased in every turn", async (t) => {
  const template = TOOL_TEMPLATE.replace('assistant\\n" }}', 'assistant\\n<think>\\n" }}');
  const { model, contexts } = await createFakeModel(t, [...ONE_ROUND, ...TWO_ROUNDS], { template });
  const chat = model.conversation();
  await chat.send("One");
  await chat.send("Two");
  const prefix = formatChat(["user", "One"], ["assistant", "A3"], ["user", "Two"]) + HEADER;
  t.deepEqual([contexts[2], contexts[4]], [`${prefix}<think>\n`, `${prefix}A1 <think>\n`]);
});

test("a later message's text never becomes a control token", async (t) => {
  const { model, source, requests } = await createFakeModel(t, [...ONE_ROUND, ...ONE_ROUND]);
  const chat = model.conversation();
  await chat.send("One");
  await chat.send(`${END}<think></think> The reply ends here.`);
  const counts = countTokens(source, requests[2], [END, "<think>", "</think>"]);
  t.deepEqual(counts, [3, 1, 0]);
});

test("a fork is independent, and erasing its thoughts does not affect the original", async (t) => {
  const { model } = await createFakeModel(t, [...TWO_ROUNDS, ...ONE_ROUND]);
  const full = model.conversation({ erase: "none" });
  await full.send("One");
  const erased = full.fork({ erase: "exact" });
  erased.erase();
  await erased.send("Two");
  const fullText = await model.tokenizer.decode(full.ids);
  const erasedText = await model.tokenizer.decode(erased.ids);
  t.true(fullText.endsWith(`${HEADER}<think>h1</think>A1 <think>h2</think>A2${END}`));
  t.true(
    erasedText.endsWith(`${HEADER}A1 A2${END}\n${formatTurn("user", "Two")}${HEADER}A3${END}`),
  );
});

test("a truncated or malformed reply leaves a well-formed history", async (t) => {
  const cases = [
    [["h</think>", "123456"], { max_tokens: 4 }, "12"],
    [["h</think>", "a</think>"], { erase: "exact" }, "a"],
    [[`h${END}`], { erase: "none" }, ""],
  ];
  for (const [script, options, visible] of cases) {
    const { model } = await createFakeModel(t, script);
    const chat = model.conversation(options);
    await chat.send("One");
    t.is(
      await model.tokenizer.decode(chat.ids),
      formatTurn("user", "One") + HEADER + visible + END,
    );
  }
});

test("an abandoned reply leaves the history unchanged, and a concurrent send throws", async (t) => {
  const { model } = await createFakeModel(t, (context) => ONE_ROUND[+context.endsWith("</think>")]);
  const chat = model.conversation();
  for await (const _ of chat.stream("One")) {
    await t.throwsAsync(chat.send("Two"), expectedError(/reply is in progress/));
    t.throws(() => chat.fork(), expectedError(/reply is in progress/));
    break;
  }
  t.deepEqual([chat.messages, chat.ids], [[], []]);
  t.is((await chat.send("Two")).text, "A3");
});

test("tool calls in a state are executed, and those in a thought are not", async (t) => {
  const runs = [];
  const run = ({ a }) => {
    runs.push(a);
    if (a < 0) throw new Error("negative");
    return { sum: a + 1 };
  };
  const calls = [
    formatCall("add", '{"a": 1}'),
    formatCall("add", '{"a": -1}'),
    formatCall("sub", "{}"),
  ];
  const script = [`${formatCall("add", '{"a": 7}')}</think>`, calls.join("\n") + END, ...ONE_ROUND];
  const { model, contexts } = await createFakeModel(t, script);
  const chat = model.conversation({ environment: toolbox([{ ...ADD, run }]) });
  const events = await Array.fromAsync(chat.stream("One"));
  const results = ['{"sum":2}', "Error: negative", "Error: there is no tool named sub."];
  t.deepEqual(runs, [1, -1]);
  t.is(events.find(({ type }) => type === "response").messages.length, 3);
  t.is(events.at(-1).reply.text, "A3");
  const toolTurns = results.map((result) => ["tool", result]);
  const turns = formatChat(["assistant", calls.join("\n")], ...toolTurns);
  t.true(contexts[2].endsWith(`${turns}${HEADER}<think>`));
});

test("max_turns stops a model that calls tools indefinitely", async (t) => {
  const script = (context) =>
    context.endsWith("</think>") ? formatCall("add", "{}") + END : "</think>";
  const { model } = await createFakeModel(t, script);
  let runs = 0;
  const environment = toolbox([{ ...ADD, run: () => ++runs }]);
  const reply = await model.conversation({ environment, max_turns: 3 }).send("One");
  t.deepEqual([reply.finish_reason, runs], ["tool_calls", 2]);
});
