/** Autotuning benchmarks, run on at most `MAX_LAYER_COUNT` layers with random weights. */
import { openNativeEngine } from "../addon/lifetime.js";
import { type NativeEngine, PAGE_TOKENS, type WorkloadName } from "../addon/types.js";
import { applyVariants } from "../addon/variants.js";
import { deriveSeed, Random } from "../common/random.js";
import { countElements } from "../models/tensor.js";
import { computeAttentionLimits } from "./attention-plan.js";
import type { AutotuneTarget } from "./autotune.js";
import { EMPTY_CONTEXT, extendContext } from "./context.js";
import { parseModelOutput } from "./model-runner.js";
import { packSequences } from "./pack.js";
import { Scheduler, type SchedulerLimits } from "./scheduler.js";
import { createProbeModel, type KernelTarget } from "./self-test.js";

/** `attentionWorkers` of an H100. The sizes below are scaled down for a device with fewer. */
const REFERENCE_WORKER_COUNT = 792;
const MIN_SCALE = 1 / 16;
/** Several times the L2 cache, so that each step reads its weights from memory. */
const MIN_PARAMETER_COUNT = 200e6;
const MAX_LAYER_COUNT = 8;
const VOCABULARY_SIZE = 512;
const CACHE_TOKEN_COUNT = 2 ** 18;
const MAX_ROW_COUNT = 4096;
const DECODE_STEP_COUNT = 16;
const TRAINING_SEQUENCE_LENGTH = 2048;
const TRAINING_SEQUENCE_COUNT = 2;
const TIMED_RUN_COUNT = 3;

/** Groups of rows that share a prompt. Each row's suffix length is log-normal around `suffixLength`. */
type RolloutCase = [groupCount: number, groupSize: number, suffixLength: number];

const PROMPT_LENGTH = 256;
const ROLLOUT_CASES: Record<Exclude<WorkloadName, "training">, RolloutCase[]> = {
  smallDecode: [
    [1, 2, 1024],
    [4, 4, 1024],
    [8, 4, 512],
    [16, 4, 512],
  ],
  largeDecode: [
    [16, 8, 1024],
    [16, 20, 320],
  ],
  prefill: [[2, 1, 2048]],
};

const scaleCount = (count: number, scale: number): number => Math.ceil(count * scale);

async function writeRandomWeights(native: NativeEngine, totalCount: number, deviation: number) {
  const random = new Random(0, "autotune");
  const block = Float32Array.from({ length: 2 ** 16 }, () => deviation * random.nextGaussian());
  const chunk = new Float32Array(2 ** 22);
  for (let offset = 0; offset < chunk.length; offset += block.length) chunk.set(block, offset);
  for (let offset = 0; offset < totalCount; offset += chunk.length) {
    const byteCount = Math.min(chunk.length, totalCount - offset) * chunk.BYTES_PER_ELEMENT;
    const bytes = new Uint8Array(chunk.buffer, 0, byteCount);
    await native.write({ store: "weights", offset, dtype: "float32", bytes });
  }
}

/** The minimum duration of `runWorkload`, after a warm-up for kernel loading and graph capture. */
async function measureSeconds(runWorkload: () => Promise<unknown>): Promise<number> {
  await runWorkload();
  let minMilliseconds = Infinity;
  for (let index = 0; index < TIMED_RUN_COUNT; index++) {
    const startMs = performance.now();
    await runWorkload();
    minMilliseconds = Math.min(minMilliseconds, performance.now() - startMs);
  }
  return minMilliseconds / 1000;
}

/** Times the case's first prefill batch, or else the first decode batch after all its prefills. */
async function measureRollout(
  native: NativeEngine,
  limits: SchedulerLimits,
  [groupCount, groupSize, suffixLength]: RolloutCase,
  scale: number,
  isPrefill: boolean,
): Promise<number> {
  const random = new Random(0, "autotune");
  const generateIds = (count: number) =>
    Array.from({ length: scaleCount(count, scale) }, () => random.nextInt(VOCABULARY_SIZE));
  const scheduler = new Scheduler(limits);
  for (let groupIndex = 0; groupIndex < scaleCount(groupCount, scale); groupIndex++) {
    const context = extendContext(EMPTY_CONTEXT, generateIds(PROMPT_LENGTH));
    for (let rowIndex = 0; rowIndex < groupSize; rowIndex++) {
      void scheduler.addRequest({
        context,
        forced: generateIds(suffixLength * Math.exp(random.nextGaussian() / 2)),
        maxTokens: Infinity,
        stopTokenIds: [],
        sampling: { temperature: 1, topK: 0, topP: 1 },
        seed: deriveSeed(groupIndex, rowIndex),
        priority: 0,
      });
    }
  }
  let step = scheduler.schedule();
  while (step?.prefills.length && !isPrefill) {
    const { byteLength } = await native.executeModel(step.batch);
    // Zeros replace the samples, which an untested variant may have made NaN.
    const zeroOutput = parseModelOutput(new ArrayBuffer(byteLength), step.sampledSequences.length);
    scheduler.updateFromOutput(step, zeroOutput);
    step = scheduler.schedule();
  }
  if (!step) throw new Error(`No autotuning batch fits ${limits.pages} pages.`);
  const steps = Math.min(step.batch.steps, scaleCount(DECODE_STEP_COUNT, scale));
  const slots = step.batch.slots.subarray(0, steps * step.batch.tokens.length);
  const batch = { ...step.batch, steps, slots };
  return measureSeconds(() => native.executeModel(batch));
}

