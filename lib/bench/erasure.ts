import { mkdir } from "node:fs/promises";
import { join } from "node:path";
import type { DeviceKind } from "../addon/load.js";
import type { ExecutionContext } from "../common/progress.js";
import { wrapWriteError, writeFileAtomic, writeJsonAtomic } from "../common/write-file.js";
import { Engine } from "../engine/engine.js";
import { ERASURE_POLICIES, erasureBenchOptions } from "../options/bench.js";
import { type OptionsInput, parseOptions } from "../options/parse.js";
import { getRuntimeInfo, setUpBenchmark } from "./benchmark-model.js";
import type { Dimension, ErasureBenchmark, ErasureCase } from "./erasure-case.js";
import { checkCase, runCase } from "./erasure-case.js";

/** The first value of each list defines the base case. */
const SWEEPS: Record<DeviceKind, Record<Dimension, number[]>> = {
  cpu: {
    prompt_tokens: [64, 512],
    thought_tokens: [32, 96],
    state_tokens: [16, 48],
    rounds: [2, 4],
    batch: [1, 8],
  },
  cuda: {
    prompt_tokens: [256, 4096],
    thought_tokens: [256, 64, 768],
    state_tokens: [96, 32],
    rounds: [3, 6],
    batch: [16, 1, 64],
  },
};

const DIMENSIONS = Object.keys(SWEEPS.cpu) as Dimension[];

/** Varies one dimension at a time. If `rawOptions` sets any, only its lists are swept. */
function createCases(
  defaults: Record<Dimension, number[]>,
  rawOptions: { [Key in Dimension]?: number[] | undefined },
): Omit<ErasureCase, "policies">[] {
  const hasOverride = DIMENSIONS.some((dimension) => rawOptions[dimension]);
  const listSizes = (dimension: Dimension): number[] =>
    rawOptions[dimension] ?? defaults[dimension].slice(0, hasOverride ? 1 : undefined);
  const baseEntries = DIMENSIONS.map((dimension) => [dimension, listSizes(dimension)[0]]);
  const baseSizes = Object.fromEntries(baseEntries) as Record<Dimension, number>;
  const variations = DIMENSIONS.flatMap((dimension) =>
    [...new Set(listSizes(dimension))]
      .slice(1)
      .map((size) => ({ ...baseSizes, [dimension]: size, varies: dimension })),
  );
  return [{ ...baseSizes, varies: null }, ...variations];
}

async function saveResults(outputDirectory: string, benchmark: ErasureBenchmark): Promise<void> {
  await writeJsonAtomic(join(outputDirectory, "erasure.json"), benchmark);
  const { renderErasurePage } = await import("./erasure-page.js");
  await writeFileAtomic(join(outputDirectory, "erasure.html"), await renderErasurePage(benchmark));
}

/** Runs the same traces under each erasure policy: keep, exact, reprefill and stale. */
export async function benchErasure(
  rawOptions: OptionsInput<typeof erasureBenchOptions> = {},
  executionContext: ExecutionContext = {},
): Promise<ErasureBenchmark> {
  const options = parseOptions(erasureBenchOptions, rawOptions);
  const { output_dir: outputDirectory } = options;
  const { signal } = executionContext;
  const policies = [...new Set(options.policies ?? ERASURE_POLICIES)];
  const { device, model } = await setUpBenchmark(options, executionContext);
  const cases = createCases(SWEEPS[device.kind], options);
  await using engine = await Engine.open(model, options, { device }, executionContext);
  for (const sizes of cases) checkCase(engine, sizes, policies);
  if (outputDirectory) {
    await mkdir(outputDirectory, { recursive: true }).catch((error: unknown) => {
      throw wrapWriteError(outputDirectory, error);
    });
  }

  const total = cases.reduce((sum, { rounds }) => sum + rounds * policies.length, 0);
  let completedCount = 0;
  const onRound = (): void =>
    executionContext.onProgress?.({ stage: "erasure", done: ++completedCount, total });
  const benchmark: ErasureBenchmark = { ...getRuntimeInfo(engine, options.threads), cases: [] };
  for (const sizes of cases) {
    // The first run at a size grows the device's scratch memory or captures its graphs.
    const warmUpSizes = {
      ...sizes,
      prompt_tokens: 1,
      thought_tokens: 1,
      state_tokens: 1,
      rounds: 2,
    };
    await runCase(engine, warmUpSizes, policies.slice(0, 1), { signal });
    const results = await runCase(engine, sizes, policies, { signal, onRound });
    benchmark.cases.push({ ...sizes, policies: results });
    if (outputDirectory) await saveResults(outputDirectory, benchmark);
  }
  return benchmark;
}
