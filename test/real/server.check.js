import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import test from "ava";
import { loadTiny } from "../api/models.js";
import { serveModel, waitUntil } from "../serve/server.js";

const CLIENTS = 50;
const WARM_UP = 2000;
const REQUESTS = 10_000;
const MEBIBYTE = 2 ** 20;
/** Only a last-resort collection makes V8 unmap its pool of free pages, which `rss` includes. */
const GC_OPTIONS = { type: "major", execution: "async", flavor: "last-resort" };

setFlagsFromString("--expose-gc");
const collectGarbage = runInNewContext("gc");

test("memory stays flat over 10,000 requests, some invalid or disconnected", async (t) => {
  // The prefix cache is full by the end of the warm-up.
  const model = await loadTiny(t, { max_thought_tokens: 4, max_state_tokens: 2, memory_gb: 0.03 });
  const { post, warnings } = await serveModel(t, model);
  let sent = 0;
  const sendRequest = async (number) => {
    const [stream, isInvalid, disconnects] = [
      number % 2 === 0,
      number % 11 === 0,
      number % 10 === 0,
    ];
    const messages = [{ role: "user", content: `w${number % 1999} w${number % 1997}` }];
    const response = await post({ messages, stream, n: isInvalid ? 0 : 1 });
    if (response.status !== (isInvalid ? 400 : 200)) throw new Error(await response.text());
    await (disconnects ? response.body.cancel() : response.text());
  };
  const measureMemoryAfter = async (total) => {
    const runClient = async () => {
      while (sent < total) await sendRequest(sent++);
    };
    await Promise.all(Array.from({ length: CLIENTS }, runClient));
    await waitUntil(() => model.stats.active_pages === 0);
    // Finalizers run between collections.
    for (let pass = 0; pass < 3; pass++) await collectGarbage(GC_OPTIONS);
    const { heapUsed, rss } = process.memoryUsage();
    return { heap: heapUsed / MEBIBYTE, resident: rss / MEBIBYTE, ...model.stats };
  };
  const before = await measureMemoryAfter(WARM_UP);
  const after = await measureMemoryAfter(WARM_UP + REQUESTS);
  t.log({ before, after });
  t.true(after.heap - before.heap < 2);
  t.true(after.resident - before.resident < 32);
  t.deepEqual(warnings, []);
});
