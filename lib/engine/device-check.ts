/** `cerl doctor`'s self-test, which ignores cached passing results. */
import type { Device } from "../addon/load.js";
import { completeVariants, formatVariants } from "../addon/variants.js";
import { createSelfTest } from "./self-test.js";
import { VariantCache } from "./variant-cache.js";

const HEAD_DIMS = [16, 32, 64, 128];
const SHAPE = { hiddenSize: 256, intermediateSize: 512, numAttentionHeads: 2, numKeyValueHeads: 1 };

/**
 * Tests the default variants at every `headDim`, and every cached entry. A failure clears the
 * cache, so that the next job runs the self-test too. `failure` is null in a passing result.
 */
export async function checkDevice(device: Device) {
  const cache = await VariantCache.open(device);
  const defaultCases = HEAD_DIMS.map((headDim) => ({
    dtype: "bfloat16" as const,
    shape: { ...SHAPE, headDim, headNorms: true },
    variants: completeVariants(device.info),
  }));
  const results = [];
  for (const { dtype, shape, variants } of [...defaultCases, ...(await cache.list())]) {
    const runSelfTest = await createSelfTest(device, dtype, shape);
    results.push({
      dtype,
      shape:
        `hidden ${shape.hiddenSize}, feed-forward ${shape.intermediateSize}, ` +
        `${shape.numAttentionHeads}/${shape.numKeyValueHeads} heads of ${shape.headDim}`,
      kernel_variants: formatVariants(variants),
      failure: (await runSelfTest(variants)) ?? null,
    });
  }
  const passed = results.every(({ failure }) => failure === null);
  if (!passed) await cache.clear();
  return { results, passed };
}
