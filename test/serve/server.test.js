import { spawn } from "node:child_process";
import { once } from "node:events";
import { get } from "node:http";
import { connect } from "node:net";
import { createInterface } from "node:readline";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText } from "ai";
import test from "ava";
import OpenAI from "openai";
import { isLoopback } from "../../dist/lib/serve/access.js";
import { serve } from "../../dist/lib/serve/serve.js";
import { ENGINE, loadTiny, saveTinyModel } from "../api/models.js";
import { expectedError } from "../models/directories.js";
import { HELLO, serveModel, waitUntil } from "./server.js";

/** A request that runs far longer than any test. */
const LONG_REQUEST = { ...HELLO, max_thought_tokens: 3000, max_rounds: 1000, temperature: 0 };

const serveTinyModel = async (t, options) => serveModel(t, await loadTiny(t), options);

async function readError(pending) {
  const response = await pending;
  return { status: response.status, ...(await response.json()).error };
}

test("a seed reproduces a reply, choices differ, and max_tokens is enforced", async (t) => {
  const { client } = await serveTinyModel(t, { max_tokens: 9 });
  const createCompletion = (overrides) =>
    client.chat.completions.create({ ...HELLO, n: 2, ...overrides });
  const [first, second, shortCompletion] = await Promise.all([
    createCompletion({ seed: -3, max_tokens: 100 }),
    createCompletion({ seed: -3, stop: null }),
    createCompletion({ max_completion_tokens: 4 }),
  ]);
  t.deepEqual(first.choices, second.choices);
  t.not(first.choices[0].message.reasoning, first.choices[1].message.reasoning);
  t.like(first.usage, { prompt_tokens: 1, completion_tokens: 18 });
  t.like(shortCompletion, {
    choices: [{ finish_reason: "length" }],
    usage: { completion_tokens: 8 },
  });
});

test("completions accept text, ids or a list, and /models lists the model", async (t) => {
  const { client, model } = await serveTinyModel(t);
  const request = { model: "any", prompt: ["w1 w2", [1, 2]], temperature: 0, max_tokens: 3 };
  const { choices, usage } = await client.completions.create(request);
  t.regex(choices[0].text, /^( w\d+){3}$/);
  t.deepEqual(choices[1], { ...choices[0], index: 1 });
  t.like(usage, { prompt_tokens: 4, completion_tokens: 6 });
  t.like((await client.models.list()).data, [{ id: model.name, object: "model" }]);
  t.is((await client.models.retrieve(model.name)).id, model.name);
});

test("an invalid request returns 400 and names the cause, with or without stream", async (t) => {
  const { post, client, url, warnings } = await serveTinyModel(t);
  const longMessages = [{ role: "user", content: "w1 ".repeat(5000) }];
  const image = [{ role: "user", content: [{ type: "image_url", image_url: {} }] }];
  const cases = [
    ["{", /not valid JSON/],
    ["[]", /JSON object/],
    [`{"messages": ${"[".repeat(10_000)}`, /nests deeper/],
    [{ model: "any" }, /messages/],
    [{ ...HELLO, messages: image }, /messages\[0\]\.content/],
    [{ ...HELLO, temperature: -1 }, /temperature/],
    [{ ...HELLO, logprobs: true }, /logprobs.*not support/],
    [{ ...HELLO, response_format: { type: "json_object" } }, /response_format/],
    [{ ...HELLO, tool_choice: { function: { name: "sub" } } }, /sub/],
    [{ ...HELLO, messages: longMessages }, /context length/],
    [{ ...HELLO, messages: longMessages, stream: true }, /context length/],
    [{ prompt: [99_999] }, /Token ids/, { path: "/completions" }],
    [HELLO, /Content-Type/, { headers: { "content-type": "text/plain" } }],
  ];
  for (const [body, message, options] of cases) {
    const error = await readError(post(body, options));
    t.like(error, { status: 400, type: "invalid_request_error" });
    t.regex(error.message, message);
  }
  const error = await t.throwsAsync(client.chat.completions.create({ ...HELLO, n: 0 }));
  t.true(error instanceof OpenAI.BadRequestError && error.param === "n");
  const model = createOpenAICompatible({ name: "cerl", baseURL: url })("any");
  await t.throwsAsync(generateText({ model, prompt: "w1", topP: 7 }), { message: /field top_p/ });
  t.like(await readError(post(HELLO, { path: "/embeddings" })), { status: 404 });
  t.deepEqual(warnings, []);
});

