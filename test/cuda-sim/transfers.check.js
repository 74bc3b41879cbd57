import { execFileSync } from "node:child_process";
import { dirname, join } from "node:path";
import test from "ava";

const DIRECTORY = dirname(process.env.CERL_TEST_ADDON);
const WORK = ["sum", "work", "work", "work"];
const FAILURE = [
  "abort",
  "NCCL failed in a transfer: remote error. Set NCCL_DEBUG=WARN for details.",
  "The NCCL communicator was aborted by an earlier error.",
];

for (const [title, failingPoll, lines] of [
  ["wait blocks until the stream is idle", 0, [...WORK, "done", ...WORK, "done"]],
  ["no transfer starts after a network error", 1, FAILURE],
  ["a network error aborts a wait", 2, ["sum", "work", ...FAILURE]],
  ["a network error is reported even if the stream is idle", 5, [...WORK, ...FAILURE]],
]) {
  test(title, (t) => {
    const env = { LD_LIBRARY_PATH: DIRECTORY, FAILING_POLL: String(failingPoll) };
    const output = execFileSync(join(DIRECTORY, "transfers"), { env, encoding: "utf8" });
    t.deepEqual(output.trim().split("\n"), lines);
  });
}
