import { setTimeout } from "node:timers/promises";
import OpenAI from "openai";
import { parseOptions } from "../../dist/lib/options/parse.js";
import { serveOptions } from "../../dist/lib/options/serve.js";
import { listen } from "../../dist/lib/serve/serve.js";

export const HELLO = { model: "any", messages: [{ role: "user", content: "w1" }] };

export async function serveModel(t, model, rawOptions = {}) {
  const options = parseOptions(serveOptions, { model: model.name, port: 0, ...rawOptions });
  const warnings = [];
  const onNotice = (message) => warnings.push(message);
  const { url, close } = await listen(model, options, { onNotice });
  t.teardown(close);
  const post = (body, { path = "/chat/completions", headers, ...rest } = {}) =>
    fetch(url + path, {
      method: "POST",
      headers: { "content-type": "application/json", ...headers },
      body: Object.getPrototypeOf(body) === Object.prototype ? JSON.stringify(body) : body,
      ...rest,
    });
  const client = new OpenAI({ baseURL: url, apiKey: rawOptions.api_key ?? "none", maxRetries: 0 });
  return { model, url, client, post, warnings };
}

export async function waitUntil(condition) {
  const deadline = Date.now() + 60_000;
  while (!(await condition())) {
    if (Date.now() > deadline) throw new Error(`Timed out waiting for ${condition}`);
    await setTimeout(2);
  }
}
