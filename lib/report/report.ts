import { createReadStream, existsSync } from "node:fs";
import { mkdir } from "node:fs/promises";
import { dirname, join } from "node:path";
import { text } from "node:stream/consumers";
import { z } from "zod";
import { CerlError } from "../common/errors.js";
import type { ExecutionContext } from "../common/progress.js";
import { writeFileAtomic } from "../common/write-file.js";
import { evaluationSchema } from "../eval/evaluation.js";
import { readEvaluation } from "../eval/files.js";
import { type OptionsInput, parseOptions } from "../options/parse.js";
import { writeReportOptions } from "../options/report.js";
import { EVALS_FILE, METRICS_FILE } from "../train/log-files.js";
import { type ColumnInput, REPORT_PREFIX, renderReport } from "./html.js";
import type { Point } from "./page-data.js";
import { readRecords } from "./records.js";
import { packSamples } from "./samples.js";
import { findSources, type Source } from "./sources.js";

const REPORT_FILE = "report.html";
/** Maximum base64 length of the samples of all columns, which bounds the page load time. */
const MAX_SAMPLE_CHARACTERS = 48 * 2 ** 20;
const MAX_POINTS = 100;

const metricsSchema = z.looseObject({ step: z.number() });
const periodicEvaluationSchema = evaluationSchema.extend({ step: z.number() });

/** Averages equal-sized windows of `points`, producing at most `MAX_POINTS` points. */
function downsamplePoints(points: readonly Point[]): Point[] {
  const windowSize = Math.ceil(points.length / MAX_POINTS);
  return Array.from({ length: Math.ceil(points.length / windowSize) }, (_, index) => {
    const window = points.slice(index * windowSize, (index + 1) * windowSize);
    const computeMean = (axis: 0 | 1): number =>
      window.reduce((sum, point) => sum + point[axis], 0) / window.length;
    return [computeMean(0), computeMean(1)];
  });
}

/** Reads the curve of every numeric metric in the run's log, keyed by metric name. */
async function readCurves(run: string, signal?: AbortSignal): Promise<Record<string, Point[]>> {
  const curves = new Map<string, Point[]>();
  for await (const record of readRecords(join(run, METRICS_FILE), metricsSchema, signal)) {
    for (const [name, value] of Object.entries(record)) {
      if (name === "step" || typeof value !== "number") continue;
      curves.getOrInsert(name, []).push([record.step, value]);
    }
  }
  return Object.fromEntries([...curves].map(([name, points]) => [name, downsamplePoints(points)]));
}

async function readColumn(
  source: Source,
  maxSize: number,
  executionContext: ExecutionContext,
): Promise<ColumnInput> {
  const { label, run, evaluation: directory } = source;
  const { signal, onNotice } = executionContext;
  const records = run ? readRecords(join(run, EVALS_FILE), periodicEvaluationSchema, signal) : [];
  const periodicResults = await Array.fromAsync(records);
  const result = directory ? await readEvaluation(directory) : undefined;
  if (directory && !result) onNotice?.(`Skipped ${directory}: the evaluation is unfinished.`);
  const packed = directory && result ? await packSamples(directory, maxSize, signal) : undefined;
  const evaluation = result ?? periodicResults.at(-1);
  const column = {
    label,
    accuracy: evaluation && {
      full: evaluation.acc_full,
      erased: evaluation.acc_erased,
      skip: evaluation.acc_skip,
    },
    curves: run ? await readCurves(run, signal) : {},
    tracked: periodicResults.map(({ step, acc_full, acc_erased, asg, msg }) => {
      return { step, acc_full, acc_erased, asg, msg };
    }),
    samples: packed?.index.total ? packed.index : undefined,
  };
  return { column, evaluation, chunks: packed?.chunks ?? [] };
}

async function checkOutputPath(path: string): Promise<void> {
  if (!existsSync(path)) return;
  const prefix = await text(createReadStream(path, { end: REPORT_PREFIX.length - 1 }));
  if (prefix === REPORT_PREFIX || prefix === "") return;
  throw new CerlError(`${path} exists and is not a cerl report. Change --output.`);
}

/** Writes a self-contained HTML report for evaluation, run or comparison directories. */
export async function writeReport(
  rawOptions: OptionsInput<typeof writeReportOptions>,
  executionContext: ExecutionContext = {},
): Promise<{ output: string }> {
  const options = parseOptions(writeReportOptions, rawOptions);
  const { folders: directories } = options;
  const { sources, ...metadata } = await findSources(directories);
  const defaultDirectory = directories.length === 1 ? directories[0] : ".";
  const output = options.output ?? join(defaultDirectory, REPORT_FILE);
  await checkOutputPath(output);

  const maxSize = MAX_SAMPLE_CHARACTERS / sources.filter(({ evaluation }) => evaluation).length;
  const columns: ColumnInput[] = [];
  for (const source of sources) {
    columns.push(await readColumn(source, maxSize, executionContext));
    executionContext.onProgress?.({ stage: "report", done: columns.length, total: sources.length });
  }
  const title = options.title ?? metadata.title ?? sources.map(({ label }) => label).join(", ");
  const notes = options.notes ?? metadata.notes;
  await mkdir(dirname(output), { recursive: true });
  await writeFileAtomic(output, renderReport({ title, notes, columns }));
  return { output };
}
