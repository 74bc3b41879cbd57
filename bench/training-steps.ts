// Complete training steps with no KL term: GRPO against TRL, and CERL against transformers.
import { createFixedStep, type FixedStep } from "../lib/bench/fixed-step.js";
import { createCerlStep, createReferenceSizes } from "../lib/bench/step.js";
import { Engine } from "../lib/engine/engine.js";
import type { ModelSource } from "../lib/models/types.js";
import { measureInterleaved, type Ranking } from "./interleave.js";
import { openPythonPeer } from "./python-peer.js";

export const STEP_METHODS = ["grpo", "cerl"] as const;
export type StepMethod = (typeof STEP_METHODS)[number];

export interface StepComparison {
  description: string;
  cerl: FixedStep;
  peer: { name: string; script: string; sizes: object };
}

const GRPO_SIZES = { prompts: 2, samples: 8 };

/** The lengths are those of the reference step, divided by `scale`. */
export function createStepComparison(method: StepMethod, scale: number): StepComparison {
  const sizes = createReferenceSizes(1, scale);
  const { prompt_tokens: promptTokens, thought_tokens: thought, state_tokens: state } = sizes;
  if (method === "cerl") {
    return {
      description:
        `A CERL step: ${sizes.thoughts} thoughts of ${thought} after ${promptTokens}, ` +
        `${sizes.states} states of ${state} each, ` +
        `2 continuations of ${sizes.continuation_tokens} each`,
      cerl: createCerlStep(sizes, "reference"),
      peer: { name: "transformers", script: "flat_cerl_peer.py", sizes },
    };
  }
  const { prompts, samples } = GRPO_SIZES;
  const newTokens = thought + state;
  const options = { method, num_generations: samples, beta: 0 };
  return {
    description: `A GRPO step: ${prompts} x ${samples} rollouts of ${newTokens} after ${promptTokens}`,
    cerl: { prompts, promptTokens, branch: { thought, state }, last: { thought, state }, options },
    peer: { name: "TRL", script: "trl_peer.py", sizes: { ...GRPO_SIZES, promptTokens, newTokens } },
  };
}

/** Returns sampled tokens/s. Both systems allocate an optimizer, so load no other system. */
export async function measureSteps(
  { cerl, peer: { name, script, sizes } }: StepComparison,
  { model, directory, threads }: { model: ModelSource; directory: string; threads: number },
  runCount: number,
): Promise<Ranking[]> {
  const options = { device: "cpu", dtype: "bfloat16", threads } as const;
  await using engine = await Engine.open(model, options, { optimizer: true });
  const runStep = createFixedStep(engine, cerl);
  const runCerl = async (): Promise<number> => {
    const startMs = performance.now();
    const { sampledTokens } = await runStep();
    return (1000 * sampledTokens) / (performance.now() - startMs);
  };
  const peer = openPythonPeer(name, script, [directory, String(threads), JSON.stringify(sizes)]);
  const runPeer = (): Promise<number> => peer.request({});
  const candidates = [
    { name: "cerl", setting: engine.device.info.details, warmUp: runCerl, run: runCerl },
    { name, setting: "sdpa, bfloat16 AdamW", warmUp: runPeer, run: runPeer },
  ];
  return await measureInterleaved(candidates, runCount).finally(() => peer.close());
}
