import { availableParallelism } from "node:os";
import { chooseDevice, type Device, type DeviceKind } from "../addon/load.js";
import type { Dtype } from "../addon/types.js";
import { CerlError } from "../common/errors.js";
import type { ExecutionContext } from "../common/progress.js";
import { Random } from "../common/random.js";
import { type Context, EMPTY_CONTEXT, extendContext } from "../engine/context.js";
import type { Engine } from "../engine/engine.js";
import { openModel } from "../models/open.js";
import { createRandomModel } from "../models/random.js";
import { SHAPES, type ShapeName } from "../models/shapes.js";
import type { ModelSource } from "../models/types.js";
import type { BenchModelOptions } from "../options/bench.js";

/** The model, device and dtype of a measurement. */
export interface RuntimeInfo {
  model: string;
  device: DeviceKind;
  device_name: string;
  dtype: Dtype;
  threads: number;
}

const MAX_RUN_TOKENS = 2 ** 24;
const DEFAULT_SHAPES: Record<DeviceKind, ShapeName> = { cpu: "SmolLM2-135M", cuda: "Qwen3-1.7B" };

/** A `name` in `SHAPES` creates random weights. Any other is a directory or a hub id. */
export async function openBenchmarkModel(
  name: string,
  executionContext: ExecutionContext = {},
): Promise<ModelSource> {
  const shapeEntry = Object.entries(SHAPES).find(
    ([key]) => key.toLowerCase() === name.toLowerCase(),
  );
  if (!shapeEntry) return openModel(name, executionContext);
  return { ...(await createRandomModel({ config: shapeEntry[1], seed: 0 })), name: shapeEntry[0] };
}

export interface BenchmarkSetup<Options = BenchModelOptions> {
  options: Options;
  device: Device;
  model: ModelSource;
  executionContext: ExecutionContext;
}

/** The default model depends on the device kind. */
export async function setUpBenchmark<Options extends BenchModelOptions>(
  options: Options,
  executionContext: ExecutionContext,
): Promise<BenchmarkSetup<Options>> {
  const device = chooseDevice(options.device);
  const name = options.model ?? DEFAULT_SHAPES[device.kind];
  const model = await openBenchmarkModel(name, executionContext);
  return { options, device, model, executionContext };
}

export function getRuntimeInfo(
  { model, device, dtype }: Engine,
  threadCount?: number,
): RuntimeInfo {
  return {
    model: model.name,
    device: device.kind,
    device_name: device.info.name,
    dtype,
    threads: threadCount ?? availableParallelism(),
  };
}

export function mergeSizes<Sizes extends Record<keyof Sizes, number>>(
  defaults: Sizes,
  overrides: { [Key in keyof NoInfer<Sizes>]?: number | undefined },
): Sizes {
  const sizes: Record<keyof Sizes, number> = { ...defaults };
  for (const key in defaults) sizes[key] = overrides[key] ?? defaults[key];
  return sizes as Sizes;
}

/** A sample that reaches the context length is truncated, which would make its rate wrong. */
export function checkContextLength({ name, architecture }: ModelSource, tokenCount: number): void {
  if (tokenCount <= architecture.contextLength) return;
  throw new CerlError(
    `Path length ${tokenCount} exceeds the context length of ${name}, ` +
      `${architecture.contextLength}. Reduce the token counts.`,
  );
}

export function checkTokenCounts(model: ModelSource, pathLength: number, tokenCount: number): void {
  checkContextLength(model, pathLength);
  if (tokenCount <= MAX_RUN_TOKENS) return;
  throw new CerlError(
    `The benchmark has ${tokenCount} tokens; the limit is ${MAX_RUN_TOKENS}. Reduce its sizes.`,
  );
}

/** Token ids seeded by `labels`. Lists with different labels share a prefix only by chance. */
export function createRandomIds(
  tokenizerSize: number,
  count: number,
  ...labels: readonly (number | string)[]
): number[] {
  const random = new Random(0, "bench", ...labels);
  return Array.from({ length: count }, () => random.nextInt(tokenizerSize));
}

export function createRandomPrompt(engine: Engine, tokenCount: number, index: number): Context {
  const tokenIds = createRandomIds(engine.tokenizerSize, tokenCount, "prompt", index);
  return extendContext(EMPTY_CONTEXT, tokenIds);
}
