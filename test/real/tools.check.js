import { execFile } from "node:child_process";
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import test from "ava";
import * as fc from "fast-check";
import { openWithTemplate, TOOL_TEMPLATE } from "../api/models.js";
import { createUserMessages } from "../models/directories.js";
import { createTempDirectory } from "../support/cli.js";

const string = fc
  .oneof(fc.string(), fc.constantFrom("z", "a", "2", "10", "x<y 中", "\n\t\"'&", "<think>", "🙂"))
  .map((text) => JSON.stringify(text));
const number = fc.oneof(
  fc.constantFrom("1.0", "-0", "-0.0", "1E3", "1.50", "1e16", "1e15", "0.0001", "0.00001"),
  fc.double({ noNaN: true, noDefaultInfinity: true }).map(String),
  fc.bigInt().map(String),
);
const { object } = fc.letrec((tie) => ({
  value: fc.oneof(
    { maxDepth: 3 },
    number,
    string,
    fc.constantFrom("true", "null"),
    tie("object"),
    tie("list"),
  ),
  list: fc.array(tie("value"), { maxLength: 4 }).map((values) => `[${values}]`),
  object: fc
    .array(fc.tuple(string, tie("value")), { maxLength: 4 })
    .map((entries) => `{${entries.map((entry) => entry.join(" :"))}}`),
}));

const TEMPLATES = {
  "on one line": TOOL_TEMPLATE,
  indented: TOOL_TEMPLATE.replaceAll("tojson", "tojson(indent=4)"),
};

for (const [name, template] of Object.entries(TEMPLATES)) {
  test(`tools and calls render as transformers renders them, ${name}`, async (t) => {
    const objects = await fc.sample(object, { seed: 1, numRuns: 300 });
    const path = join(await createTempDirectory(t), "cases.json");
    await writeFile(path, JSON.stringify({ template, objects }));
    const python = process.env.PYTHON ?? "python3";
    const { stdout } = await promisify(execFile)(python, ["test/real/tools-peer.py", path]);
    const model = await openWithTemplate(t, template);
    for (const [index, expected] of JSON.parse(stdout).entries()) {
      const tool_calls = [{ name: "f", arguments: objects[index] }];
      const reply = { role: "assistant", content: "", tool_calls };
      const messages = [...createUserMessages("Hi"), reply, { role: "tool", content: "3" }];
      const ids = await model.encodePrompt(messages, [objects[index]]);
      t.is(await model.tokenizer.decode(ids), expected);
    }
  });
}
