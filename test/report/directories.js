import { mkdir } from "node:fs/promises";
import { join } from "node:path";
import { computeEvaluation } from "../eval/samples.js";
import { writeLines } from "../support/cli.js";

async function writeFiles(directory, files) {
  await mkdir(directory, { recursive: true });
  for (const [name, rows] of Object.entries(files)) {
    await writeLines(join(directory, name), rows);
  }
  return directory;
}

export async function writeEvaluation(directory, samples) {
  return writeFiles(directory, {
    "eval.json": [await computeEvaluation(samples)],
    "samples.jsonl": samples,
  });
}

/** Writes a run with loss 1 / step. `evaluations` are its periodic evaluations. */
export function writeRun(directory, steps, evaluations = []) {
  const metrics = Array.from({ length: steps }, (_, index) => {
    const step = index + 1;
    return { step, loss: 1 / step, reward: step / steps, grad_norm: 1, kl: null };
  });
  return writeFiles(directory, { "metrics.jsonl": metrics, "evals.jsonl": evaluations });
}

/** `arms` maps each label to its samples. */
export async function writeComparison(directory, { title, notes, arms }) {
  const entries = [];
  for (const [index, [label, samples]] of Object.entries(arms).entries()) {
    const arm = { label, run: `arm-${index}`, eval: `eval/arm-${index}` };
    const periodic = await computeEvaluation(samples.slice(0, 20));
    await writeEvaluation(join(directory, arm.eval), samples);
    const evaluations = [10, 20, 30].map((step) => ({ step, ...periodic }));
    await writeRun(join(directory, arm.run), 30, evaluations);
    entries.push([arm.run, arm]);
  }
  const comparison = { title, notes, arms: Object.fromEntries(entries) };
  return writeFiles(directory, { "compare.json": [comparison] });
}
