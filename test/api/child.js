// A client program, run as a process or a worker. `scenario` selects how it uses the model.
import { parentPort, workerData } from "node:worker_threads";
import { loadModel } from "../../dist/lib/index.js";

const [directory, scenario] = workerData ?? process.argv.slice(2);
const model = await loadModel({ model: directory, threads: 1, memory_gb: 0.06, max_rounds: 1000 });
const streamReply = () => model.stream("w1", { max_thought_tokens: 8, max_state_tokens: 1 });

const { usage } = await model.generate("w1", { max_tokens: 5 });
if (scenario === "closes twice") await Promise.all([model.close(), model.close()]);
if (scenario === "exits in mid-stream") for await (const _ of streamReply()) process.exit(0);
while (scenario === "runs forever") {
  for await (const _ of streamReply()) parentPort.postMessage("running");
}
parentPort?.postMessage(usage.completion_tokens);
