import { join } from "node:path";
import { Random } from "../../dist/lib/common/random.js";
import { attachAdapter } from "../../dist/lib/models/adapter.js";
import { createTensor, readFloats } from "../../dist/lib/models/tensor.js";
import { configureAdapter } from "../../dist/lib/train/lora.js";

/** The fixture's config references its base model relative to the project root. */
export function getAdapterFixturePath(family) {
  return join(import.meta.dirname, `../fixtures/adapters/${family}`);
}

/** Zero-initializes `lora_B`, as training does. */
export function attachNewAdapter(model, options = {}) {
  return configureAdapter(model, model, { lora_r: 4, lora_alpha: 8, seed: 0, ...options });
}

/** Initializes every `lora_B` randomly. */
export async function attachTrainedAdapter(base, options = {}) {
  const model = await attachNewAdapter(base, options);
  const tensors = new Map(model.adapter.tensors);
  for (const [name, tensor] of tensors) {
    if (!name.includes("lora_B")) continue;
    const random = new Random(0, name);
    const values = (await readFloats(tensor)).map(() => 0.2 * random.nextGaussian());
    tensors.set(name, createTensor(values, tensor.shape));
  }
  return attachAdapter(model, { ...model.adapter, tensors });
}
