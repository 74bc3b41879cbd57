import type { ModelSpec } from "../addon/model-spec.js";
import type { TransformerShape } from "../addon/types.js";
import type { Projection } from "../options/lora.js";
import type { Chat } from "../tokenizer/chat.js";
import type { Message, Tokenizer, Tool } from "../tokenizer/types.js";

/** A model's spec, with a summary of its dimensions. */
export interface Architecture extends TransformerShape {
  /** The config's `model_type`. */
  family: string;
  spec: ModelSpec;
  contextLength: number;
}

export type TensorDtype = "float32" | "bfloat16" | "float16";

/** A lazy tensor. It is read in chunks, so it need not fit in memory. */
export interface Tensor {
  shape: readonly number[];
  dtype: TensorDtype;
  /** The little-endian bytes of the elements [offset, offset + count). */
  read(offset: number, count: number): Promise<Uint8Array>;
}

/** Tensors by their names in transformers, such as `model.layers.0.mlp.up_proj.weight`. */
export type Tensors = ReadonlyMap<string, Tensor>;

/** A LoRA adapter: each target's weight W acts as W + alpha / rank * B * A. */
export interface AdapterShape {
  rank: number;
  alpha: number;
  /** The projections that the adapter modifies in every layer. */
  targets: readonly Projection[];
  /** Token ids whose rows the adapter replaces. `headTokens` is empty for a tied LM head. */
  embeddingTokens: readonly number[];
  headTokens: readonly number[];
}

export interface Adapter extends AdapterShape {
  /** Keyed by PEFT tensor name. */
  tensors: Tensors;
  /** The frozen model, by its hub id or its directory's absolute path. */
  base: { name: string; tensors: Tensors };
}

/** A model's config, tokenizer and lazy weights, on disk or in memory. It holds no open files. */
export interface ModelSource {
  /** The hub id or directory path, for error messages. */
  readonly name: string;
  readonly architecture: Architecture;
  /** Any adapter is merged on read, which is slow. The engine loads base and adapter separately. */
  readonly tensors: Tensors;
  readonly adapter?: Adapter;
  readonly tokenizer: Tokenizer;
  /** All ids that end a response. The first is the end-of-turn token. */
  readonly stopTokenIds: readonly number[];
  /** Applies the chat template to `messages`, including the generation prompt. */
  encodePrompt(messages: readonly Message[], tools?: readonly Tool[]): Promise<number[]>;
  /** Encodes subsequent turns and tool calls. */
  readonly chat: Pick<Chat, "encodeTurn" | "encodeReply" | "encodeCallStart" | "toolFormat">;
  /** The text of the non-weight files, such as config.json and tokenizer.json, by name. */
  readonly files: ReadonlyMap<string, string>;
}

/** A model without its weights, which is sufficient for memory planning. */
export interface ModelDescription extends Pick<ModelSource, "name" | "architecture" | "files"> {
  readonly tokenizer: Tokenizer | undefined;
}
