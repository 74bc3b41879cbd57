// BFCL_PYTHON is a Python that has integrations/bfcl/requirements.txt.
import { execFile } from "node:child_process";
import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import test from "ava";
import { RequestFactory } from "../../dist/lib/api/request-factory.js";
import { Model } from "../../dist/lib/index.js";
import { openModel } from "../../dist/lib/models/open.js";
import { createFakeEngine, END, formatCall } from "../api/models.js";
import { copyReferenceModel } from "../models/directories.js";
import { serveModel } from "../serve/server.js";
import { createTempDirectory } from "../support/cli.js";

const { BFCL_PYTHON } = process.env;
const CALL = formatCall("get_stock_info", '{"symbol": "NVDA"}');
const THOUGHT = `<think>${formatCall("get_watchlist", "{}")}</think>`;
const SECOND_THOUGHT = "<think>more</think>";

/** The case's expected calls, the first of them after two rounds and beside one in a thought. */
const createScript = () => [
  ...[THOUGHT.replace("<think>", ""), "Noted.<think>", "more</think>", CALL + END],
  ...["</think>", `Here it is.${END}`],
  ...[
    "</think>",
    formatCall("fund_account", '{"amount": 2203.4}') + END,
    "</think>",
    `Done.${END}`,
  ],
];

const HISTORIES = {
  cerl: `Noted.${CALL}`,
  "cerl-full": `${THOUGHT}Noted.${SECOND_THOUGHT}${CALL}`,
};

for (const [name, history] of Object.entries(HISTORIES)) {
  (BFCL_PYTHON ? test.serial : test.skip)(`the harness runs and scores ${name}`, async (t) => {
    const directory = await copyReferenceModel(t, "qwen3", {
      "config.json": { max_position_embeddings: 65_536 },
    });
    const engine = createFakeEngine(await openModel(directory), createScript());
    const { url } = await serveModel(t, new Model(new RequestFactory(engine, { seed: 0 })));
    const root = await createTempDirectory(t);
    const cases = { multi_turn_base: ["multi_turn_base_100"] };
    await writeFile(join(root, "test_case_ids_to_generate.json"), JSON.stringify(cases));
    const env = {
      ...process.env,
      BFCL_PROJECT_ROOT: root,
      REMOTE_OPENAI_BASE_URL: url,
      REMOTE_OPENAI_TOKENIZER_PATH: directory,
    };
    const runBfcl = (...args) =>
      promisify(execFile)(BFCL_PYTHON, ["integrations/bfcl/cerl_bfcl.py", ...args], { env });
    await runBfcl("generate", "--model", name, "--run-ids", "--skip-server-setup");
    await runBfcl(
      "evaluate",
      "--model",
      name,
      "--test-category",
      "multi_turn_base",
      "--partial-eval",
    );

    const { contexts } = engine;
    t.is(contexts[2].includes(THOUGHT), name === "cerl-full");
    t.true(contexts[6].includes(`<|im_start|>assistant\n${history}${END}`));
    t.is(contexts[6].match(/<tool_response>/g).length, 1);
    const score = join(root, "score", name, "multi_turn", "BFCL_v4_multi_turn_base_score.json");
    t.like(JSON.parse((await readFile(score, "utf8")).split("\n")[0]), { accuracy: 1 });
  });
}