test("an oversized request returns 413, with or without Content-Length", async (t) => {
  const { post } = await serveTinyModel(t, { max_body_mb: 0.01 });
  const body = JSON.stringify({ ...HELLO, user: "x".repeat(20_000) });
  for (const payload of [body, new Blob([body]).stream()]) {
    const error = await readError(post(payload, { duplex: "half" }));
    t.like(error, { status: 413, code: "request_too_large" });
  }
  t.is((await post(new Blob([JSON.stringify(HELLO)]).stream(), { duplex: "half" })).status, 200);
});

test("a full queue returns 429, and a disconnect releases its slots", async (t) => {
  const { client, post, model } = await serveTinyModel(t, { max_requests: 2 });
  const stream = await client.chat.completions.create({ ...LONG_REQUEST, n: 2, stream: true });
  const error = await t.throwsAsync(client.chat.completions.create(HELLO));
  t.true(error instanceof OpenAI.RateLimitError && error.headers.get("retry-after") === "1");
  stream.controller.abort();
  await waitUntil(() => model.stats.active_pages === 0);
  t.is((await post({ ...HELLO, n: 3 })).status, 400);
  t.is((await post({ ...HELLO, n: 2 })).status, 200);
});

test("a disconnect releases all pipelined requests of the connection", async (t) => {
  const { url, post, model } = await serveTinyModel(t, { max_requests: 3 });
  const { host, hostname, port } = new URL(url);
  const body = JSON.stringify(LONG_REQUEST);
  const headers = `Host: ${host}\r\nContent-Type: application/json\r\nContent-Length: ${body.length}`;
  const socket = connect(port, hostname);
  socket.write(`POST /v1/chat/completions HTTP/1.1\r\n${headers}\r\n\r\n${body}`.repeat(3));
  await waitUntil(() => model.stats.sampled_tokens > 20);
  t.is((await post(HELLO)).status, 429);
  socket.destroy();
  await waitUntil(() => model.stats.active_pages === 0);
  t.is((await post({ ...HELLO, n: 3 })).status, 200);
});

test("near-zero temperature and top_p are greedy, and empty unsupported fields are accepted", async (t) => {
  const { post } = await serveTinyModel(t);
  const fetchChoices = async (body) => (await (await post(body)).json()).choices;
  const greedy = await fetchChoices({ ...HELLO, temperature: 0 });
  t.is(greedy.length, 1);
  for (const overrides of [{ top_p: 0 }, { temperature: 1e-7, functions: [], logit_bias: {} }]) {
    t.deepEqual(await fetchChoices({ ...HELLO, ...overrides }), greedy);
  }
  t.deepEqual(await fetchChoices(`\uFEFF${JSON.stringify({ ...HELLO, temperature: 0 })}`), greedy);
});

test("an over-length prompt is encoded once, regardless of n", async (t) => {
  const { post, model } = await serveTinyModel(t);
  const { tokenizer } = model;
  const encodeRaw = tokenizer.encodeRaw.bind(tokenizer);
  let encodings = 0;
  tokenizer.encodeRaw = (text) => {
    encodings++;
    return encodeRaw(text);
  };
  const response = await post({ prompt: "w1 ".repeat(5000), n: 64 }, { path: "/completions" });
  t.deepEqual([response.status, encodings], [400, 1]);
});

