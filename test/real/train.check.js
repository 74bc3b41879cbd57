import { execFile } from "node:child_process";
import { join } from "node:path";
import { promisify } from "node:util";
import test from "ava";
import { createTempDirectory, parseLines, readLines, runCerl } from "../support/cli.js";
import { assertClose } from "../support/numbers.js";

const PEER = join(import.meta.dirname, "logprobs-peer.py");
const TASK = "--data task:counting --difficulty 2 --batch-size 4";
const TOKEN_LIMITS = "--max-thought-tokens 32 --max-state-tokens 24 --max-rounds 3";

test("SmolLM2 goes through SFT and CERL, and transformers agrees with the result", async (t) => {
  const directory = await createTempDirectory(t);
  const run = async (...parts) => {
    const { code, stdout, stderr } = await runCerl(directory, ...parts);
    t.is(code, 0, stderr);
    return stdout;
  };
  const sft = "train --method sft --model HuggingFaceTB/SmolLM2-135M-Instruct --output-dir sft";
  await run(sft, "--max-steps 30 --learning-rate 3e-4", TASK, TOKEN_LIMITS);
  await run("train --model sft/checkpoint-30 --output-dir cerl --max-steps 2", TASK);
  const metrics = await readLines(directory, "cerl", "metrics.jsonl");
  t.true(metrics.some((step) => step.nonzero_advantages > 0));
  t.true(metrics.every((step) => step.grad_norm > 0 && (step.logprob_gap ?? Number.NaN) < 0.05));

  const generate = "generate --model cerl/checkpoint-2 --data task:counting --limit 1";
  const [reply] = parseLines(await run(generate, "--erase none --dtype float32 --json"));
  const ids = [...reply.prompt_ids, ...reply.segments.flatMap((segment) => segment.ids)];
  const actual = reply.segments.flatMap((segment) => segment.logprobs);
  const peerArguments = [PEER, join(directory, "cerl/checkpoint-2"), JSON.stringify(ids)];
  const peer = await promisify(execFile)(process.env.PYTHON ?? "python3", peerArguments);
  const expected = JSON.parse(peer.stdout).slice(-actual.length);
  const isSampled = (_, index) => actual[index] !== null;
  assertClose(t, actual.filter(isSampled), expected.filter(isSampled), 1e-4);
});
