import { fingerprintBytes } from "../common/fingerprint.js";
import type { ExecutionContext } from "../common/progress.js";
import { readChunks } from "./tensor.js";
import type { ModelSource } from "./types.js";

function sortByName<Value>(entries: ReadonlyMap<string, Value>): [string, Value][] {
  return [...entries].sort(([left], [right]) => (left < right ? -1 : 1));
}

/** Hashes the metadata files and all tensors, independent of the model's location and sharding. */
export function fingerprintModel(
  model: ModelSource,
  executionContext: ExecutionContext = {},
): Promise<string> {
  const { adapter } = model;
  const tensors = adapter ? new Map([...adapter.base.tensors, ...adapter.tensors]) : model.tensors;
  async function* generateChunks(): AsyncGenerator<string | Uint8Array> {
    if (adapter) yield `adapter ${adapter.alpha} ${adapter.embeddingTokens} ${adapter.headTokens}`;
    for (const [name, text] of sortByName(model.files)) yield `${name} ${text.length} ${text}`;
    for (const [index, [name, tensor]] of sortByName(tensors).entries()) {
      executionContext.signal?.throwIfAborted();
      yield `${name} ${tensor.dtype} ${tensor.shape}`;
      yield* readChunks(tensor);
      executionContext.onProgress?.({ stage: "check model", done: index + 1, total: tensors.size });
    }
  }
  return fingerprintBytes(generateChunks());
}
