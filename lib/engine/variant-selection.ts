/** Chooses an engine's kernel variants. On a GPU, only values that pass the self-test are used. */
import {
  completeVariants,
  formatVariants,
  listVariants,
  parseVariants,
  readVariantOverrides,
  type VariantValues,
} from "../addon/variants.js";
import { CerlError, getErrorMessage } from "../common/errors.js";
import { SINGLE_PROCESS } from "../common/process-group.js";
import { type ExecutionContext, emitWarning } from "../common/progress.js";
import { autotune } from "./autotune.js";
import { openWorkloads } from "./autotune-workloads.js";
import { createSelfTest, type KernelTarget, type SelfTest } from "./self-test.js";
import { VariantCache } from "./variant-cache.js";
import { WorkQueue } from "./work-queue.js";

/** Serializes autotuning: concurrent engines would skew the timings and duplicate the work. */
const tuningQueue = new WorkQueue();

async function tuneVariants(
  target: KernelTarget,
  fixedValues: VariantValues,
  runSelfTest: SelfTest,
  executionContext: ExecutionContext,
): Promise<VariantValues> {
  const { info } = target.device;
  const initialValues = completeVariants(info, fixedValues);
  const tunable = listVariants(info).filter(({ name }) => !(name in fixedValues));
  if (tunable.length === 0) return initialValues;

  await using workloads = await openWorkloads(target, executionContext.signal);
  const isCorrect = async (candidate: VariantValues): Promise<boolean> => {
    const failure = await runSelfTest(candidate);
    if (!failure) return true;
    emitWarning(executionContext, `Autotuning rejected ${formatVariants(candidate)}: ${failure}.`);
    return false;
  };
  const reportProgress = (done: number) =>
    executionContext.onProgress?.({ stage: "autotune", done, total: tunable.length });
  reportProgress(0);
  const tuned = await autotune({ ...workloads, isCorrect }, tunable, initialValues, reportProgress);
  const flag = `--kernel-variants ${formatVariants(tuned)}`;
  executionContext.onNotice?.(`Autotuned for ${info.name}: ${flag}`);
  return tuned;
}

async function resolveGpuVariants(
  target: KernelTarget,
  fixed: VariantValues,
  executionContext: ExecutionContext,
): Promise<VariantValues> {
  const { device, dtype, shape } = target;
  const cache = await VariantCache.open(device);
  const cacheEntry = await cache.read({ dtype, shape, fixed });
  if (cacheEntry) return cacheEntry.variants;

  const runSelfTest = await createSelfTest(device, dtype, shape);
  const failure = await runSelfTest(completeVariants(device.info, fixed));
  if (failure) {
    throw new CerlError(
      `The self-test failed on ${device.info.name} (${device.info.details}) in ${failure}. ` +
        "Results on this GPU would be wrong. Check the driver, or pass --device cpu.",
    );
  }
  const variants = await tuneVariants(target, fixed, runSelfTest, executionContext);
  await cache.write({ dtype, shape, fixed, variants }).catch((error: unknown) => {
    const warning = `The self-test result is not cached: ${getErrorMessage(error)}.`;
    emitWarning(executionContext, `${warning} Set XDG_CACHE_HOME.`);
  });
  return variants;
}

/**
 * In order of precedence: the environment variables, the `kernel_variants` option, a checkpoint's
 * stored values, and the autotuner. Rank 0 chooses, and every rank tests the choice on its GPU.
 */
export async function chooseVariants(
  target: KernelTarget,
  { option, stored }: { option: string | undefined; stored: VariantValues | undefined },
  executionContext: ExecutionContext,
): Promise<VariantValues> {
  const { kind, info } = target.device;
  const { ranks = SINGLE_PROCESS } = executionContext;
  const resolveVariants = async (fixedValues: VariantValues): Promise<VariantValues> =>
    kind === "cpu"
      ? completeVariants(info, fixedValues)
      : tuningQueue.add(() => resolveGpuVariants(target, fixedValues, executionContext));

  const previousValues = stored && completeVariants(info, stored);
  const selectedValues = await ranks.runOnMainProcess(() => {
    const requestedValues = option ? parseVariants(info, option) : previousValues;
    return resolveVariants({ ...requestedValues, ...readVariantOverrides(info) });
  });
  if (previousValues && formatVariants(previousValues) !== formatVariants(selectedValues)) {
    executionContext.onNotice?.(
      "Results may round differently from an uninterrupted run: the checkpoint has different " +
        `kernel variants (${formatVariants(previousValues)}).`,
    );
  }
  if (ranks.isMainProcess) return selectedValues;
  return resolveVariants(parseVariants(info, formatVariants(selectedValues)));
}
