import { join } from "node:path";
import { setImmediate } from "node:timers/promises";
import { RequestFactory } from "../../dist/lib/api/request-factory.js";
import { getTokenIds } from "../../dist/lib/engine/context.js";
import { loadModel, Model } from "../../dist/lib/index.js";
import { openModel } from "../../dist/lib/models/open.js";
import { copyReferenceModel } from "../models/directories.js";
import { createTempDirectory, saveModel } from "../support/cli.js";
import { createTinyModel } from "../support/engine.js";

/** Like Qwen3's template: wraps tool calls in tags, and truncates replies at the last thought. */
export const TOOL_TEMPLATE = String.raw`{% if tools %}
{{- "<|im_start|>system\n" }}{% for tool in tools %}{{ (tool | tojson) + "\n" }}{% endfor %}{{ "<|im_end|>\n" }}
{%- endif %}
{%- for message in messages %}
  {{- "<|im_start|>" + message.role + "\n" + message.content.split("</think>")[-1] }}
  {%- for call in message.tool_calls or [] %}
    {{- "\n" if message.content or not loop.first else "" }}
    {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
    {{- (call.function.arguments | tojson) + "}\n</tool_call>" }}
  {%- endfor %}
  {{- "<|im_end|>\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\n" }}{% endif %}`;

export const END = "<|im_end|>";
export const ENGINE = { device: "cpu", dtype: "float32", threads: 1, memory_gb: 0.06 };
export const ADD = { name: "add", description: "Adds", parameters: { type: "object" } };

export const formatCall = (name, values) =>
  `<tool_call>\n{"name": "${name}", "arguments": ${values}}\n</tool_call>`;

export async function openWithTemplate(t, template = TOOL_TEMPLATE, family = "qwen3") {
  return openModel(
    await copyReferenceModel(t, family, template ? { "chat_template.jinja": template } : {}),
  );
}

/**
 * A fake engine that emits `script` token by token. `script` is an array with one entry per span,
 * or a function of the context text. `contexts` and `requests` record each request's text and ids.
 */
export function createFakeEngine(source, script) {
  const { tokenizer } = source;
  let remainingIds = [];
  let scriptIndex = 0;
  const getEntry = typeof script === "function" ? script : () => script[scriptIndex++];
  const getNextIds = async (request, context) => {
    const isContinuation = remainingIds.length > 0 && request.forced.length > 1;
    const entry = isContinuation ? remainingIds : getEntry(context);
    return typeof entry === "string" ? tokenizer.encodeRaw(entry) : [...entry];
  };
  const engine = {
    model: source,
    device: { kind: "cpu" },
    contexts: [],
    requests: [],
    erase() {},
    checkTokenIds() {},
    async close() {},
    waitFor: (work) => work,
    async sample(request) {
      const { forced, maxTokens, stopTokenIds, signal, onToken } = request;
      const ids = [...getTokenIds(request.context), ...forced];
      const context = await tokenizer.decode(ids);
      engine.requests.push(ids);
      engine.contexts.push(context);
      const scriptedIds = await getNextIds(request, context);
      const sampled = [];
      while (sampled.length < maxTokens && !stopTokenIds.includes(sampled.at(-1))) {
        await setImmediate();
        signal?.throwIfAborted();
        if (scriptedIds.length === 0) throw new Error(`script exhausted after ${context}`);
        sampled.push(scriptedIds.shift());
        onToken?.(sampled.at(-1), -1);
      }
      remainingIds = scriptedIds;
      return {
        ids: [...forced, ...sampled],
        logprobs: [...forced.map(() => null), ...sampled.map(() => -1)],
        finish: stopTokenIds.includes(sampled.at(-1)) ? "stop" : "length",
      };
    },
  };
  return engine;
}

export async function createFakeModel(t, script, { template, family } = {}) {
  const source = await openWithTemplate(t, template, family);
  const engine = createFakeEngine(source, script);
  const { contexts, requests } = engine;
  return { model: new Model(new RequestFactory(engine, { seed: 0 })), source, contexts, requests };
}

/** Writes a random model that rarely samples a think tag or stop token. */
export async function saveTinyModel(t, config) {
  const words = Array.from({ length: 2000 }, (_, index) => `w${index}`);
  const directory = join(await createTempDirectory(t), "model");
  await saveModel(directory, await createTinyModel({ words, config }));
  return directory;
}

export async function loadTiny(t, options = {}) {
  const limits = { max_thought_tokens: 20, max_state_tokens: 6, max_rounds: 2 };
  const directory = await saveTinyModel(t);
  const model = await loadModel({ model: directory, ...ENGINE, ...limits, ...options });
  t.teardown(() => model.close());
  return model;
}

export const countTokens = ({ tokenizer }, ids, tokens) =>
  tokens.map((token) => ids.filter((id) => id === tokenizer.tokenToId(token)).length);
