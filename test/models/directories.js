import { cp, readFile, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { readSafetensors, writeSafetensors } from "../../dist/lib/models/safetensors.js";
import { createTempDirectory } from "../support/cli.js";

export const REFERENCE = join(import.meta.dirname, "../fixtures/reference");
export const FAMILIES = ["llama", "qwen2", "qwen3"];
export const EMBEDDING = "model.embed_tokens.weight";
export const LM_HEAD = "lm_head.weight";

export const TINY = {
  hidden_size: 16,
  intermediate_size: 32,
  num_hidden_layers: 1,
  num_attention_heads: 2,
};

export async function readJson(directory, name) {
  return JSON.parse(await readFile(join(directory, name), "utf8"));
}

/**
 * Copies a reference model. Each change is a file's new text, JSON keys to set, or null to delete
 * it.
 */
export async function copyReferenceModel(t, family, changes = {}) {
  const directory = join(await createTempDirectory(t), family);
  await cp(join(REFERENCE, family), directory, { recursive: true });
  for (const [name, change] of Object.entries(changes)) {
    const path = join(directory, name);
    if (change === null) await rm(path);
    else if (typeof change === "string") await writeFile(path, change);
    else await writeFile(path, JSON.stringify({ ...(await readJson(directory, name)), ...change }));
  }
  return directory;
}

export async function editTensors(path, edit) {
  const tensors = new Map(await readSafetensors(path));
  edit(tensors);
  await writeSafetensors(path, tensors);
}

export const createUserMessages = (content) => [{ role: "user", content }];

export const expectedError = (message) => ({ name: "CerlError", message });
