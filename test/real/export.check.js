import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import test from "ava";
import { exportModel, loadModel, train } from "../../dist/lib/index.js";
import { CALLS, createReply, createUserMessage, TOOLS, TRUNCATING } from "../export/templates.js";
import { copyReferenceModel } from "../models/directories.js";
import { createTempDirectory, runPython } from "../support/cli.js";

const PEER = join(import.meta.dirname, "export-peer.py");
const SMALL = { device: "cpu", threads: 1, memory_gb: 0.2 };
const TOLERANCE = 1e-4;

const SYSTEM = { role: "system", content: "Add." };
const QUESTIONS = ["1+2?", "3+4?"];
const ROUNDS = [
  { thought: "x", state: "\nP;\n" },
  { thought: "y", state: "Q,\n" },
  { thought: "z", state: "R." },
];
const STATES = ROUNDS.map(({ state }) => state).join("");

const CASES = [
  { family: "llama", dtype: "float32" },
  { family: "qwen2", dtype: "bfloat16" },
  { family: "qwen3", dtype: "float32", changes: { "chat_template.jinja": TRUNCATING } },
];

/** A tiny model that has memorized an answer in three rounds. */
async function trainAndExport(t, { family, dtype, changes }) {
  const root = await createTempDirectory(t);
  const data = join(root, "data.jsonl");
  const first = [SYSTEM, createUserMessage(QUESTIONS[0])];
  const prompts = [first, [...first, createReply(STATES), createUserMessage(QUESTIONS[1])]];
  const rows = prompts.map((prompt) => JSON.stringify({ prompt, rounds: ROUNDS, answer: "R" }));
  await writeFile(data, rows.join("\n"));
  const { checkpoint } = await train({
    ...SMALL,
    method: "sft",
    model: await copyReferenceModel(t, family, changes),
    data,
    output_dir: join(root, "run"),
    dtype,
    batch_size: 2,
    max_steps: 200,
    learning_rate: 0.01,
  });
  const { output_dir } = await exportModel({ ...SMALL, checkpoint, output_dir: join(root, "out") });
  return { checkpoint, output_dir };
}

async function openGreedyModel(t, directory, dtype) {
  const model = await loadModel({ ...SMALL, model: directory, dtype, temperature: 0 });
  t.teardown(() => model.close());
  return model;
}

/** The messages contain the complete replies, as another engine would return them. */
async function runConversation(model) {
  const conversation = model.conversation({ system_prompt: SYSTEM.content });
  const messages = [SYSTEM];
  const replies = [];
  for (const question of QUESTIONS) {
    const reply = await conversation.send(question);
    const beforeStop = reply.segments.flatMap(({ ids }) => ids).slice(0, -1);
    messages.push(
      createUserMessage(question),
      createReply(await model.tokenizer.decode(beforeStop)),
    );
    replies.push(reply);
  }
  return { messages, replies, ids: conversation.ids };
}

async function prepareCase(t, settings) {
  const { checkpoint, output_dir } = await trainAndExport(t, settings);
  const conversation = await runConversation(await openGreedyModel(t, checkpoint, settings.dtype));
  // transformers computes in float32, on weights that may have been rounded to bfloat16.
  const scorer = await openGreedyModel(
    t,
    settings.dtype === "float32" ? checkpoint : output_dir,
    "float32",
  );
  const withTools = [
    createUserMessage("q"),
    createReply("", { tool_calls: CALLS }),
    { role: "tool", content: "3" },
  ];
  const renderings = [
    { conversation: conversation.messages },
    { conversation: conversation.messages.slice(0, -1), add_generation_prompt: true },
    { conversation: withTools, tools: TOOLS },
  ];
  const request = { model: output_dir, ids: conversation.ids, renderings };
  return { ...settings, conversation, scorer, request };
}

/** The maximum log-probability error, over the conversation and every possible next token. */
async function computeMaxError(scorer, ids, expected) {
  const scores = await scorer.score({ raw: ids.slice(0, 1) }, ids.slice(1));
  const errors = scores.logprobs.map(
    (value, position) => value - expected[position][ids[position + 1]],
  );
  for (const [id, value] of expected.at(-1).entries()) {
    errors.push((await scorer.score({ raw: ids }, [id])).logprobs[0] - value);
  }
  return Math.max(...errors.map(Math.abs));
}

test("transformers loads an export, and reproduces its logits and its conversation", async (t) => {
  const cases = [];
  for (const settings of CASES) cases.push(await prepareCase(t, settings));
  const responses = await runPython(
    PEER,
    cases.map(({ request }) => request),
  );

  for (const [index, { family, dtype, conversation, scorer, request }] of cases.entries()) {
    const { problems, logprobs, renderings, ...loaded } = responses[index];
    t.deepEqual(problems, [], family);
    t.is(loaded.dtype, `torch.${dtype}`);
    const maxError = await computeMaxError(scorer, conversation.ids, logprobs);
    t.log(`${family}: log-probabilities differ by at most ${maxError.toExponential(1)}`);
    t.true(maxError < TOLERANCE, family);

    const [complete, prompt, tools] = renderings;
    const [first, second] = conversation.replies;
    // Llama's tokenizer starts each state with a space.
    for (const { text } of [first, second]) t.is(text.replaceAll(" ", ""), STATES, family);
    t.is(second.segments.length, 2 * ROUNDS.length);
    // cerl's history ends at the stop token, and the template's remaining text starts the next turn.
    t.deepEqual(complete.ids.slice(0, conversation.ids.length), conversation.ids, family);
    t.regex(await scorer.tokenizer.decode(complete.ids.slice(conversation.ids.length)), /^\n?$/);
    const thoughtPrefixIds = family === "qwen3" ? [] : [scorer.tokenizer.tokenToId("<think>")];
    t.deepEqual(prompt.ids, [...second.prompt_ids, ...thoughtPrefixIds], family);
    if (family === "qwen3") t.regex(tools.text, /"x<y 中".*call \{"name": "add"/s);

    const exported = await runConversation(await openGreedyModel(t, request.model, dtype));
    t.deepEqual(exported, conversation, `${family}: the export equals the checkpoint`);
  }
});