/** Creates a pass of sequences with no shared prefix and a supervised target on every row. */
function createTrainingPass(scale: number) {
  const length = scaleCount(TRAINING_SEQUENCE_LENGTH, scale);
  const logitRows = TRAINING_SEQUENCE_COUNT * length;
  const ids = Array.from({ length }, (_, index) => (index + 1) % VOCABULARY_SIZE);
  const targets = { ids, logprobs: ids.map(() => 0), supervised: true, temperature: 1, weight: 1 };
  const sequences = Array.from({ length: TRAINING_SEQUENCE_COUNT }, (_, firstId) => {
    return { ...targets, context: extendContext(EMPTY_CONTEXT, [firstId]), advantage: 0 };
  });
  const [{ batch }] = packSequences(sequences, { microBatchRows: logitRows, maxPassRows: 0 });
  const loss = { epsilonLow: 0, epsilonHigh: 0, beta: 0 };
  return { ...batch, ...loss, kind: "gradient" as const, logitRows, gradientCheckpointing: false };
}

/** Halves `scale` until the engine fits `target.maxBytes`. */
export async function openWorkloads(
  target: KernelTarget,
  signal: AbortSignal | undefined,
  scale = Math.min(1, Math.sqrt(target.device.info.attentionWorkers / REFERENCE_WORKER_COUNT)),
): Promise<Pick<AutotuneTarget, "measure"> & AsyncDisposable> {
  const { device, dtype, shape, maxBytes } = target;
  const { hiddenSize, intermediateSize, numAttentionHeads, numKeyValueHeads, headDim } = shape;
  const layerParameterCount =
    hiddenSize * (3 * intermediateSize + 2 * (numAttentionHeads + numKeyValueHeads) * headDim);
  const layerCount = Math.min(MAX_LAYER_COUNT, MIN_PARAMETER_COUNT / layerParameterCount);
  const model = createProbeModel(shape, dtype, scaleCount(layerCount, scale), VOCABULARY_SIZE);
  await using stack = new AsyncDisposableStack();
  const { native, layout } = stack.use(await openNativeEngine(device.addon, model));

  const pass = createTrainingPass(scale);
  const batchLimits = { maxNumBatchedTokens: MAX_ROW_COUNT, maxNumSeqs: MAX_ROW_COUNT / 4 };
  const settings = { ...batchLimits, optimizer: true, reference: false, poolBytes: 0 };
  const sizes = await native.measure({ ...pass, ...settings, passRows: pass.tokens.length });
  const pages = scaleCount(CACHE_TOKEN_COUNT / PAGE_TOKENS, scale);
  const poolBytes = Math.max(pages * sizes.pageBytes, sizes.passBytes);
  if (sizes.storeBytes + sizes.workspaceBytes + poolBytes > maxBytes && scale > MIN_SCALE) {
    return await openWorkloads(target, signal, scale / 2);
  }
  await native.allocate({ ...settings, poolBytes });
  const weightCount = Math.max(...layout.map(({ offset, shape }) => offset + countElements(shape)));
  await writeRandomWeights(native, weightCount, 1 / Math.sqrt(hiddenSize));

  const resources = stack.move();
  return {
    async measure(variants, workloads) {
      await applyVariants(native, device.info, variants);
      const attention = computeAttentionLimits(device.info, shape, variants);
      const limits = { ...batchLimits, pages, maxIdlePages: 0, contextLength: Infinity, attention };
      const seconds: number[] = [];
      for (const name of workloads) {
        signal?.throwIfAborted();
        const isPrefill = name === "prefill";
        if (name === "training")
          seconds.push(await measureSeconds(() => native.forwardBackward(pass)));
        for (const rolloutCase of name === "training" ? [] : ROLLOUT_CASES[name]) {
          seconds.push(await measureRollout(native, limits, rolloutCase, scale, isPrefill));
        }
      }
      return seconds;
    },
    [Symbol.asyncDispose]: () => resources.disposeAsync(),
  };
}
