import { join } from "node:path";
import test from "ava";
import OpenAI from "openai";
import { generate, loadModel, loadTrainer } from "../../dist/lib/index.js";
import { serve } from "../../dist/lib/serve/serve.js";
import { copyReferenceModel } from "../models/directories.js";
import { createTempDirectory } from "../support/cli.js";
import { ENGINE, TOOL_TEMPLATE } from "./models.js";

const USER = { role: "user", content: "One" };
const createMessages = (content) => [{ role: "system", content }, USER];
const findSystemTexts = (text) => [...text.matchAll(/system\n(.*?)</g)].map((match) => match[1]);

async function createOptions(t) {
  const model = await copyReferenceModel(t, "qwen3", { "chat_template.jinja": TOOL_TEMPLATE });
  const tokenLimits = { max_thought_tokens: 2, max_state_tokens: 2, max_rounds: 1 };
  return { model, ...ENGINE, ...tokenLimits, system_prompt: "Think." };
}

test("system_prompt is prepended only to messages without a system message", async (t) => {
  const model = await loadTrainer({ ...(await createOptions(t)), learning_rate: 0 });
  t.teardown(() => model.close());
  const decodePrompt = async (reply) => model.tokenizer.decode((await reply).prompt_ids);

  t.deepEqual(findSystemTexts(await decodePrompt(model.generate("One"))), ["Think."]);
  const messages = createMessages("Custom.");
  t.deepEqual(findSystemTexts(await decodePrompt(model.generate(messages))), ["Custom."]);
  t.is(await decodePrompt(model.generate({ raw: "One" })), "One");
  const chat = model.conversation();
  await chat.send("One");
  t.deepEqual(findSystemTexts(await decodePrompt(chat.send("Two"))), ["Think."]);
  const custom = model.conversation({ system_prompt: "Custom." });
  t.deepEqual(findSystemTexts(await decodePrompt(custom.send("One"))), ["Custom."]);

  const rounds = [{ thought: "a", state: "b" }];
  const runAllMethods = async (prompt) => ({
    context: (await model.rollout(prompt, 1))[0].spans[0].context.length,
    score: await model.score(prompt, "a"),
    loss: (await model.step([{ prompt, rounds }])).loss,
  });
  t.deepEqual(await runAllMethods("One"), await runAllMethods(createMessages("Think.")));
});

test("a saved model retains system_prompt unless it is overridden", async (t) => {
  const { system_prompt, ...options } = await createOptions(t);
  const trainer = await loadTrainer({ ...options, system_prompt });
  t.teardown(() => trainer.close());
  const model = join(await createTempDirectory(t), "trained");
  await trainer.save(model);
  const loadSystemPrompts = async (overrides) => {
    const merged = { ...options, model, ...overrides };
    const [reply] = await Array.fromAsync(generate({ ...merged, prompt: "One" }));
    const loaded = await loadModel(merged);
    t.teardown(() => loaded.close());
    t.deepEqual((await loaded.generate("One")).prompt_ids, reply.prompt_ids);
    return findSystemTexts(await loaded.tokenizer.decode(reply.prompt_ids));
  };
  t.deepEqual(await loadSystemPrompts({}), ["Think."]);
  t.deepEqual(await loadSystemPrompts({ system_prompt: "Custom." }), ["Custom."]);
  t.deepEqual(await loadSystemPrompts({ system_prompt: "" }), []);
});

test("the server prepends system_prompt to a chat without a system message", async (t) => {
  const server = await serve({ ...(await createOptions(t)), port: 0 });
  t.teardown(server.close);
  const { completions } = new OpenAI({ baseURL: server.url, apiKey: "none" }).chat;
  const countTokens = async (messages) =>
    (await completions.create({ model: "any", messages })).usage.prompt_tokens;
  t.is(await countTokens([USER]), await countTokens(createMessages("Think.")));
  t.true((await countTokens(createMessages(""))) < (await countTokens([USER])));
});
