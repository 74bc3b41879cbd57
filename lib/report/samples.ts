import { join } from "node:path";
import { promisify } from "node:util";
import { gzip } from "node:zlib";
import { SAMPLES_FILE_NAME } from "../eval/files.js";
import { type EvalSample, sampleSchema } from "../eval/sample.js";
import {
  FILTERS,
  isExcluded,
  LENGTH_LABELS,
  type LengthName,
  SAMPLES_PER_CHUNK,
  type SampleIndex,
} from "./page-data.js";
import { readRecords } from "./records.js";

const gzipAsync = promisify(gzip);

function getLengths({ branch, full, erased }: EvalSample): [LengthName, number][] {
  const lengths: [LengthName, number][] = [
    ["thought", branch.thought_tokens],
    ["full", full.thought_tokens],
    ["erased", erased.thought_tokens],
  ];
  return branch.state === null ? lengths : [...lengths, ["state", branch.state_tokens]];
}

/** Computes length histograms of all samples, and packs samples up to `maxSize` characters. */
export async function packSamples(
  directory: string,
  maxSize: number,
  signal: AbortSignal | undefined,
): Promise<{ index: SampleIndex; chunks: string[] }> {
  const names = Object.keys(LENGTH_LABELS);
  const histograms = Object.fromEntries(names.map((name) => [name, new Map<number, number>()]));
  const matches: number[] = [];
  const chunks: string[] = [];
  const pendingSamples: EvalSample[] = [];
  let total = 0;
  let remainingSize = maxSize;
  const flushChunk = async (): Promise<void> => {
    const chunk = (await gzipAsync(JSON.stringify(pendingSamples.splice(0)))).toString("base64");
    chunks.push(chunk);
    remainingSize -= chunk.length;
  };

  for await (const sample of readRecords(
    join(directory, SAMPLES_FILE_NAME),
    sampleSchema,
    signal,
  )) {
    total++;
    for (const [name, tokenCount] of isExcluded(sample) ? [] : getLengths(sample)) {
      histograms[name].set(tokenCount, (histograms[name].get(tokenCount) ?? 0) + 1);
    }
    if (remainingSize <= 0) continue;
    const { full_independent, erased_independent, swapped, ...embeddedSample } = sample;
    matches.push(FILTERS.reduce((mask, [, isMatch], bit) => mask | (+isMatch(sample) << bit), 0));
    if (pendingSamples.push(embeddedSample) === SAMPLES_PER_CHUNK) await flushChunk();
  }
  if (pendingSamples.length > 0) await flushChunk();

  const entries = names.map((name) => [name, [...histograms[name]]]);
  return { index: { total, matches, lengths: Object.fromEntries(entries) }, chunks };
}