test("100 concurrent clients, half of which disconnect, leak no pages or slots", async (t) => {
  const { client, model, warnings } = await serveTinyModel(t, { max_requests: 100 });
  const abortController = new AbortController();
  const runClient = async (index) => {
    const [stream, disconnects] = [index % 2 === 0, index % 4 < 2];
    const request = { ...(disconnects ? LONG_REQUEST : HELLO), stream };
    const signal = disconnects && !stream ? AbortSignal.any([abortController.signal]) : undefined;
    const response = await client.chat.completions.create(request, { signal });
    if (disconnects) for await (const _ of response) return "disconnected";
    return (stream ? (await Array.fromAsync(response)).at(-1) : response).choices[0].finish_reason;
  };
  const clients = Array.from({ length: 100 }, (_, index) => runClient(index).catch(() => "failed"));
  const servedResults = await Promise.all(clients.filter((_, index) => index % 4 !== 1));
  t.true(servedResults.every((result) => ["disconnected", "length", "stop"].includes(result)));
  t.true(model.stats.active_pages > 0);
  abortController.abort();
  await waitUntil(() => model.stats.active_pages === 0);
  const { choices } = await client.chat.completions.create({ ...HELLO, n: 100, max_tokens: 1 });
  t.deepEqual([choices.length, model.stats.active_pages, warnings], [100, 0, []]);
});

test("without an API key, a foreign Origin or non-loopback Host returns 403", async (t) => {
  const { url, post } = await serveTinyModel(t);
  for (const origin of ["https://example.com", "null", "http://localhost:1"]) {
    t.like(await readError(post(HELLO, { headers: { origin } })), { status: 403 });
  }
  const getStatus = async (host) => {
    const [response] = await once(get(`${url}/models`, { headers: { host } }), "response");
    return response.resume().statusCode;
  };
  const hosts = ["example.com", "localhost.example.com", "localhost:8000", "[::1]:8000"];
  t.deepEqual(await Promise.all(hosts.map(getStatus)), [403, 403, 200, 200]);
  t.false(["0.0.0.0", "::", "127.0.0.1.example.com", "128.0.0.1"].some(isLoopback));
});

test("a non-loopback host requires an API key, which every request must send", async (t) => {
  await t.throwsAsync(
    serve({ model: "absent", host: "0.0.0.0" }),
    expectedError(/requires an API key/),
  );
  const { client, post, url } = await serveTinyModel(t, { api_key: "sesame" });
  for (const headers of [{}, { authorization: "Bearer sesam" }]) {
    t.like(await readError(post(HELLO, { headers })), { status: 401, code: "invalid_api_key" });
  }
  t.is((await fetch(`${url}/models`)).status, 401);
  t.is((await client.chat.completions.create(HELLO)).choices.length, 1);
});

test("serve throws if the port is in use", async (t) => {
  const { url, model } = await serveTinyModel(t);
  const port = Number(new URL(url).port);
  await t.throwsAsync(
    serve({ model: model.name, ...ENGINE, port }),
    expectedError(/Cannot listen/),
  );
});

test("cerl serve prints its URL, and exits mid-stream on SIGTERM", async (t) => {
  const flags = ["--model", await saveTinyModel(t), "--port", "0", "--threads", "1", "--json"];
  const child = spawn(process.execPath, ["dist/lib/cli/main.js", "serve", ...flags]);
  t.teardown(() => child.kill());
  const [line] = await once(createInterface(child.stdout), "line");
  const client = new OpenAI({ baseURL: JSON.parse(line).url, apiKey: "none" });
  t.regex(client.baseURL, /^http:\/\/127\.0\.0\.1:\d+\/v1$/);
  await client.chat.completions.create({ ...LONG_REQUEST, stream: true });
  child.kill("SIGTERM");
  const [errors, [code]] = await Promise.all([child.stderr.toArray(), once(child, "exit")]);
  t.deepEqual([errors.join(""), code], ["", 143]);
});
