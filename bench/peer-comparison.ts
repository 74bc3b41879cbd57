// Times cerl and its peers in bfloat16 on one model shape with random weights.
import { existsSync, rmSync } from "node:fs";
import { join } from "node:path";
import { openBenchmarkModel } from "../lib/bench/benchmark-model.js";
import { CONFIG } from "../lib/hub/files.js";
import { writeModel } from "../lib/models/save.js";
import type { ModelSource } from "../lib/models/types.js";
import { openCerl } from "./cerl.js";
import { PEER_DIRECTORY } from "./install.js";
import { measureInterleaved, type Ranking } from "./interleave.js";
import { openLlamaCpp } from "./llama-cpp.js";
import { openPyTorch } from "./pytorch.js";
import { createStepComparison, measureSteps, type StepMethod } from "./training-steps.js";
import { describeWorkload, type System, type WorkloadSpec } from "./workload-spec.js";

export const PEER_SHAPES = ["SmolLM2-135M", "Qwen3-0.6B"];

export interface PeerResult {
  shape: string;
  description: string;
  work: object;
  /** cerl is the first entry. */
  standings: Ranking[];
}

export class PeerComparison {
  private constructor(
    readonly shape: string,
    readonly model: ModelSource,
    /** The directory from which the peers load the weights of `model`. */
    readonly directory: string,
    readonly threads: number,
  ) {}

  static async open(shape: string, threads: number): Promise<PeerComparison> {
    const model = await openBenchmarkModel(shape);
    const directory = join(PEER_DIRECTORY, "models", shape);
    if (!existsSync(join(directory, CONFIG))) {
      rmSync(directory, { recursive: true, force: true });
      await writeModel(directory, model, { tensors: model.tensors, dtype: "bfloat16" });
    }
    return new PeerComparison(shape, model, directory, threads);
  }

  /** Reloads the systems, so that no earlier measurement's memory remains allocated. */
  async measureWorkload(
    work: WorkloadSpec,
    runCount: number,
    peerName?: "llama.cpp" | "pytorch",
  ): Promise<PeerResult> {
    const { shape, model, directory, threads } = this;
    const systems: System[] = [];
    try {
      systems.push(await openCerl(model, threads, work.kind === "train"));
      if (peerName !== "pytorch") systems.push(openLlamaCpp(directory, threads));
      if (peerName !== "llama.cpp") systems.push(openPyTorch(directory, threads));
      const candidates = systems.flatMap((system) => system.listCandidates(work));
      const rankings = await measureInterleaved(candidates, runCount);
      return { shape, description: describeWorkload(work), work, standings: rankings };
    } finally {
      await Promise.all(systems.map((system) => system.close()));
    }
  }

  async measureStep(
    method: StepMethod,
    runCount: number,
    scale = this.shape === PEER_SHAPES[0] ? 8 : 16,
  ): Promise<PeerResult> {
    const step = createStepComparison(method, scale);
    const rankings = await measureSteps(step, this, runCount);
    const work = { kind: method, ...step.peer.sizes };
    return { shape: this.shape, description: step.description, work, standings: rankings };
  }
}

export function formatResult({ shape, description, standings: rankings }: PeerResult): string {
  const lines = rankings.map(({ name, setting, median }, index) => {
    const ratio = index === 0 ? "" : `cerl is ${(rankings[0].median / median).toFixed(2)}x`;
    const rate = `${median.toFixed(1).padStart(9)} tokens/s`;
    return `  ${name.padEnd(13)}${rate}  ${ratio.padEnd(15)} (${setting})`;
  });
  return [`${shape}: ${description}`, ...lines].join("\n");
}
