import { closeNativeEngine } from "../addon/lifetime.js";
import type { Device } from "../addon/load.js";
import type * as addon from "../addon/types.js";
import { applyVariants, type VariantValues } from "../addon/variants.js";
import { CerlError } from "../common/errors.js";
import type { ProcessGroup } from "../common/process-group.js";
import type { ExecutionContext } from "../common/progress.js";
import { getTrainableTensors } from "../models/adapter.js";
import type { ModelSource, Tensors } from "../models/types.js";
import { computeAttentionLimits } from "./attention-plan.js";
import { type Context, getSegments } from "./context.js";
import { EngineCore } from "./engine-core.js";
import { type OpenArguments, type PlannedEngine, planEngine } from "./initialize.js";
import type { MemoryPlan } from "./memory-plan.js";
import { type ModelRunner, NativeModelRunner } from "./model-runner.js";
import { filterLayout, matchTensors, viewBuffer, writeBuffer } from "./parameter-buffers.js";
import type { Sample, SampleRequest } from "./request.js";
import { Scheduler, type SchedulerLimits } from "./scheduler.js";
import { chooseVariants } from "./variant-selection.js";

/** A model on a device. Concurrent requests share batches; the KV cache and training share a pool. */
export class Engine implements AsyncDisposable {
  readonly device: Device;
  readonly dtype: addon.Dtype;
  readonly plan: MemoryPlan;
  readonly tokenizerSize: number;
  /** With an optimizer, every rank participates in each optimizer step. */
  readonly ranks: ProcessGroup;
  readonly #layout: readonly addon.NamedTensor[];
  readonly #runner: NativeModelRunner;
  readonly #core: EngineCore;

  static open(...args: OpenArguments): Promise<Engine> {
    const [model, options, settings = {}, executionContext = {}] = args;
    return planEngine(args, async (plannedEngine) => {
      const { native, device, dtype, plan, ranks } = plannedEngine;
      const variants = await chooseVariants(
        { device, dtype, shape: model.architecture, maxBytes: plan.fixedBytes + plan.poolBytes },
        { option: options.kernel_variants, stored: settings.storedVariants },
        executionContext,
      );
      await applyVariants(native, device.info, variants);
      await native.allocate({ ...plan, sharded: ranks.worldSize > 1 });
      const engine = new Engine(model, variants, plannedEngine, settings);
      const weights = getTrainableTensors(model);
      if (model.adapter)
        await engine.writeTensors("base", model.adapter.base.tensors, executionContext);
      await engine.writeTensors("weights", weights, executionContext);
      if (plan.reference) await engine.writeTensors("reference", weights, executionContext);
      return engine;
    });
  }

  /** Returns the device, dtype and plan that `open` would select, without allocating. */
  static describe(...args: OpenArguments): Promise<Pick<Engine, "device" | "dtype" | "plan">> {
    return planEngine(args, async ({ native, device, dtype, plan }) => {
      await closeNativeEngine(native);
      return { device, dtype, plan };
    });
  }

  private constructor(
    readonly model: ModelSource,
    readonly variants: VariantValues,
    { native, device, dtype, layout, plan, ranks }: PlannedEngine,
    { share = true, onStep }: OpenArguments[2] = {},
  ) {
    this.device = device;
    this.dtype = dtype;
    this.plan = plan;
    this.ranks = ranks;
    this.tokenizerSize = model.tokenizer.size;
    const { contextLength } = model.architecture;
    const attention = computeAttentionLimits(device.info, model.architecture, variants);
    if (!share) attention.minSharedTokens = Infinity;
    const scheduler = new Scheduler({ ...plan, contextLength, attention });
    this.#layout = layout;
    this.#runner = new NativeModelRunner(native, plan);
    this.#core = new EngineCore(scheduler, this.#runner, device.kind, onStep);
  }

