import type { Dtype } from "../addon/types.js";
import { formatConfig } from "../common/json.js";
import type { ExecutionContext } from "../common/progress.js";
import { CHAT_TEMPLATE, CONFIG, parseConfigFile, TOKENIZER_CONFIG } from "../hub/files.js";
import { toBytes, toFloats } from "../models/tensor.js";
import type { ModelSource, Tensor, Tensors } from "../models/types.js";
import { getThinkTagIds } from "../rollout/prompt.js";
import { isStockThinkingModel, recordOptions } from "../rollout/settings.js";
import { wrapChatTemplate } from "./template.js";

/** Already validated by `openModel`. */
type ConfigTemplate = string | { name: string; template: string }[];

/**
 * Returns the compute dtype used in training, which config.json records regardless of the storage
 * dtype. An adapter needs float32, because merging in bfloat16 would round away much of its delta.
 */
export function resolveExportDtype(model: ModelSource): Dtype {
  if (model.adapter) return "float32";
  const { dtype, torch_dtype: legacyDtype } = parseConfigFile(model, CONFIG);
  return (dtype ?? legacyDtype) === "bfloat16" ? "bfloat16" : "float32";
}

/** Returns `model` with every chat template wrapped to erase thoughts. */
export function applyErasingTemplate(model: ModelSource): ModelSource {
  if (!getThinkTagIds(model)) return model;
  // The wrapped template contains the think tags, which would otherwise imply a stock model.
  const recordedModel = isStockThinkingModel(model) ? model : recordOptions(model, {});
  const files = new Map(recordedModel.files);
  const { chat_template: configTemplate, ...settings } = parseConfigFile(model, TOKENIZER_CONFIG);
  const templates = files.get(CHAT_TEMPLATE) || (configTemplate as ConfigTemplate);
  if (typeof templates === "string") {
    files.set(CHAT_TEMPLATE, wrapChatTemplate(templates, model.name));
  } else {
    settings.chat_template = templates.map(({ name, template }) => ({
      name,
      template: wrapChatTemplate(template, model.name),
    }));
  }
  files.set(TOKENIZER_CONFIG, formatConfig(settings));
  return { ...model, files };
}

/** Converts lazily to `dtype`. Each read reports progress and checks the abort signal. */
export function convertTensors(
  tensors: Tensors,
  dtype: Dtype,
  executionContext: ExecutionContext,
): Tensors {
  const convertTensor = (tensor: Tensor, index: number): Tensor => ({
    shape: tensor.shape,
    dtype,
    async read(offset, count) {
      executionContext.signal?.throwIfAborted();
      executionContext.onProgress?.({ stage: "write", done: index + 1, total: tensors.size });
      const bytes = await tensor.read(offset, count);
      return tensor.dtype === dtype ? bytes : toBytes(toFloats(bytes, tensor.dtype), dtype);
    },
  });
  return new Map([...tensors].map(([name, tensor], index) => [name, convertTensor(tensor, index)]));
}
