/** Inherits data options from a model's training run, so that evaluation uses the same holdout. */
import { isAbsolute, relative, resolve } from "node:path";
import { type JobRecord, readJobRecord } from "../common/output-directory.js";
import { type ExecutionContext, emitWarning } from "../common/progress.js";
import { hasTestSplit } from "../data/load.js";
import { dataOptions } from "../options/data.js";
import { type EvalOptions, evalOptions } from "../options/eval.js";
import { type OptionsInput, parseOptions, pickOptions } from "../options/parse.js";

const { data, split, limit, solution_column, system_prompt, ...inheritableOptions } = dataOptions;

/** Job directories relative to a model: a checkpoint's run, or the enclosing comparison. */
const JOB_LOCATIONS = [
  ["..", "train"],
  ["..", "compare"],
  ["../..", "compare"],
] as const;

/** Recorded paths may be relative to a different working directory. */
function hasSameData({ options }: JobRecord, directory: string, data: string): boolean {
  const recordedPath = String(options.data);
  const relocatedPath = resolve(directory, relative(String(options.output_dir), recordedPath));
  if (resolve(data) === resolve(recordedPath)) return true;
  return !isAbsolute(recordedPath) && resolve(data) === relocatedPath;
}

async function findTrainingRun({ model, data }: EvalOptions): Promise<JobRecord | undefined> {
  for (const [relativePath, kind] of JOB_LOCATIONS) {
    const directory = resolve(model, relativePath);
    const record = await readJobRecord(directory, kind).catch(() => undefined);
    if (record && hasSameData(record, directory, data)) return record;
  }
  return undefined;
}

async function isEvaluatingTrainingRows(
  options: EvalOptions,
  runRecord: JobRecord,
  executionContext: ExecutionContext,
): Promise<boolean> {
  if (options.holdout || options.split !== "test") return false;
  const split = String(runRecord.options.split ?? "train");
  return !(await hasTestSplit({ ...options, split }, executionContext));
}

/** If the model was trained on the same `data`, unset data options default to that run's values. */
export async function parseEvalOptions(
  rawOptions: OptionsInput<typeof evalOptions>,
  executionContext: ExecutionContext,
): Promise<EvalOptions> {
  const requestedOptions = parseOptions(evalOptions, rawOptions);
  const runRecord = await findTrainingRun(requestedOptions);
  if (!runRecord) return { ...requestedOptions, split: requestedOptions.split ?? "test" };
  const inherited = pickOptions(inheritableOptions, runRecord.options);
  // `holdout` defines only the train and test splits.
  if (!["train", "test"].includes(requestedOptions.split || "test")) inherited.holdout = undefined;
  const explicitOptions = pickOptions(evalOptions, rawOptions);
  const options = parseOptions(evalOptions, { ...inherited, ...explicitOptions });
  options.split ??= "test";
  if (options.holdout !== requestedOptions.holdout) {
    executionContext.onNotice?.(`Using holdout ${options.holdout} from the model's training run.`);
  } else if (await isEvaluatingTrainingRows(options, runRecord, executionContext)) {
    const message = `${options.data} has no test split; evaluating on training rows.`;
    emitWarning(executionContext, message);
  }
  return options;
}
