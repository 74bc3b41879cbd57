import type { IncomingMessage, ServerResponse } from "node:http";
import type { HttpBindings } from "@hono/node-server";
import { RESPONSE_ALREADY_SENT } from "@hono/node-server/utils/response";
import { type Context, Hono } from "hono";
import type { ReplyStream } from "../api/types.js";
import { MEBIBYTE } from "../hub/files.js";
import type { Input, Model, Reply, ReplyOptions } from "../index.js";
import type { ServeOptions } from "../options/serve.js";
import { requireApiKey, requireLocalClient } from "./access.js";
import { ApiError } from "./errors.js";
import type { ParsedRequest } from "./requests.js";
import { CHAT_FORMAT, formatUsage, type ResponseFormatter, TEXT_FORMAT } from "./responses.js";

type AppEnv = { Bindings: HttpBindings };
type HttpContext = Context<AppEnv>;

function getUnixTime(): number {
  return Math.floor(Date.now() / 1000);
}

async function readBody(incoming: IncomingMessage, maxMebibytes: number): Promise<string> {
  const chunks: Buffer[] = [];
  let byteCount = 0;
  for await (const chunk of incoming.iterator({ destroyOnReturn: false })) {
    byteCount += chunk.length;
    if (byteCount > maxMebibytes * MEBIBYTE) {
      const message = `The request body exceeds the max_body_mb limit of ${maxMebibytes} MiB.`;
      throw new ApiError(413, message, "request_too_large");
    }
    chunks.push(chunk);
  }
  return new TextDecoder().decode(Buffer.concat(chunks));
}

/** Returns a signal that aborts when the response ends or the client disconnects. */
function createCloseSignal({ incoming: { socket }, outgoing }: HttpBindings): AbortSignal {
  const controller = new AbortController();
  const onClose = (): void => {
    socket.off("close", onClose);
    controller.abort(new ApiError(400, "The connection was closed."));
  };
  // A pipelined response emits no `close` when its connection closes, so also watch the socket.
  socket.setMaxListeners(0).once("close", onClose);
  outgoing.once("close", onClose);
  return controller.signal;
}

/** Waits on backpressure. Bypasses web streams, whose per-token overhead is too high. */
function sendEvent(outgoing: ServerResponse, data: string): Promise<void> {
  return new Promise((resolve) => {
    if (outgoing.writableEnded || outgoing.write(`data: ${data}\n\n`, () => resolve())) resolve();
  });
}

/** The OpenAI API for one model. The `model` field of a request is ignored. */
export class OpenAiApi {
  readonly app = new Hono<AppEnv>();
  #usedSlotCount = 0;

  constructor(
    readonly model: Model,
    readonly options: ServeOptions,
    readonly onError: (error: unknown) => void,
  ) {
    const { app } = this;
    const { api_key } = options;
    app.use(api_key === undefined ? requireLocalClient : requireApiKey(api_key));
    const { name: id, contextLength: max_model_len } = model;
    const modelInfo = {
      id,
      object: "model",
      created: getUnixTime(),
      owned_by: "cerl",
      max_model_len,
    };
    app.get("/v1/models", (context) => context.json({ object: "list", data: [modelInfo] }));
    app.get("/v1/models/*", (context) => context.json(modelInfo));
    app.post("/v1/chat/completions", (context) => this.#handleCompletion(context, CHAT_FORMAT));
    app.post("/v1/completions", (context) => this.#handleCompletion(context, TEXT_FORMAT));
    app.notFound(({ req }) => {
      throw new ApiError(404, `Unknown endpoint: ${req.method} ${req.path}.`, "unknown_url");
    });
    app.onError((error, context) => {
      const apiError = this.#toApiError(error, context);
      return context.json(apiError.body, apiError.status);
    });
  }

  /** Errors raised after the client has disconnected are not logged. */
  #toApiError(error: unknown, { env }: HttpContext): ApiError {
    return ApiError.from(error, env.incoming.socket?.writable ? this.onError : () => undefined);
  }

  /** Reserves `slotCount` queue slots until `signal` aborts. Throws 429 if the queue is full. */
  #reserveSlots(context: HttpContext, slotCount: number, signal: AbortSignal): void {
    const { max_requests } = this.options;
    signal.throwIfAborted();
    if (this.#usedSlotCount + slotCount > max_requests) {
      context.header("retry-after", "1");
      const message = `Concurrent replies would exceed max_requests (${max_requests}). Retry later.`;
      throw new ApiError(429, message, "rate_limit_exceeded");
    }
    this.#usedSlotCount += slotCount;
    signal.addEventListener("abort", () => {
      this.#usedSlotCount -= slotCount;
    });
  }

