import { SINGLE_PROCESS } from "../../dist/lib/common/process-group.js";
import { getTokenIds } from "../../dist/lib/engine/context.js";
import { createPrompt } from "../../dist/lib/rollout/prompt.js";
import { RoundSampler } from "../../dist/lib/rollout/sampler.js";
import { createTinyModel } from "./engine.js";

const WORDS = "x a b c h1 h2 h3 right wrong notes answer ;".split(" ");

/** A sampler whose fake engine emits `getReply(text, request)`. `calls` records each `text`. */
export async function createScriptedSampler(getReply, settings = {}, modelOptions = {}) {
  const model = await createTinyModel({ words: WORDS, ...modelOptions });
  const encodeText = (text) =>
    text
      .split(" ")
      .filter(Boolean)
      .map((word) => model.tokenizer.tokenToId(word));
  const decodeText = (ids) => model.tokenizer.decode(ids);
  const calls = [];
  const erased = [];
  const engine = {
    model,
    ranks: SINGLE_PROCESS,
    erase: (context) => erased.push(context),
    async sample(request) {
      const context = await decodeText([...getTokenIds(request.context), ...request.forced]);
      calls.push(context);
      const scriptedIds = encodeText(getReply(context, request)).slice(0, request.maxTokens);
      const stopIndex = scriptedIds.findIndex((id) => request.stopTokenIds.includes(id));
      const sampled = stopIndex < 0 ? scriptedIds : scriptedIds.slice(0, stopIndex + 1);
      return {
        ids: [...request.forced, ...sampled],
        logprobs: [...request.forced.map(() => null), ...sampled.map(() => -1)],
        finish: stopIndex < 0 ? "length" : "stop",
      };
    },
  };
  const roundSettings = {
    sampling: { temperature: 1, topK: 0, topP: 1 },
    maxThoughtTokens: 4,
    maxStateTokens: 4,
    maxRounds: 3,
    skipStates: [[], [], []],
    ...(typeof settings === "function" ? settings(encodeText) : settings),
  };
  const sampler = new RoundSampler(
    engine,
    roundSettings,
    await createPrompt(model, encodeText("x")),
  );
  return { sampler, model, calls, erased, decodeText, encodeText };
}
