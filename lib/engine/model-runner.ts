import {
  type AdamStep,
  type LossSpec,
  MASKED,
  type NativeEngine,
  type PackedBatch,
  type PassKind,
  WORDS,
} from "../addon/types.js";
import type { SchedulerOutput } from "./batch-planner.js";
import type { MemoryPlan } from "./memory-plan.js";

/** Indexed by `SchedulerOutput.sampledSequences`, then by step. Masked steps are omitted. */
export interface ModelRunnerOutput {
  sampledTokenIds: number[][];
  logprobs: number[][];
}

/** Per target: log-probability, entropy, loss, KL, and 1 if the ratio was clipped. */
export type LossOutput = Float32Array;

/** `kind` defaults to "gradient". `last` marks the final micro-batch of an optimizer step. */
export interface PassOptions {
  kind?: PassKind;
  last?: boolean;
}

export interface ModelRunner {
  executeModel(batch: SchedulerOutput): Promise<ModelRunnerOutput>;
  /** Ends the most recent `executeModel` call after its current step. */
  interrupt(): void;
  /** Overwrites the KV cache with activations. */
  forwardBackward(batch: PackedBatch, loss: LossSpec, options?: PassOptions): Promise<LossOutput>;
  stepOptimizer(parameters: AdamStep): Promise<void>;
}

/** Parses the addon's [steps, sampleCount] records of token id and log-probability. */
export function parseModelOutput(records: ArrayBuffer, sampleCount: number): ModelRunnerOutput {
  const [intView, floatView] = [new Int32Array(records), new Float32Array(records)];
  const stride = sampleCount * WORDS.sampleResult;
  const output: ModelRunnerOutput = { sampledTokenIds: [], logprobs: [] };
  for (let index = 0; index < sampleCount; index++) {
    output.sampledTokenIds.push([]);
    output.logprobs.push([]);
    for (let word = index * WORDS.sampleResult; word < intView.length; word += stride) {
      if (intView[word] === MASKED) break;
      output.sampledTokenIds[index].push(intView[word]);
      output.logprobs[index].push(floatView[word + 1]);
    }
  }
  return output;
}

export class NativeModelRunner implements ModelRunner {
  #peakPassRowCount = 1;

  constructor(
    readonly native: NativeEngine,
    readonly plan: MemoryPlan,
  ) {}

  async executeModel({ batch, sampledSequences }: SchedulerOutput): Promise<ModelRunnerOutput> {
    return parseModelOutput(await this.native.executeModel(batch), sampledSequences.length);
  }

  interrupt(): void {
    this.native.interrupt();
  }

  async forwardBackward(batch: PackedBatch, loss: LossSpec, options: PassOptions = {}) {
    const { kind = "gradient", last = false } = options;
    const { logitRows, keptPassRows } = this.plan;
    const gradientCheckpointing = batch.tokens.length > keptPassRows;
    this.#peakPassRowCount = Math.max(this.#peakPassRowCount, batch.tokens.length);
    const passArguments = { ...batch, ...loss, kind, last, logitRows, gradientCheckpointing };
    return new Float32Array(await this.native.forwardBackward(passArguments));
  }

  stepOptimizer(parameters: AdamStep): Promise<void> {
    return this.native.stepOptimizer(parameters);
  }

  async measurePeakPassBytes(): Promise<number> {
    const passRows = this.#peakPassRowCount;
    const gradientCheckpointing = passRows > this.plan.keptPassRows;
    return (await this.native.measure({ ...this.plan, passRows, gradientCheckpointing })).passBytes;
  }
}
