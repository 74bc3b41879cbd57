import { CerlError } from "../common/errors.js";
import { CHAT_TEMPLATE, CONFIG, type ModelFiles, parseConfigFile } from "../hub/files.js";
import { Chat } from "../tokenizer/chat.js";
import { ModelTokenizer } from "../tokenizer/tokenizer.js";
import { parseArchitecture } from "./architecture.js";
import type { Architecture, ModelSource, Tensors } from "./types.js";

export function parseModelConfig(model: ModelFiles): Architecture {
  return parseArchitecture(parseConfigFile(model, CONFIG), `${model.name}/${CONFIG}`);
}

/** Derives everything except `tensors` from `model.files`, so that a saved model round-trips. */
export async function createSource(model: ModelFiles, tensors: Tensors): Promise<ModelSource> {
  const architecture = parseModelConfig(model);
  const tokenizer = await ModelTokenizer.load(model);
  if (tokenizer.size > architecture.vocabSize) {
    throw new CerlError(
      `The tokenizer of ${model.name} has ${tokenizer.size} tokens, but its vocab_size is ` +
        `${architecture.vocabSize}. Use the matching tokenizer, or resize the embedding.`,
    );
  }
  const chat = new Chat(model, tokenizer);
  const files = new Map(model.files);
  if (chat.fallbackTemplate) files.set(CHAT_TEMPLATE, chat.fallbackTemplate);
  return {
    name: model.name,
    architecture,
    tensors,
    tokenizer,
    stopTokenIds: chat.stopTokenIds,
    encodePrompt: (messages, tools) => chat.encodePrompt(messages, tools),
    chat,
    files,
  };
}