  /** `usedPages` is `activePages`, which running requests pin, plus the prefix cache. */
  get stats() {
    const { counts, tree } = this.#core.scheduler;
    const { used: usedPages, peak: peakPages, size } = tree.pool;
    const activePages = size - tree.availablePageCount;
    return { ...counts, ...this.#core.timings, usedPages, activePages, peakPages };
  }

  async sample(request: SampleRequest): Promise<Sample> {
    this.#core.beginCall();
    request.signal?.throwIfAborted();
    for (const ids of [...getSegments(request.context), request.forced]) this.checkTokenIds(ids);
    return this.#core.addRequest(request);
  }

  /**
   * Executes no batch until `task` settles and its caller has added its next request, so batching
   * is independent of the task's duration. Only a `runReentrant` task may await this engine.
   */
  waitFor<Result>(task: Promise<Result>, signal?: AbortSignal): Promise<Result> {
    this.#core.queue.unblockIfReentrant();
    return this.#core.queue.waitFor(task, signal);
  }

  /** If `task` calls this engine, `waitFor` stops blocking and batching becomes timing-dependent. */
  runReentrant<Result>(task: () => Result): Result {
    return this.#core.queue.runReentrant(task);
  }

  /** Frees the pages of the last segment of `context` and of its descendants. */
  erase(context: Context): void {
    this.#core.scheduler.tree.erase(context);
  }

  /** Frees every page and resets `peakPages`. */
  clearCache(): Promise<void> {
    return this.#core.runExclusive(async () => {
      this.#core.scheduler.tree.pool.peak = 0;
    });
  }

  /** Gives `task` exclusive use of the KV cache, for a caller with a separate scheduler. */
  withKvCache<Result>(task: (runner: ModelRunner, limits: SchedulerLimits) => Promise<Result>) {
    return this.#core.runExclusive(() => task(this.#runner, this.#core.scheduler.limits));
  }

  checkTokenIds(ids: readonly number[]): void {
    const invalidId = ids.find((id) => !Number.isInteger(id) || id < 0 || id >= this.tokenizerSize);
    if (invalidId === undefined) return;
    throw new CerlError(`Token ids must be in [0, ${this.tokenizerSize - 1}], got ${invalidId}.`);
  }

  async forwardBackward(
    batch: addon.PackedBatch,
    kind: addon.PassKind,
    loss: addon.LossSpec,
    isLastMicroBatch = false,
  ) {
    if (batch.tokens.length > this.plan.maxPassRows) {
      throw new CerlError(
        `Sequence length ${batch.tokens.length} exceeds the limit of ${this.plan.maxPassRows} ` +
          "tokens per forward pass. Reduce max_thought_tokens, max_state_tokens or max_rounds, " +
          "or increase memory_gb.",
      );
    }
    return this.#core.runExclusive(() =>
      this.#runner.forwardBackward(batch, loss, { kind, last: isLastMicroBatch }),
    );
  }

  /** Returns the pool memory, in bytes, required by the longest forward pass so far. */
  measurePeakPassBytes(): Promise<number> {
    return this.#runner.measurePeakPassBytes();
  }

  computeGradientNorm(): Promise<number> {
    return this.#core.runExclusive(() => this.#runner.native.gradientNorm());
  }

  clearGradients(): Promise<void> {
    return this.#core.runExclusive(() => this.#runner.native.clearGradients());
  }

  stepOptimizer(parameters: addon.AdamStep): Promise<void> {
    return this.#core.runExclusive(() => this.#runner.stepOptimizer(parameters));
  }

  /** With several ranks, read the tensors only in `readOnMainProcess`, one chunk at a time. */
  getTensors(kind: addon.BufferKind): Tensors {
    this.#core.beginCall();
    const readRange = async (range: addon.BufferRange): Promise<ArrayBuffer> => {
      if (this.ranks.worldSize > 1) await this.ranks.allGatherObject(range);
      return this.#runner.native.read(range);
    };
    return viewBuffer(readRange, kind, filterLayout(kind, this.#layout, this.model));
  }

  /** Runs `task` on rank 0, while the other ranks send their shards of the tensors that it reads. */
  async readOnMainProcess(task: () => Promise<void>): Promise<void> {
    if (this.ranks.isMainProcess) return task().then(() => this.ranks.barrier());
    for (;;) {
      const [range] = await this.ranks.allGatherObject<addon.BufferRange | undefined>(undefined);
      if (!range) return;
      await this.#runner.native.read(range);
    }
  }

  writeTensors(kind: addon.BufferKind, tensors: Tensors, executionContext: ExecutionContext = {}) {
    const layout = filterLayout(kind, this.#layout, this.model);
    const matched = matchTensors(layout, tensors, this.model.name);
    const task = () => writeBuffer(this.#runner.native, kind, layout, matched, executionContext);
    return this.#core.runExclusive(task);
  }

  close(): Promise<void> {
    return this.#core.close(() => closeNativeEngine(this.#runner.native));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
