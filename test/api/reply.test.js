import test from "ava";
import * as fc from "fast-check";
import { TextStream } from "../../dist/lib/api/text-stream.js";
import { expectedError } from "../models/directories.js";
import { ADD, createFakeModel, END, formatCall, openWithTemplate } from "./models.js";

const TWO_ROUNDS = ["hidden</think>", "kept. <think>", "again</think>", `done${END}`];
const joinText = (events, type) =>
  events.map((event) => (event.type === type ? event.text : "")).join("");
const PROMPT = `<|im_start|>user\nHi${END}\n<|im_start|>assistant\n`;

test("stream yields each round's thought, state and erasure, then the reply", async (t) => {
  const { model, contexts } = await createFakeModel(t, TWO_ROUNDS);
  const events = await Array.fromAsync(model.stream("Hi"));
  const order = [...new Set(events.map(({ type, round = "" }) => type + round))];
  t.deepEqual(order, ["thought1", "state1", "erasure1", "thought2", "state2", "erasure2", "done"]);
  t.is(joinText(events, "thought"), "hiddenagain");
  t.is(joinText(events, "state"), "kept. done");
  t.like(events.at(-1).reply, { text: "kept. done", finish_reason: "stop", tool_calls: [] });
  t.is(contexts[2], `${PROMPT}kept. <think>`);
});

test("generate returns the same reply as the final stream event", async (t) => {
  const { model } = await createFakeModel(t, [...TWO_ROUNDS, ...TWO_ROUNDS]);
  const streamed = (await Array.fromAsync(model.stream("Hi"))).at(-1).reply;
  t.deepEqual(await model.generate("Hi"), streamed);
});

test("erase none retains thoughts and emits no erasure event", async (t) => {
  const { model, contexts } = await createFakeModel(t, TWO_ROUNDS);
  const events = await Array.fromAsync(model.stream("Hi", { erase: "none" }));
  t.false(events.some(({ type }) => type === "erasure"));
  t.is(contexts[2], `${PROMPT}<think>hidden</think>kept. <think>`);
});

for (const family of ["qwen3", "llama"]) {
  test(`characters split across tokens are emitted complete (${family})`, async (t) => {
    const { tokenizer } = await openWithTemplate(t, null, family);
    const ids = await tokenizer.encodeText("é中🙂 a é");
    t.true(ids.length >= 11);
    const sizes = fc.array(fc.integer({ min: 1, max: 4 }), { maxLength: 20 });
    const property = fc.property(sizes, async (steps) => {
      const stream = new TextStream(tokenizer);
      const chunks = [];
      for (const remaining = [...ids]; remaining.length > 0;) {
        const batch = remaining.splice(0, steps.pop() ?? 1);
        chunks.push(await stream.push(batch, remaining.length === 0));
      }
      t.is(chunks.join(""), "é中🙂 a é");
      t.true(chunks.every((chunk) => chunk.isWellFormed()));
    });
    await fc.assert(property, { seed: 1, numRuns: 20, examples: [[[]]] });
  });
}

test("a stop string that spans tokens truncates a state but not a thought", async (t) => {
  const { model } = await createFakeModel(t, ["x STOP y</think>", `a ST b STOP c${END}`]);
  const events = await Array.fromAsync(model.stream("Hi", { stop: ["STOP"] }));
  const { reply } = events.at(-1);
  t.is(joinText(events, "thought"), "x STOP y");
  t.is(joinText(events, "state"), "a ST b ");
  t.like(reply, { text: "a ST b ", finish_reason: "stop" });
  t.is(await model.tokenizer.decode(reply.segments[1].ids), "a ST b STOP");
});

test("max_tokens counts thoughts and states together", async (t) => {
  for (let max_tokens = 1; max_tokens < 16; max_tokens++) {
    const { model } = await createFakeModel(t, TWO_ROUNDS);
    const reply = await model.generate("Hi", { max_tokens });
    t.like(reply, { finish_reason: "length", usage: { completion_tokens: max_tokens } });
  }
});

