// The CPU speed targets, and whether each is met.
import { benchErasure } from "../lib/bench/erasure.js";
import { formatResult, type PeerComparison, type PeerResult } from "./peer-comparison.js";
import { STEP_METHODS } from "./training-steps.js";
import type { WorkloadSpec } from "./workload-spec.js";

export interface TargetResult {
  target: string;
  measured: number;
  met: boolean;
}

export interface TargetReport {
  text: string;
  metrics: object;
  verdicts: TargetResult[];
}

/** The minimum speedup, by peer name. */
type MinSpeedups = Record<string, number>;

const GROUP_TARGETS: MinSpeedups = { "llama.cpp": 3, PyTorch: 2 };
const SINGLE_TARGETS: MinSpeedups = { "llama.cpp": 1.25 };
const PREFILL_TARGETS: MinSpeedups = { "llama.cpp": 2 };
const TRAIN_TARGETS: MinSpeedups = { PyTorch: 2 };
const TRAINING_STEP_TARGETS = { grpo: { TRL: 4 }, cerl: { transformers: 4 } };
const ERASURE_TARGETS = { maxPrefillRatio: 1.2, maxMemoryRatio: 0.25 };
const ERASURE_TRACE = { prompt_tokens: 256, thought_tokens: 768, state_tokens: 96, rounds: 8 };

function createDecodeSpec(samples: number, promptTokens: number, newTokens: number): WorkloadSpec {
  return { kind: "decode", samples, promptTokens, newTokens };
}

/** Tuning workloads first, then held-out ones. `once` marks those too slow to repeat. */
const CASES: { work: WorkloadSpec; ratios: MinSpeedups; once?: true }[] = [
  { work: createDecodeSpec(32, 256, 32), ratios: GROUP_TARGETS },
  { work: createDecodeSpec(1, 256, 32), ratios: SINGLE_TARGETS },
  { work: { kind: "prefill", promptTokens: 256 }, ratios: PREFILL_TARGETS },
  { work: { kind: "train", sequences: 2, tokens: 512 }, ratios: TRAIN_TARGETS },
  { work: createDecodeSpec(3, 50, 32), ratios: GROUP_TARGETS },
  { work: createDecodeSpec(200, 50, 16), ratios: GROUP_TARGETS, once: true },
  { work: createDecodeSpec(24, 1000, 16), ratios: GROUP_TARGETS, once: true },
  { work: createDecodeSpec(1, 8000, 16), ratios: SINGLE_TARGETS, once: true },
  { work: { kind: "prefill", promptTokens: 8000 }, ratios: PREFILL_TARGETS, once: true },
];

/** A target whose peer is absent from `result.standings` is reported as not met. */
export function checkRatios(result: PeerResult, ratios: MinSpeedups): TargetReport {
  const [cerl, ...peers] = result.standings;
  const verdicts = Object.entries(ratios).map(([name, minRatio]) => {
    const measured = cerl.median / (peers.find((peer) => peer.name === name)?.median ?? Number.NaN);
    return { target: `${minRatio}x ${name}`, measured, met: measured >= minRatio };
  });
  return { text: formatResult(result), metrics: result, verdicts };
}

async function checkErasure({ shape, threads }: PeerComparison): Promise<TargetReport> {
  const options = { model: shape, device: "cpu", dtype: "bfloat16", threads } as const;
  const metrics = await benchErasure({ ...options, ...ERASURE_TRACE, policies: "keep,exact" });
  const [keepResult, exactResult] = metrics.cases[0].policies;
  const prefillRatio = exactResult.erasure_over_prefill ?? Number.NaN;
  const speedup = exactResult.tokens_per_second / keepResult.tokens_per_second;
  const memoryRatio = exactResult.peak_kv_bytes / keepResult.peak_kv_bytes;
  const checkMaximum = (measured: number, maximum: number, baseline: string): TargetResult => ({
    target: `at most ${maximum}x ${baseline}`,
    measured,
    met: measured <= maximum,
  });
  const verdicts = [
    checkMaximum(prefillRatio, ERASURE_TARGETS.maxPrefillRatio, "a prefill of the state"),
    { target: "faster than keeping thoughts", measured: speedup, met: speedup > 1 },
    checkMaximum(memoryRatio, ERASURE_TARGETS.maxMemoryRatio, "their KV memory"),
  ];
  return { text: `${shape}: Erasure over ${ERASURE_TRACE.rounds} rounds`, metrics, verdicts };
}

export async function* checkTargets(
  comparison: PeerComparison,
  runCount: number,
): AsyncGenerator<TargetReport> {
  for (const { work, ratios, once } of CASES) {
    yield checkRatios(await comparison.measureWorkload(work, once ? 1 : runCount), ratios);
  }
  for (const method of STEP_METHODS) {
    yield checkRatios(
      await comparison.measureStep(method, runCount),
      TRAINING_STEP_TARGETS[method],
    );
  }
  yield await checkErasure(comparison);
}

export function formatTargetReport({ text, verdicts }: TargetReport): string {
  const lines = verdicts.map(
    ({ target, measured, met }) =>
      `  ${met ? "met" : "MISSED"}: ${target} (${measured.toFixed(2)})`,
  );
  return [text, ...lines].join("\n");
}
