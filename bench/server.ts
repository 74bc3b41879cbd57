// The server's throughput against the library's: node dist/bench/server.js MODEL [TOKENS] [THREADS]
// The clients run in this process, so the server's rates include their CPU time.
import { once } from "node:events";
import { request } from "node:http";
import { mapRange } from "../lib/algorithms/objective.js";
import { serve } from "../lib/serve/serve.js";

const CLIENT_COUNT = 100;
const RUN_COUNT = 3;

const [modelName, maxTokensArg = "32", threadCountArg = "1"] = process.argv.slice(2);
const max_tokens = Number(maxTokensArg);
await using server = await serve({
  model: modelName,
  port: 0,
  threads: Number(threadCountArg),
  max_tokens,
});
const { model, url } = server;

async function postRequest(prompt: string, seed: number, stream: boolean): Promise<void> {
  const headers = { "content-type": "application/json" };
  const httpRequest = request(`${url}/chat/completions`, { method: "POST", headers });
  httpRequest.end(JSON.stringify({ messages: [{ role: "user", content: prompt }], seed, stream }));
  const [response] = await once(httpRequest, "response");
  if (response.statusCode !== 200)
    throw new Error(`Expected HTTP 200, got ${response.statusCode}.`);
  await once(response.resume(), "end");
}

const ENTRY_POINTS: Record<string, (prompt: string, seed: number) => Promise<unknown>> = {
  library: (prompt, seed) => model.generate(prompt, { seed }),
  "library, streamed": async (prompt, seed) => {
    for await (const event of model.stream(prompt, { seed })) if (event.type === "done") return;
  },
  server: (prompt, seed) => postRequest(prompt, seed, false),
  "server, streamed": (prompt, seed) => postRequest(prompt, seed, true),
};

interface Rates {
  wall: number;
  /** Per second of CPU time of all threads, which is less sensitive to other processes. */
  cpu: number;
}

async function measureRates(sendRequest: (typeof ENTRY_POINTS)[string]): Promise<Rates> {
  const initialTokenCount = model.stats.sampled_tokens;
  const startMs = performance.now();
  const startUsage = process.cpuUsage();
  await mapRange(CLIENT_COUNT, (seed) => sendRequest("Tell a long story.", seed));
  const { user, system } = process.cpuUsage(startUsage);
  const sampledTokenCount = model.stats.sampled_tokens - initialTokenCount;
  return {
    wall: (sampledTokenCount * 1e3) / (performance.now() - startMs),
    cpu: (sampledTokenCount * 1e6) / (user + system),
  };
}

function formatRange(values: number[]): string {
  const sorted = values.toSorted((a, b) => a - b).map(Math.round);
  return `${sorted[Math.floor(RUN_COUNT / 2)]} (${sorted[0]} to ${sorted.at(-1)})`;
}

await measureRates(ENTRY_POINTS["server, streamed"]);
const rates = new Map(Object.keys(ENTRY_POINTS).map((entryPoint) => [entryPoint, [] as Rates[]]));
for (let runIndex = 0; runIndex < RUN_COUNT; runIndex++) {
  for (const [entryPoint, results] of rates)
    results.push(await measureRates(ENTRY_POINTS[entryPoint]));
}
console.log(`${modelName} on ${model.device} in ${model.dtype}, ${CLIENT_COUNT} clients`);
for (const [entryPoint, results] of rates) {
  const wallRange = formatRange(results.map((result) => result.wall));
  const cpuRange = formatRange(results.map((result) => result.cpu));
  console.log(`${entryPoint}: ${wallRange} tokens per second, ${cpuRange} per second of CPU time`);
}