test("tool calls are parsed from states only and excluded from the text", async (t) => {
  const calls = `${formatCall("add", '{"a": 1.0}')}\n${formatCall("add", '{"a":9007199254740993}')}`;
  const script = [`${formatCall("hidden", "{}")}</think>`, `Adding.\n${calls}${END}`];
  const { model } = await createFakeModel(t, script);
  const events = await Array.fromAsync(model.stream("Hi", { tools: [ADD] }));
  const expected = [
    { name: "add", arguments: '{"a": 1.0}' },
    { name: "add", arguments: '{"a": 9007199254740993}' },
  ];
  t.is(joinText(events, "state"), "Adding.");
  const emittedCalls = events.flatMap(({ call }) => call ?? []);
  t.deepEqual(emittedCalls, expected);
  t.like(events.at(-1).reply, { finish_reason: "tool_calls", tool_calls: expected });
});

test("an invalid or incomplete tool call remains text", async (t) => {
  for (const text of [
    formatCall("add", "{oops}"),
    formatCall("add", "3"),
    "<tool_call>\n{",
    "a <tool",
  ]) {
    const { model } = await createFakeModel(t, ["</think>", text + END]);
    const reply = await model.generate("Hi", { tools: [ADD] });
    t.deepEqual([reply.text, reply.tool_calls, reply.finish_reason], [text, [], "stop"]);
  }
});

test("max_state_tokens never truncates a tool call", async (t) => {
  for (const max_state_tokens of [3, 8, 30, 45]) {
    const { model } = await createFakeModel(t, [
      "</think>",
      `${formatCall("add", '{"a": 1}')}${END}`,
    ]);
    const reply = await model.generate("Hi", { tools: [ADD], max_state_tokens });
    t.deepEqual(reply.tool_calls, [{ name: "add", arguments: '{"a": 1}' }]);
    t.true(reply.segments[1].logprobs.every((logprob) => logprob === -1));
  }
});

test("tool_choice forces the prefix of the tool call", async (t) => {
  const { model } = await createFakeModel(t, ["</think>", ` {"a": 1}}\n</tool_call>${END}`]);
  const reply = await model.generate("Hi", { tools: [ADD], tool_choice: { name: "add" } });
  t.like(reply, { text: "", tool_calls: [{ name: "add", arguments: '{"a": 1}' }] });
  await t.throwsAsync(
    model.generate("Hi", { tool_choice: "required" }),
    expectedError(/tools is empty/),
  );
});

test("a raw prompt has no template or forced thought, and its thoughts are erased", async (t) => {
  const script = ["b<think>", "h</think>", `c${END}`, "h</think>", "c<think>", "</think>", END];
  const { model, contexts } = await createFakeModel(t, script);
  t.is((await model.generate({ raw: "a" })).text, "bc");
  await model.generate({ raw: "a<think>so far " });
  t.deepEqual(contexts.slice(0, 2), ["a", "ab<think>"]);
  t.deepEqual([contexts[3], contexts[5]], ["a<think>so far ", "ac<think>"]);
});

test("an invalid option or input throws an error that names it", async (t) => {
  const { model } = await createFakeModel(t, []);
  await t.throwsAsync(model.generate("Hi", { temprature: 1 }), expectedError(/temprature/));
  await t.throwsAsync(model.generate("Hi", { max_tokens: 0 }), expectedError(/max_tokens/));
  await t.throwsAsync(model.generate([{ role: "robot", content: "" }]), expectedError(/role/));
  await t.throwsAsync(model.generate([]), expectedError(/messages/));
  await t.throwsAsync(model.generate(undefined), expectedError(/messages/));
  await t.throwsAsync(model.generate({ raw: "" }), expectedError(/empty/));
  await t.throwsAsync(model.generate("x".repeat(2000)), expectedError(/context length 1024/));
});
