import { existsSync } from "node:fs";
import { join } from "node:path";
import { CerlError } from "../common/errors.js";
import type { ExecutionContext } from "../common/progress.js";
import { Random } from "../common/random.js";
import { EMPTY_CONTEXT, extendContext } from "../engine/context.js";
import { Engine } from "../engine/engine.js";
import { scoreSequences } from "../engine/passes.js";
import { TOKENIZER } from "../hub/files.js";
import type { ModelSource } from "../models/types.js";
import type { EngineOptions } from "../options/engine.js";
import { getThinkTagIds } from "../rollout/prompt.js";
import {
  CHECKSUMS_FILE,
  CorruptCheckpointError,
  readChecksums,
  verifyFile,
} from "../train/checksums.js";

const PROBE_TOKEN_COUNT = 128;

/** Verifies the weight checksums. Metadata files are skipped because users may edit them. */
export async function verifyWeights(directory: string, signal?: AbortSignal): Promise<void> {
  if (!existsSync(join(directory, CHECKSUMS_FILE))) return;
  try {
    for (const [name, checksum] of await readChecksums(directory, TOKENIZER)) {
      signal?.throwIfAborted();
      if (name.endsWith(".safetensors")) await verifyFile(directory, name, checksum);
    }
  } catch (error) {
    if (!(error instanceof CorruptCheckpointError)) throw error;
    throw new CerlError(`${directory} is corrupt: ${error.message}. Export another checkpoint.`);
  }
}

/** Returns the think tags and stop tokens, whose embeddings may be new, and random token ids. */
function createProbeIds(model: ModelSource): number[] {
  const random = new Random(0, "export");
  const { size } = model.tokenizer;
  const randomIds = Array.from({ length: PROBE_TOKEN_COUNT }, () => random.nextInt(size));
  const specialIds = [...Object.values(getThinkTagIds(model) ?? {}), ...model.stopTokenIds];
  const ids = [randomIds[0], ...specialIds, ...randomIds];
  return ids.slice(0, Math.min(PROBE_TOKEN_COUNT + 1, model.architecture.contextLength));
}

/** Each log-probability depends on all logits of its row. Closes the engine to free memory. */
export async function computeProbeLogprobs(
  model: ModelSource,
  options: EngineOptions,
  executionContext: ExecutionContext,
): Promise<number[]> {
  await using engine = await Engine.open(model, options, {}, executionContext);
  const [firstId, ...ids] = createProbeIds(model);
  const context = extendContext(EMPTY_CONTEXT, [firstId]);
  const [logprobs] = await scoreSequences(engine, [{ context, ids }]);
  if (logprobs.every(Number.isFinite)) return logprobs;
  throw new CerlError(`${model.name} produces logits that are not finite. Nothing was exported.`);
}

/** Compares exactly: equal weights and compute dtype give bitwise identical results. */
export function checkLogprobsEqual(expected: readonly number[], actual: readonly number[]): void {
  const index = expected.findIndex((logprob, position) => logprob !== actual[position]);
  if (index < 0) return;
  throw new CerlError(
    `Export verification failed: token ${index + 1} has log-probability ${actual[index]}, ` +
      `expected ${expected[index]}. Nothing was exported. Check the disk and rerun the command.`,
  );
}
