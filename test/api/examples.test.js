import { execFile } from "node:child_process";
import { readdir } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import test from "ava";
import { REFERENCE } from "../models/directories.js";
import { createTempDirectory } from "../support/cli.js";

const MODEL = join(REFERENCE, "qwen3");

/** Each example's argument factory and expected stdout. */
const EXAMPLES = {
  stream: [() => [MODEL, "Hi"], /\[(stop|length|malformed)\]\n$/],
  conversation: [() => [MODEL], /^full: \d+ tokens.* = -\d.*erased: \d+ tokens/s],
  tools: [() => [MODEL], /^user: What is 1234.*\nassistant: /s],
  reward: [(directory) => [MODEL, directory], /step 2: reward.*checkpoint-2\n$/s],
  "own-loop": [(directory) => [directory], /^step 0: [12]?\d of 32.*step 9: (2[89]|3\d) of 32/s],
  "tool-task": [(directory) => [directory, "2", "2"], /after CERL.*acc_erased +[\d.]+ \[[\d.]+, /s],
};

test("EXAMPLES lists every file in examples/", async (t) => {
  const names = (await readdir("examples")).map((file) => file.replace(/\.ts$/, ""));
  t.deepEqual(names.sort(), Object.keys(EXAMPLES).sort());
});

for (const [name, [getArguments, expected]] of Object.entries(EXAMPLES)) {
  test.serial(`the example ${name} prints the expected output`, async (t) => {
    const args = [`dist/examples/${name}.js`, ...getArguments(await createTempDirectory(t))];
    t.regex((await promisify(execFile)(process.execPath, args)).stdout, expected);
  });
}
