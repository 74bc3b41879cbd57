import { openPythonPeer } from "./python-peer.js";
import { createWarmUp, type System, type WorkloadSpec } from "./workload-spec.js";

/** Eager attention materializes every score, which takes gigabytes per layer for a longer prompt. */
const MAX_EAGER_PROMPT_TOKENS = 2048;

function listAttentionBackends(spec: WorkloadSpec): string[] {
  const isLongPrompt = spec.kind !== "train" && spec.promptTokens > MAX_EAGER_PROMPT_TOKENS;
  return isLongPrompt ? ["sdpa"] : ["sdpa", "eager"];
}

export function openPyTorch(modelDirectory: string, threadCount: number): System {
  const peer = openPythonPeer("PyTorch", "pytorch_peer.py", [modelDirectory, String(threadCount)]);
  return {
    listCandidates: (spec) =>
      listAttentionBackends(spec).map((attention) => ({
        name: "PyTorch",
        setting: attention,
        warmUp: () => peer.request({ ...createWarmUp(spec), attention }),
        run: () => peer.request({ ...spec, attention }),
      })),
    close: () => peer.close(),
  };
}
