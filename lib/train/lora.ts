import { CerlError } from "../common/errors.js";
import type { ExecutionContext } from "../common/progress.js";
import {
  attachAdapter,
  createLoraFactors,
  mergeAdapter,
  readTrainableRows,
} from "../models/adapter.js";
import { resolveModelName } from "../models/open.js";
import type { AdapterShape, ModelSource } from "../models/types.js";
import { DEFAULT_LORA, isLoraEnabled, type LoraOptions, parseTargets } from "../options/lora.js";

/** Options that are not set take their values from `defaults`. */
export function resolveAdapterShape(options: LoraOptions, defaults?: AdapterShape): AdapterShape {
  const { lora_r, lora_alpha, lora_target_modules: modules } = options;
  const { rank, alpha, targets } = defaults ?? DEFAULT_LORA;
  return {
    rank: lora_r ?? rank,
    alpha: lora_alpha ?? alpha,
    targets: modules === undefined ? targets : parseTargets(modules),
    embeddingTokens: defaults?.embeddingTokens ?? [],
    headTokens: defaults?.headTokens ?? [],
  };
}

function formatShape({ rank, alpha, targets }: AdapterShape): string {
  return `lora_r ${rank}, lora_alpha ${alpha} and lora_target_modules ${targets}`;
}

/**
 * `taggedModel` is `baseModel` plus any added tokens, whose embedding rows are trained with the
 * adapter. An existing adapter is reused. The result initially computes the same function.
 */
export async function configureAdapter(
  baseModel: ModelSource,
  taggedModel: ModelSource,
  options: LoraOptions & { seed?: number },
  executionContext: ExecutionContext = {},
): Promise<ModelSource> {
  const { name, adapter: existing, architecture } = baseModel;
  if (!isLoraEnabled(options)) {
    if (!existing) return taggedModel;
    executionContext.onNotice?.(
      `${name} is an adapter. It is merged, and all weights are trained. Set --use-peft to ` +
        "continue training only the adapter.",
    );
    return mergeAdapter(taggedModel);
  }
  const requestedShape = resolveAdapterShape(options, existing);
  if (existing && formatShape(existing) !== formatShape(requestedShape)) {
    throw new CerlError(
      `${name} is an adapter with ${formatShape(existing)}, but the options specify ` +
        `${formatShape(requestedShape)}. Set only --use-peft to continue training it, or merge ` +
        "it with `cerl export` and train a new adapter on the result.",
    );
  }

  const { size } = baseModel.tokenizer;
  const addedTokenCount = taggedModel.tokenizer.size - size;
  const addedIds = Array.from({ length: addedTokenCount }, (_, index) => size + index);
  const addNewIds = (tokens: readonly number[]): number[] => [...new Set([...tokens, ...addedIds])];
  const shape = {
    ...requestedShape,
    embeddingTokens: addNewIds(requestedShape.embeddingTokens),
    headTokens: architecture.tiedEmbeddings ? [] : addNewIds(requestedShape.headTokens),
  };
  const factors = existing?.tensors ?? createLoraFactors(architecture, shape, options.seed ?? 0);
  return attachAdapter(taggedModel, {
    ...shape,
    tensors: new Map([...factors, ...(await readTrainableRows(taggedModel, shape))]),
    base: existing?.base ?? { name: resolveModelName(name), tensors: baseModel.tensors },
  });
}
