import { mkdir, readdir, readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import test from "ava";
import { COMMANDS } from "../../dist/lib/cli/commands.js";
import { formatReferencePage } from "../../dist/lib/cli/reference.js";
import { sanitizeText } from "../../dist/lib/cli/terminal.js";
import { scoreSequences } from "../../dist/lib/engine/passes.js";
import { openModel } from "../../dist/lib/models/open.js";
import {
  createTempDirectory,
  parseLines,
  readLines,
  runCerl,
  saveModel,
  writeLines,
} from "../support/cli.js";
import { createContext, createTinyModel, openEngine } from "../support/engine.js";
import { assertClose } from "../support/numbers.js";

const CPU_FLAGS = "--device cpu --dtype float32 --threads 1";
const TRAIN = "train --model model --data rows.jsonl --output-dir run";
const SFT_FLAGS = "--method sft --max-steps 60 --learning-rate 0.01";
const LIMIT_FLAGS = "--max-thought-tokens 5 --max-state-tokens 4 --max-rounds 3";

async function createFixture(t, modelOptions) {
  const directory = await createTempDirectory(t);
  await saveModel(join(directory, "model"), await createTinyModel(modelOptions));
  const rounds = [
    { thought: "w3 w4", state: "w5" },
    { thought: "w6", state: "w7" },
  ];
  const row = { prompt: "w1 w2", answer: "w7", rounds };
  await writeLines(join(directory, "rows.jsonl"), Array(8).fill(row));
  return directory;
}

test.serial("generate samples a distinct, reproducible reply for each row", async (t) => {
  const directory = await createFixture(t);
  const runGenerate = () =>
    runCerl(directory, "generate --model model --data rows.jsonl --json", CPU_FLAGS, LIMIT_FLAGS);
  const { stdout } = await runGenerate();
  const replies = parseLines(stdout);
  t.is(new Set(replies.map((reply) => JSON.stringify(reply.segments))).size, 8);
  t.like(replies[0], { prompt_ids: [1, 2], segments: [{ kind: "thought", logprobs: [null] }] });
  t.is((await runGenerate()).stdout, stdout);
});

test.serial("rollouts.jsonl reproduces the logged loss", async (t) => {
  const directory = await createFixture(t);
  const reward = "export default ({ completion }) => completion.length % 2;";
  await writeFile(join(directory, "reward.mjs"), reward);
  const flags = "--max-steps 1 --save-rollouts --reward reward.mjs --temperature 1";
  const replay = "--replay-data rows.jsonl --replay-size 1 --replay-weight 3";
  const { code, stderr } = await runCerl(directory, TRAIN, flags, replay, CPU_FLAGS, LIMIT_FLAGS);
  t.is(code, 0, stderr);
  const lines = await readLines(directory, "run", "rollouts.jsonl");
  t.deepEqual([...new Set(lines.map((line) => line.kind))].sort(), ["replay", "state", "thought"]);
  t.true(lines.some((line) => line.kind === "state" && line.advantage !== 0));

  const engine = await openEngine(t, await openModel(join(directory, "model")));
  const requests = lines.map((line) => ({
    context: createContext(line.context_ids),
    ids: line.ids,
  }));
  const rescored = await scoreSequences(engine, requests);
  const trained = lines.flatMap((line, lineIndex) =>
    line.logprobs.flatMap((logprob, index) =>
      logprob === null ? [] : [{ line, logprob, expected: rescored[lineIndex][index] }],
    ),
  );
  const logprobs = trained.map(({ logprob }) => logprob);
  const expectedLogprobs = trained.map(({ expected }) => expected);
  assertClose(t, logprobs, expectedLogprobs, 1e-4);

  // Token weights do not depend on segment length.
  const policy = trained.filter(({ line }) => line.kind !== "replay");
  const weights = trained.map(({ line }) => (line.kind === "replay" ? 3 : 1) / policy.length);
  const loggedWeights = trained.map(({ line }) => line.weight);
  assertClose(t, loggedWeights, weights, 1e-12);
  const loss = trained.reduce(
    (sum, { line, logprob }) =>
      sum - line.weight * (line.kind === "replay" ? logprob : line.advantage),
    0,
  );
  const [metrics] = await readLines(directory, "run", "metrics.jsonl");
  assertClose(t, [metrics.step, metrics.loss], [1, loss], 1e-4);
});

test.serial("the weights are unchanged when every reward is null", async (t) => {
  const directory = await createFixture(t);
  await writeFile(join(directory, "reward.mjs"), "export default () => null;");
  await runCerl(directory, TRAIN, SFT_FLAGS, "--output-dir sft", CPU_FLAGS);
  const grpo = "train --method grpo --model sft/checkpoint-60 --data rows.jsonl --output-dir run";
  const flags = "--max-steps 1 --reward reward.mjs --top-k 1 --learning-rate 0.1";
  await runCerl(directory, grpo, flags, CPU_FLAGS);
  const [metrics] = await readLines(directory, "run", "metrics.jsonl");
  t.like(metrics, { unscored: 64, loss: 0, grad_norm: 0 });
  const readWeights = (path) => readFile(join(directory, path, "model.safetensors"));
  t.deepEqual(await readWeights("run/checkpoint-1"), await readWeights("sft/checkpoint-60"));
});

test.serial("sft adds missing think tags, and the model learns the rounds", async (t) => {
  const directory = await createFixture(t, { tags: false });
  const failed = await runCerl(directory, TRAIN, CPU_FLAGS);
  t.regex(failed.stderr, /has no <think> and <\/think> tokens.*--method sft/);
  await runCerl(directory, TRAIN, SFT_FLAGS, CPU_FLAGS);
  const command = "generate --model run/checkpoint-60 --temperature 0";
  const { stdout } = await runCerl(directory, command, ["--prompt", "w1 w2"], CPU_FLAGS);
  t.is(stdout, "<think> w3 w4 </think>\nw5\n<think> w6 </think>\nw7\n");
});

test.serial("config paths are relative to the file, and flags override it", async (t) => {
  const directory = await createFixture(t);
  const cwd = join(directory, "elsewhere");
  await mkdir(cwd);
  const config = "model: model\ndata: rows.jsonl\nlimit: 2\nmax_rounds: 1\nlearning_rate: 1e-5\n";
  await writeFile(join(directory, "all.yaml"), config);
  const countReplies = async (flags) =>
    parseLines((await runCerl(cwd, "generate --config ../all.yaml", flags, CPU_FLAGS)).stdout)
      .length;
  t.deepEqual([await countReplies("--json"), await countReplies("--json --limit 3")], [2, 3]);
});

test.serial("invalid input exits with 1, prints no stack trace and writes no files", async (t) => {
  const directory = await createFixture(t);
  await writeFile(join(directory, "typo.yaml"), "learning_rat: 1\n");
  const truncatedRows = '{"prompt": "w1", "answer": "w2"}\n{"prompt": \n';
  await writeFile(join(directory, "broken.jsonl"), truncatedRows);
  await writeLines(join(directory, "ids.jsonl"), [{ prompt_ids: [1, 999] }]);
  const before = await readdir(directory);

  const cases = [
    ["train --model model --output-dir run", /data \(--data\) is required/],
    [`${TRAIN} --max-steps many`, /max_steps .* cannot be "many"/],
    [`${TRAIN} --config typo.yaml`, /unknown option learning_rat/],
    [`${TRAIN} --temperature 0`, /temperature above 0/],
    [`${TRAIN} --output-dir model`, /model is not empty/],
    [`${TRAIN} --data broken.jsonl`, /broken\.jsonl:2/],
    [`${TRAIN} --model ./nowhere`, /nowhere/],
    [`${TRAIN} --memory-gb 0.0001`, /memory_gb/],
    ["generate --model model --data ids.jsonl", /ids\.jsonl:1: .* 999/],
  ];
  for (const [command, message] of cases) {
    const { code, stdout, stderr } = await runCerl(directory, command);
    t.deepEqual([code, stdout], [1, ""], command);
    t.regex(stderr, message);
    t.notRegex(stderr, /\n\s+at /);
  }
  t.deepEqual(await readdir(directory), before);
});

test.serial("--device cuda uses a GPU or reports the error, with no CPU fallback", async (t) => {
  const directory = await createFixture(t);
  const { devices } = JSON.parse((await runCerl(directory, "doctor --json")).stdout);
  const [cpu, cuda] = devices;
  t.true(cpu.available);
  const command = "generate --model model --prompt w1 --device cuda";
  const { code, stderr } = await runCerl(directory, command, LIMIT_FLAGS);
  t.deepEqual([code, stderr], cuda.available ? [0, ""] : [1, `cerl: ${cuda.problem}\n`]);
});

test("sanitizeText removes terminal control characters", (t) => {
  t.is(sanitizeText("a\u001b[2Jb\u0007\r\n\tc\u009b"), "a[2Jb\n\tc");
});

test("docs/options.md equals the output of `npm run docs`", async (t) => {
  t.is(await readFile("docs/options.md", "utf8"), formatReferencePage(COMMANDS));
});
