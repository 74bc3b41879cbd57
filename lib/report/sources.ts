import { readdir, readFile } from "node:fs/promises";
import { basename, join, resolve } from "node:path";
import { z } from "zod";
import { CerlError, getErrorMessage } from "../common/errors.js";
import { parseObject, parseWithSchema } from "../common/json.js";
import { EVALUATION_FILE_NAME, SAMPLES_FILE_NAME } from "../eval/files.js";
import { METRICS_FILE } from "../train/log-files.js";

const COMPARE_FILE = "compare.json";

/** The input directories of one report column. */
export interface Source {
  label: string;
  run?: string | undefined;
  evaluation?: string | undefined;
}

export interface Sources {
  title?: string | undefined;
  notes: string[];
  sources: Source[];
}

const compareSchema = z.object({
  title: z.string(),
  notes: z.array(z.string()),
  arms: z.record(
    z.string(),
    z.object({ label: z.string(), run: z.string().optional(), eval: z.string().optional() }),
  ),
});

async function readComparison(directory: string): Promise<Sources> {
  const path = join(directory, COMPARE_FILE);
  const rawComparison = parseObject(await readFile(path, "utf8"), path);
  const { title, notes, arms } = parseWithSchema(compareSchema, rawComparison, path);
  const sources = Object.values(arms).map((arm) => ({
    label: arm.label,
    run: arm.run && join(directory, arm.run),
    evaluation: arm.eval && join(directory, arm.eval),
  }));
  return { title, notes, sources };
}

async function readDirectory(directory: string): Promise<Sources> {
  const entries = await readdir(directory).catch((error: unknown) => {
    const message = `Cannot read the directory ${directory}: ${getErrorMessage(error)}`;
    throw new CerlError(message, { cause: error });
  });
  if (entries.includes(COMPARE_FILE)) return readComparison(directory);
  const run = entries.includes(METRICS_FILE) ? directory : undefined;
  const evaluation = entries.includes(EVALUATION_FILE_NAME) ? directory : undefined;
  if (run ?? evaluation) {
    return { notes: [], sources: [{ label: basename(resolve(directory)), run, evaluation }] };
  }
  if (entries.includes(SAMPLES_FILE_NAME)) {
    throw new CerlError(`The evaluation in ${directory} is unfinished. Rerun \`cerl eval\`.`);
  }
  throw new CerlError(
    `${directory} has no ${EVALUATION_FILE_NAME}, ${METRICS_FILE} or ${COMPARE_FILE}. Pass the output_dir ` +
      "of `cerl eval`, `cerl train` or a finished `cerl compare`.",
  );
}

/** Columns with duplicate labels are labeled with their directory instead. */
export async function findSources(directories: readonly string[]): Promise<Sources> {
  const distinct = new Map(directories.map((directory) => [resolve(directory), directory]));
  const results = await Promise.all(distinct.values().map(readDirectory));
  const allSources = results.flatMap(({ sources }) => sources);
  const sourcesByLabel = Map.groupBy(allSources, ({ label }) => label);
  const disambiguateLabel = (source: Source): Source => {
    const isUnique = sourcesByLabel.get(source.label)?.length === 1;
    return isUnique ? source : { ...source, label: source.run ?? source.evaluation ?? "" };
  };
  return {
    title: results.length === 1 ? results[0].title : undefined,
    notes: [...new Set(results.flatMap(({ notes }) => notes))],
    sources: allSources.map(disambiguateLabel),
  };
}
