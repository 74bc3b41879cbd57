import type { Dtype } from "../addon/types.js";
import type { ExecutionContext } from "../common/progress.js";
import { Engine } from "../engine/engine.js";
import { openModel } from "../models/open.js";
import { loadOptions } from "../options/library.js";
import { type OptionsInput, parseOptions } from "../options/parse.js";
import { applySystemPrompt } from "../rollout/settings.js";
import type { Tokenizer } from "../tokenizer/types.js";
import { Conversation, type ConversationOptions } from "./conversation.js";
import { awaitReply, type ReplyRequest, sampleReply } from "./reply.js";
import { RequestFactory } from "./request-factory.js";
import { type Score, scoreText } from "./score.js";
import { encodeStart } from "./start.js";
import type { Input, Reply, ReplyOptions, ReplyStream } from "./types.js";

export type LoadModelOptions = OptionsInput<typeof loadOptions>;

export interface ModelStats {
  sampled_tokens: number;
  prefill_tokens: number;
  /** KV cache pages referenced by running requests. */
  active_pages: number;
  /** Pages retained in the prefix cache, evicted on demand. */
  cached_pages: number;
}

/** A model loaded on a device. Concurrent requests are batched together. */
export class Model implements AsyncDisposable {
  readonly name: string;
  readonly device: "cpu" | "cuda";
  readonly dtype: Dtype;
  readonly contextLength: number;
  readonly tokenizer: Tokenizer;
  readonly #requests: RequestFactory;

  /** Use `loadModel`. */
  constructor(requestFactory: RequestFactory) {
    const { model, device, dtype } = requestFactory.engine;
    this.name = model.name;
    this.device = device.kind;
    this.dtype = dtype;
    this.contextLength = model.architecture.contextLength;
    this.tokenizer = model.tokenizer;
    this.#requests = requestFactory;
  }

  get stats(): ModelStats {
    const { sampledTokens, prefillTokens, usedPages, activePages } = this.#requests.engine.stats;
    return {
      sampled_tokens: sampledTokens,
      prefill_tokens: prefillTokens,
      active_pages: activePages,
      cached_pages: usedPages - activePages,
    };
  }

  async generate(input: Input, options: ReplyOptions = {}): Promise<Reply> {
    return awaitReply(this.#streamEvents(input, this.#requests.create(options, false)));
  }

  /** Yields the events of one reply, ending with `done`. A `break` or an abort frees its pages. */
  stream(input: Input, options: ReplyOptions = {}): ReplyStream {
    return this.#streamEvents(input, this.#requests.create(options, true));
  }

  conversation(options: ConversationOptions = {}): Conversation {
    return new Conversation(this.#requests, options);
  }

  /** Computes per-token log-probabilities of `text` as a reply prefix, without a thought. */
  async score(
    input: Input,
    text: string | readonly number[],
    { signal, tools = [] }: Pick<ReplyOptions, "signal" | "tools"> = {},
  ): Promise<Score> {
    const { engine } = this.#requests;
    return scoreText(engine, await encodeStart(engine, input, tools), text, signal);
  }

  /** Frees device memory after the in-flight step completes. Rejects pending requests. */
  close(): Promise<void> {
    return this.#requests.engine.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async *#streamEvents(input: Input, request: ReplyRequest): ReplyStream {
    const { engine } = this.#requests;
    const replyStart = await encodeStart(engine, input, request.options.tools);
    const { reply } = yield* sampleReply(engine, replyStart, request);
    yield { type: "done", reply };
  }
}

/** Reply options in `rawOptions` become the defaults of every request. */
export async function loadModel(
  rawOptions: LoadModelOptions,
  executionContext: ExecutionContext = {},
): Promise<Model> {
  const options = parseOptions(loadOptions, rawOptions);
  const modelSource = applySystemPrompt(await openModel(options.model, executionContext), options);
  const engine = await Engine.open(modelSource, options, {}, executionContext);
  return new Model(new RequestFactory(engine, options));
}
