import { createInitialModel } from "../compare/demo.js";
import { CHAT_TEMPLATE } from "../hub/files.js";
import { writeModel } from "../models/save.js";

export interface TinyModelOptions {
  /** The vocabulary, excluding the think tags and the stop token. Text is split on whitespace. */
  words: readonly string[];
  /** If undefined, messages are joined by a space. */
  chat_template?: string;
  seed?: number;
}

/** Writes a randomly initialized model with the demo's architecture. It trains in seconds. */
export async function writeTinyModel(directory: string, options: TinyModelOptions): Promise<void> {
  const model = await createInitialModel(options.seed ?? 0, options.words);
  const files = new Map(model.files);
  if (options.chat_template !== undefined) files.set(CHAT_TEMPLATE, options.chat_template);
  await writeModel(directory, { ...model, files }, { tensors: model.tensors, dtype: "float32" });
}
