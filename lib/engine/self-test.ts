/** Compares each of a GPU's kernel families with the CPU back end's float32 results. */
import { availableParallelism } from "node:os";
import { openNativeEngine } from "../addon/lifetime.js";
import { type Device, loadDevice } from "../addon/load.js";
import type { Dtype, NativeModel, ProbeOutput } from "../addon/types.js";
import { applyVariants, type VariantValues } from "../addon/variants.js";
import { getErrorMessage } from "../common/errors.js";
import { createDecoderSpec } from "../models/families/decoder.js";
import type { KernelShape } from "./variant-cache.js";

export interface KernelTarget {
  device: Device;
  dtype: Dtype;
  shape: KernelShape;
  /** The device memory that autotuning may use. */
  maxBytes: number;
}

/** Exceeds the token count that a block reads at once; not a multiple of the vector width. */
const VOCABULARY_SIZE = 9001;

/**
 * The maximum error of an element, relative to its expected magnitude plus the output's RMS, by the
 * dtype that it is stored in.
 */
const TOLERANCES: Record<Dtype, number> = { float32: 1e-3, bfloat16: 5e-2 };

/** Creates a model with the dimensions in `shape`, by default with one layer. */
export function createProbeModel(
  shape: KernelShape,
  dtype: Dtype,
  layers = 1,
  vocabSize = VOCABULARY_SIZE,
): NativeModel {
  const pairCount = shape.headDim / 2;
  const spec = createDecoderSpec({
    ...shape,
    layers,
    vocabSize,
    tiedEmbeddings: true,
    normEpsilon: 1e-6,
    ropeFrequencies: Float32Array.from({ length: pairCount }, (_, i) => 1e4 ** (-i / pairCount)),
    ropeScale: 1,
  });
  return { ...spec, dtype, threads: availableParallelism(), tokenizerSize: vocabSize };
}

function findMismatch(output: ProbeOutput, reference: ProbeOutput): string | undefined {
  const actual = new Float32Array(output.values);
  const expected = new Float32Array(reference.values);
  const rms = Math.sqrt(expected.reduce((sum, value) => sum + value * value, 0) / expected.length);
  const tolerance = TOLERANCES[output.dtype];
  // Negated, so that NaN is a mismatch.
  const index = expected.findIndex(
    (value, i) => !(Math.abs(actual[i] - value) <= tolerance * (Math.abs(value) + rms)),
  );
  if (index < 0) return undefined;
  return (
    `element ${index} of "${output.name}" is ${actual[index].toPrecision(6)}, ` +
    `expected ${expected[index].toPrecision(6)}`
  );
}

/** Resolves to a description of the first kernel that fails, or to undefined if all pass. */
export type SelfTest = (variants: VariantValues) => Promise<string | undefined>;

/** Computes the reference results once, for any number of variants. */
export async function createSelfTest(
  device: Device,
  dtype: Dtype,
  shape: KernelShape,
): Promise<SelfTest> {
  const references = new Map<string, ProbeOutput[]>();
  const cpuModel = createProbeModel(shape, "float32");
  await using cpuEngine = await openNativeEngine(loadDevice("cpu").addon, cpuModel);
  for (const name of device.addon.probeNames) {
    references.set(name, await cpuEngine.native.runProbe({ name }));
  }

  return async (variants) => {
    await using gpu = await openNativeEngine(device.addon, createProbeModel(shape, dtype));
    await applyVariants(gpu.native, device.info, variants);
    for (const [name, expected] of references) {
      const compareOutputs = (outputs: ProbeOutput[]): string | undefined =>
        outputs.map((output, index) => findMismatch(output, expected[index])).find(Boolean);
      const failure = await gpu.native.runProbe({ name }).then(compareOutputs, getErrorMessage);
      if (failure) return `kernel ${name} (${dtype}, head size ${shape.headDim}): ${failure}`;
    }
    return undefined;
  };
}
