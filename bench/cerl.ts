// cerl as a benchmark system.
import { checkContextLength } from "../lib/bench/benchmark-model.js";
import {
  createDecodeWorkload,
  createPrefillWorkload,
  createTrainingWorkload,
  type Workload,
} from "../lib/bench/workloads.js";
import { Engine } from "../lib/engine/engine.js";
import type { ModelSource } from "../lib/models/types.js";
import { createWarmUp, type System, type WorkloadSpec } from "./workload-spec.js";

function getMaxPathLength(spec: WorkloadSpec): number {
  if (spec.kind === "train") return spec.tokens;
  return spec.promptTokens + (spec.kind === "decode" ? spec.newTokens : 0) + 1;
}

function createWorkload(engine: Engine, spec: WorkloadSpec): Workload {
  checkContextLength(engine.model, getMaxPathLength(spec));
  switch (spec.kind) {
    case "decode":
      return createDecodeWorkload(engine, spec);
    case "prefill":
      return createPrefillWorkload(engine, spec);
    case "train":
      return createTrainingWorkload(engine, spec);
  }
}

export async function openCerl(
  model: ModelSource,
  threads: number,
  isTraining: boolean,
): Promise<System> {
  const options = { device: "cpu", dtype: "bfloat16", threads } as const;
  const engine = await Engine.open(model, options, { optimizer: isTraining });
  return {
    listCandidates(spec) {
      const workload = createWorkload(engine, spec);
      const run = async () => (await workload()).tokensPerSecond;
      const warmUp = createWorkload(engine, createWarmUp(spec));
      return [{ name: "cerl", setting: engine.device.info.details, warmUp, run }];
    },
    close: () => engine.close(),
  };
}
