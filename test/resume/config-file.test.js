import { writeFile } from "node:fs/promises";
import { homedir } from "node:os";
import { join } from "node:path";
import test from "ava";
import { readConfigFile } from "../../dist/lib/cli/config-file.js";
import { describeFields } from "../../dist/lib/cli/flags.js";
import { demoOptions } from "../../dist/lib/options/compare.js";
import { loraOptions } from "../../dist/lib/options/lora.js";
import { parseOptions } from "../../dist/lib/options/parse.js";
import { trainOptions } from "../../dist/lib/options/train.js";
import { createTempDirectory } from "../support/cli.js";

const FIELDS = describeFields(trainOptions);
const KEYS = new Set([...Object.keys(trainOptions), "port"]);

async function parseConfig(t, content) {
  const path = join(await createTempDirectory(t), "run.yaml");
  await writeFile(path, content);
  return readConfigFile(path, FIELDS, KEYS);
}

const CANONICAL = "method: grpo\nmax_steps: 30\nlearning_rate: 1e-6\nsave_rollouts: true\n";
const EXPECTED = { method: "grpo", max_steps: 30, learning_rate: 1e-6, save_rollouts: true };

const VARIANTS = {
  "canonical formatting": CANONICAL,
  "a byte-order mark": `\ufeff${CANONICAL}`,
  CRLF: CANONICAL.replaceAll("\n", "\r\n"),
  "no final newline": CANONICAL.trimEnd(),
  "empty lines and a title as a comment": `# My run\n---\n\n${CANONICAL.replaceAll("\n", "\n\n")}`,
  "capital letters": CANONICAL.toUpperCase(),
  "spaces in names": CANONICAL.replaceAll("_", " ").replaceAll(":", " :"),
  "names written as flags": CANONICAL.replaceAll("_", "-").replace(/^\w/gm, "--$&"),
  "numbers as strings": CANONICAL.replace(/: (.*)/g, ': "$1"'),
  "tabs after the colons": CANONICAL.replaceAll(": ", ":\t"),
  "yes for true": CANONICAL.replace("true", "yes"),
  "unset options and another command's": `${CANONICAL}seed:\nlimit: ~\nsplit: null\nport: 80\n`,
  JSON: JSON.stringify(EXPECTED, null, "\t"),
};

for (const [name, content] of Object.entries(VARIANTS)) {
  test(`a config with ${name} parses to the expected options`, async (t) => {
    t.deepEqual(await parseConfig(t, content), EXPECTED);
  });
}

test("a list of names is accepted, as in PEFT configs", async (t) => {
  const rawOptions = await parseConfig(t, "lora_target_modules:\n  - q_proj\n  - v_proj\n");
  t.deepEqual(parseOptions(loraOptions, rawOptions), { lora_target_modules: "q_proj,v_proj" });
  t.is(parseOptions(demoOptions, { arms: ["grpo", "cerl"] }).arms, "grpo,cerl");
});

test("string options are not coerced to numbers, booleans or null", async (t) => {
  const content = 'subset: 007\nsplit: no\ninstruction: ""\nskip_state: "null"\n';
  t.deepEqual(await parseConfig(t, content), {
    subset: "007",
    split: "no",
    instruction: "",
    skip_state: "null",
  });
});

test("YAML aliases and ~ in paths are expanded", async (t) => {
  const data = join(homedir(), "rows.jsonl");
  const options = await parseConfig(t, "data: &rows ~/rows.jsonl\nreplay_data: *rows\n");
  t.deepEqual(options, { data, replay_data: data });
});

test("an empty or comment-only config sets no options", async (t) => {
  for (const content of ["", "# later\n", "---\n"]) t.deepEqual(await parseConfig(t, content), {});
});

const nestedAliases = Object.keys(trainOptions).map(
  (key, index) => `${key}: &a${index} [${index === 0 ? "x" : Array(9).fill(`*a${index - 1}`)}]`,
);
const INVALID_CONFIGS = {
  "a bare title": [`My run\n\n${CANONICAL}`, /run.yaml:1: .*a title or a comment starts with #/],
  "equals signs": ["max_steps = 30\n", /`option: value`/],
  "an unknown option": [`${CANONICAL}max_step: 3\n`, /run.yaml:5: unknown option max_step/],
  "an option set twice": [`${CANONICAL}Max-Steps: 3\n`, /run.yaml:5: max_steps is set twice/],
  sections: ["train:\n  max_steps: 3\n", /train is a mapping.*Options do not nest/],
  "UTF-16": [Buffer.from(`\ufeff${CANONICAL}`, "utf16le"), /Save it as UTF-8/],
  "Latin-1": [Buffer.from("instruction: Réponds\n", "latin1"), /Save it as UTF-8/],
  "too many bytes": [`${CANONICAL}#${"x".repeat(2 ** 17)}`, /limit of 128 KiB/],
  "deep nesting": [`seed: ${"[".repeat(5000)}${"]".repeat(5000)}`, /run.yaml:1: /],
  "exponential alias expansion": [nestedAliases.join("\n"), /run.yaml:2: .*nested list/],
  "an alias to itself": ["seed: &loop [*loop]\n", /nested list/],
};

for (const [name, [content, message]] of Object.entries(INVALID_CONFIGS)) {
  test(`a config with ${name} throws an error that names the cause`, async (t) => {
    await t.throwsAsync(parseConfig(t, content), { name: "CerlError", message });
  });
}

test("an infinite file throws a size limit error", async (t) => {
  await t.throwsAsync(readConfigFile("/dev/zero", FIELDS, KEYS), { message: /limit of 128 KiB/ });
});