  async #handleCompletion(context: HttpContext, formatter: ResponseFormatter): Promise<Response> {
    if (!/^application\/json\b/i.test(context.req.header("content-type") ?? "")) {
      throw new ApiError(400, "Expected the header `Content-Type: application/json`.");
    }
    const { model } = this;
    const { max_body_mb, max_requests } = this.options;
    const signal = createCloseSignal(context.env);
    // Reserving a slot before the body is read bounds the memory used by request bodies.
    this.#reserveSlots(context, 1, signal);
    const request = formatter.parseRequest(await readBody(context.env.incoming, max_body_mb));
    const { inputs } = request;
    if (inputs.length > max_requests) {
      const message = `Reply count must be <= max_requests (${max_requests}), got ${inputs.length}.`;
      throw new ApiError(400, message);
    }
    this.#reserveSlots(context, inputs.length - 1, signal);
    const options = inputs.map((_, index) => ({ ...this.#resolveOptions(request, index), signal }));
    await this.#prefillPrompts(inputs, options[0]);
    const header = { id: formatter.createResponseId(), created: getUnixTime(), model: model.name };
    if (request.stream) {
      const streams = inputs.map((input, index) => model.stream(input, options[index]));
      return this.#sendStreams(context, formatter, request, header, streams);
    }
    const replies = await Promise.all(inputs.map((input, i) => model.generate(input, options[i])));
    return context.json({
      ...header,
      object: formatter.object,
      choices: replies.map((reply, i) => ({ index: i, ...formatter.formatChoice(reply, request) })),
      usage: formatUsage(replies, inputs),
    });
  }

  /** Encodes an over-length prompt once instead of `n` times. Valid prompts remain cached. */
  async #prefillPrompts(inputs: readonly Input[], replyOptions: ReplyOptions): Promise<void> {
    const prompts = [...new Set(inputs)];
    if (prompts.length === inputs.length) return;
    const options = { ...replyOptions, max_tokens: 1, seed: 0 };
    await Promise.all(prompts.map((prompt) => this.model.generate(prompt, options)));
  }

  #resolveOptions({ options }: ParsedRequest, index: number): ReplyOptions {
    const maxTokens = Math.min(options.max_tokens ?? Infinity, this.options.max_tokens ?? Infinity);
    const seed = options.seed === undefined ? undefined : options.seed + index;
    return { ...options, seed, max_tokens: maxTokens === Infinity ? undefined : maxTokens };
  }

  async #sendStreams(
    context: HttpContext,
    formatter: ResponseFormatter,
    request: ParsedRequest,
    header: object,
    streams: readonly ReplyStream[],
  ): Promise<Response> {
    // Validation errors precede the first event, so await it before sending the HTTP status.
    const firstResults = await Promise.all(streams.map((stream) => stream.next()));
    const { outgoing } = context.env;
    const object = formatter.chunkObject;
    const sendChunk = (choices: object[], usage: object | null = null): Promise<void> =>
      sendEvent(outgoing, JSON.stringify({ ...header, object, choices, usage }));
    const replies: Reply[] = [];
    const forwardStream = async (stream: ReplyStream, index: number) => {
      const formatEvent = formatter.createChunkFormatter(request);
      for (let result = firstResults[index]; !result.done; result = await stream.next()) {
        if (result.value.type === "done") replies[index] = result.value.reply;
        const choice = formatEvent(result.value);
        if (choice) await sendChunk([{ index, ...choice }]);
      }
    };
    outgoing.writeHead(200, { "content-type": "text/event-stream", "cache-control": "no-cache" });
    try {
      await Promise.all(streams.map(forwardStream));
      if (request.includeUsage) await sendChunk([], formatUsage(replies, request.inputs));
      await sendEvent(outgoing, "[DONE]");
    } catch (error) {
      await sendEvent(outgoing, JSON.stringify(this.#toApiError(error, context).body));
    }
    outgoing.end();
    return RESPONSE_ALREADY_SENT;
  }
}
