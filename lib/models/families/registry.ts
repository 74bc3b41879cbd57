import type { ModelSpec } from "../../addon/model-spec.js";
import { CerlError } from "../../common/errors.js";
import type { JsonObject } from "../../common/json.js";
import type { ModelFamily } from "./config.js";
import { llama } from "./llama.js";
import { qwen2 } from "./qwen2.js";
import { qwen3 } from "./qwen3.js";

/** The supported model families, keyed by `model_type`. */
export const FAMILIES: Readonly<Record<string, ModelFamily>> = { llama, qwen2, qwen3 };

/** `config` is a Transformers config. Error messages refer to it as `sourceLocation`. */
export function createModelSpec(config: JsonObject, sourceLocation = "config.json"): ModelSpec {
  const { model_type: modelType = null } = config;
  if (typeof modelType === "string" && Object.hasOwn(FAMILIES, modelType)) {
    return FAMILIES[modelType].createSpec(config, sourceLocation);
  }
  throw new CerlError(
    `${sourceLocation} has the unsupported model_type ${JSON.stringify(modelType)}. ` +
      `Expected one of ${Object.keys(FAMILIES).join(", ")}.`,
  );
}
