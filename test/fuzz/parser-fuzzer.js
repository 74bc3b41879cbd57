import { readdir, readFile, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { readConfigFile } from "../../dist/lib/cli/config-file.js";
import { describeFields } from "../../dist/lib/cli/flags.js";
import { CerlError } from "../../dist/lib/common/errors.js";
import { Random } from "../../dist/lib/common/random.js";
import { loadProblems } from "../../dist/lib/data/load.js";
import { Engine } from "../../dist/lib/engine/engine.js";
import { openModel } from "../../dist/lib/models/open.js";
import { parseTrainOptions, trainOptions } from "../../dist/lib/options/train.js";
import { encodePrompt } from "../../dist/lib/rollout/prompt.js";
import { writeChecksums } from "../../dist/lib/train/checksums.js";
import { dryRun } from "../../dist/lib/train/dry-run.js";
import { ROWS, runTraining, setUpTraining } from "../resume/runs.js";
import { createRequest, loadTestDevice } from "../support/engine.js";

const NUMBERS = ["0", "-1", "1", "3", "0.5", "1e400", "2147483648", "9007199254740993"];
const VALUES = [...NUMBERS, "null", "true", '""', '"__proto__"', "[]", "{}", "[[1]]", '"\\ud800"'];
const SYNTAX_FRAGMENTS = [..."\"'\\\n\r\t\0,;:{}[]&*!|#%\xff", "{{", "{%", "- ", "\xef\xbb\xbf"];
const JSON_VALUE = /"[^"\n]*"|-?\d[\d.e-]*|true|false|null|\[[^[\]]*\]|\{[^{}]*\}/g;

/** Most mutations replace one value, which keeps the syntax valid and so exercises validation. */
function mutate(random, text) {
  const offset = random.nextInt(text.length);
  const end = offset + random.nextInt(24);
  const values = [...text.matchAll(JSON_VALUE)];
  const { 0: value, index } = values.length > 0 ? random.pick(values) : { 0: "", index: offset };
  const literals = [...value.matchAll(/"[^"]*"|\d+/g)];
  const part =
    literals.length > 0 && random.nextInt(2) ? random.pick(literals) : { 0: value, index: 0 };
  const replaceValue = (replacement) =>
    text.slice(0, index + part.index) +
    replacement +
    text.slice(index + part.index + part[0].length);
  const mutations = [
    () => text.slice(0, offset),
    () => text.slice(0, offset) + text.slice(end),
    () => text.slice(0, end) + text.slice(offset),
    () => text.slice(0, offset) + random.pick(SYNTAX_FRAGMENTS) + text.slice(offset),
    () => text.slice(0, offset) + String.fromCharCode(random.nextInt(256)) + text.slice(offset + 1),
    () => replaceValue(random.pick(values)?.[0] ?? ""),
    ...Array(4).fill(() => replaceValue(random.pick(VALUES))),
  ];
  return random.pick(mutations)();
}

/** Mutates the header and updates its length prefix. */
function mutateSafetensors(random, text) {
  const end = 8 + Buffer.from(text, "latin1").readUInt32LE();
  const header = mutate(random, text.slice(8, end));
  const length = Buffer.from(BigUint64Array.of(BigInt(header.length)).buffer);
  return length.toString("latin1") + header + text.slice(end);
}

async function loadAndSample(options) {
  const model = await openModel(options.model);
  const { context } = await encodePrompt(model, { messages: [{ role: "user", content: "a b" }] });
  const engine = await Engine.open(model, options, { device: loadTestDevice() });
  try {
    await model.tokenizer.decode(
      (await engine.sample(createRequest(context, { maxTokens: 2 }))).ids,
    );
  } finally {
    await engine.close();
  }
}

async function loadConfig(path) {
  const keys = new Set(Object.keys(trainOptions));
  parseTrainOptions(await readConfigFile(path, describeFields(trainOptions), keys));
}

/** For each kind of input, its files and the function that reads them. */
async function createTargets(t) {
  const { root, options } = await setUpTraining(t, { method: "sft" });
  await runTraining({ ...options, max_steps: 1 });
  const writeInput = async (name, text) => {
    await writeFile(join(root, name), text);
    return join(root, name);
  };
  const chat = { prompt: [{ role: "user", content: "Which?" }], choices: ["1", "2"], answer: 1 };
  const demonstration = { question: "2 + 3?", solution: "It is <<2+3=5>>5.\nSo 5.\n#### 5" };
  const rows = [ROWS[0], chat, demonstration, { prompt_ids: [1, 2], answer: "\\frac{1}{2}" }];
  const dataPaths = [
    await writeInput("data.jsonl", rows.map((row) => JSON.stringify(row)).join("\n")),
    await writeInput("data.json", JSON.stringify(rows, null, 1)),
    await writeInput(
      "data.csv",
      'Title\n\nquestion;answer;a;b\r\n"2;\n""3""";5;1;2\r\n"7";"8";3;4\r\n',
    ),
  ];
  const lines = Object.entries(options).map(([key, value]) => `${key}: ${JSON.stringify(value)}`);
  const checkpoint = join(options.output_dir, "checkpoint-1");
  const statePath = join(checkpoint, "run-state.json");
  const checksumsPath = join(checkpoint, "checksums.sha256");
  const loadRun = async (path) => {
    const original = await readFile(checksumsPath);
    if (path === statePath) {
      await rm(checksumsPath);
      await writeChecksums(checkpoint, "run-state.json");
    }
    await dryRun(options).finally(() => writeFile(checksumsPath, original));
  };
  return {
    config: { files: [await writeInput("run.yaml", lines.join("\n"))], load: loadConfig },
    data: {
      files: dataPaths,
      load: (path) => loadProblems(parseTrainOptions({ ...options, data: path }), "prompt"),
    },
    model: {
      files: (await readdir(options.model)).map((name) => join(options.model, name)),
      load: () => loadAndSample(options),
    },
    run: { files: [join(options.output_dir, "run.json"), statePath, checksumsPath], load: loadRun },
  };
}

/**
 * Mutates one file of each kind per seed. Reading it must succeed or throw a CerlError. Returns the
 * counts of accepted and rejected files, and every other error.
 */
export async function fuzzParsers(t, firstSeed, seedCount, onSeed) {
  const counts = {};
  const findings = [];
  for (const [kind, { files, load }] of Object.entries(await createTargets(t))) {
    counts[kind] = { accepted: 0, rejected: 0 };
    for (let seed = firstSeed; seed < firstSeed + seedCount; seed++) {
      onSeed?.(`${kind} ${seed}`);
      const random = new Random(seed, kind);
      const path = random.pick(files);
      const original = await readFile(path, "latin1");
      const mutateText = path.endsWith(".safetensors") ? mutateSafetensors : mutate;
      await writeFile(path, mutateText(random, original), "latin1");
      try {
        await load(path);
        counts[kind].accepted++;
      } catch (error) {
        if (error instanceof CerlError) counts[kind].rejected++;
        else findings.push(`${path}, seed ${seed}: ${error.stack}`);
      }
      await writeFile(path, original, "latin1");
    }
  }
  return { counts, findings };
}
