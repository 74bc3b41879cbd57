import { CerlError } from "../common/errors.js";
import { type Context, EMPTY_CONTEXT, extendContext, getTokenIds } from "../engine/context.js";
import type { Environment } from "../rollout/environment.js";
import { encodePrompt, type Prompt } from "../rollout/prompt.js";
import type { Round } from "../rollout/trace.js";
import { encodeTurnDelimiter } from "../rollout/turns.js";
import { parseMessages } from "../tokenizer/messages.js";
import type { Message } from "../tokenizer/types.js";
import { awaitReply, sampleReply } from "./reply.js";
import { mergeOptions, type RequestFactory } from "./request-factory.js";
import { type Score, scoreText } from "./score.js";
import { toMessages } from "./start.js";
import type { ChatInput, Reply, ReplyEvent, ReplyOptions, ReplyStream } from "./types.js";

const DEFAULT_MAX_TURNS = 16;

export interface ConversationOptions extends ReplyOptions {
  system_prompt?: string;
  /** Responds to each reply until it returns no messages. Also provides the default `tools`. */
  environment?: Environment;
  /** The maximum number of replies per `send` or `stream` call. */
  max_turns?: number;
}

/** `tools` is rendered into the first prompt, so later turns cannot change it. */
export type TurnOptions = Omit<ReplyOptions, "tools">;

/** Immutable, so forks can share it. */
interface History {
  messages: readonly Message[];
  turnCount: number;
  /** Undefined before the first reply. `prompt.context` is the prefix of the next turn. */
  prompt: Prompt | undefined;
  /** `prompt.context` with all thoughts erased. */
  erased: Context;
}

/** Stores sampled token ids joined by the template's turn delimiters. Holds no device memory. */
export class Conversation {
  readonly environment: Environment | undefined;
  readonly #requestFactory: RequestFactory;
  readonly #maxTurns: number;
  #options: ReplyOptions;
  #history: History;
  #isReplying = false;

  /** Use `Model.conversation`. */
  constructor(requestFactory: RequestFactory, rawOptions: ConversationOptions) {
    const { system_prompt, environment, max_turns = DEFAULT_MAX_TURNS, ...options } = rawOptions;
    if (!(Number.isInteger(max_turns) && max_turns >= 1)) {
      throw new CerlError(`max_turns must be an integer >= 1, got ${max_turns}.`);
    }
    const messages =
      system_prompt === undefined ? [] : toMessages([{ role: "system", content: system_prompt }]);
    this.environment = environment;
    this.#requestFactory = requestFactory;
    this.#maxTurns = max_turns;
    this.#options = mergeOptions({ tools: environment?.tools }, options);
    this.#history = { messages, turnCount: 0, prompt: undefined, erased: EMPTY_CONTEXT };
  }

  /** The message history, excluding thoughts. */
  get messages(): readonly Message[] {
    return this.#history.messages;
  }

  /** The token ids of the context that precedes the next turn. */
  get ids(): number[] {
    return getTokenIds(this.#history.prompt?.context ?? EMPTY_CONTEXT);
  }

  /** Appends a user message or tool results, and samples the reply. */
  send(input: ChatInput, options: TurnOptions = {}): Promise<Reply> {
    return awaitReply(this.#streamTurns(input, options, false));
  }

  /** If iteration stops early, neither `input` nor the partial reply is added to the history. */
  stream(input: ChatInput, options: TurnOptions = {}): ReplyStream {
    return this.#streamTurns(input, options, true);
  }

  /** Returns an independent conversation with the same history and a fork of `environment`. */
  fork(options: TurnOptions = {}): Conversation {
    this.#checkIdle();
    const mergedOptions = this.#mergeOptions(options);
    const environment = this.environment?.fork();
    const fork = new Conversation(this.#requestFactory, { environment, max_turns: this.#maxTurns });
    fork.#options = mergedOptions;
    fork.#history = this.#history;
    return fork;
  }

  /** Erases the thoughts retained under `erase: "none"`. */
  erase(): void {
    this.#checkIdle();
    const { prompt, erased } = this.#history;
    this.#history = { ...this.#history, prompt: prompt && { ...prompt, context: erased } };
  }

  /** Computes per-token log-probabilities of `text` as the reply to `input`. Appends nothing. */
  async score(
    input: ChatInput,
    text: string | readonly number[],
    { signal }: Pick<TurnOptions, "signal"> = {},
  ): Promise<Score> {
    const { prompt } = await this.#appendMessages(toMessages(input));
    return scoreText(this.#requestFactory.engine, { prompt }, text, signal);
  }

  #checkIdle(): void {
    if (!this.#isReplying) return;
    throw new CerlError("A reply is in progress. Await it, or fork the conversation beforehand.");
  }

  #mergeOptions(options: TurnOptions): ReplyOptions {
    if (!("tools" in options)) return mergeOptions(this.#options, options);
    throw new CerlError("tools cannot change between turns. Pass it to model.conversation().");
  }

  async *#streamTurns(input: ChatInput, overrides: TurnOptions, incremental: boolean): ReplyStream {
    this.#checkIdle();
    this.#isReplying = true;
    let reply: Reply;
    try {
      const options = this.#mergeOptions(overrides);
      reply = yield* this.#sampleTurn(toMessages(input), options, incremental);
      for (let turnCount = 1; turnCount < this.#maxTurns; turnCount++) {
        const messages = await this.#queryEnvironment(reply, options.signal);
        if (messages.length === 0) break;
        yield { type: "response", messages };
        // A forced `tool_choice` applies to the first reply only; repeating it would loop forever.
        reply = yield* this.#sampleTurn(messages, { ...options, tool_choice: "auto" }, incremental);
      }
    } finally {
      this.#isReplying = false;
    }
    yield { type: "done", reply };
  }

  /** Truncated and malformed replies are not passed to the environment. */
  async #queryEnvironment(reply: Reply, signal: AbortSignal | undefined): Promise<Message[]> {
    const isComplete = reply.finish_reason === "stop" || reply.finish_reason === "tool_calls";
    if (!this.environment || !isComplete) return [];
    const action = { text: reply.text, calls: reply.tool_calls };
    const response = await this.environment.respond(action, signal);
    return parseMessages(response, "The environment's response");
  }

  async *#sampleTurn(
    messages: Message[],
    options: ReplyOptions,
    isIncremental: boolean,
  ): AsyncGenerator<ReplyEvent, Reply> {
    const request = this.#requestFactory.create(options, isIncremental, this.#history.turnCount);
    const history = await this.#appendMessages(messages);
    const { reply, rounds } = yield* sampleReply(this.#requestFactory.engine, history, request);
    const { text: content, tool_calls } = reply;
    const message: Message = { role: "assistant", content, ...(tool_calls[0] && { tool_calls }) };
    const retainThoughts = request.options.erase === "none";
    const context = this.#appendReply(history.prompt.context, rounds, retainThoughts);
    this.#history = {
      messages: [...history.messages, message],
      turnCount: history.turnCount + 1,
      prompt: { ...history.prompt, context },
      erased: this.#appendReply(history.erased, rounds, false),
    };
    return reply;
  }

  /** Returns the history extended by `newMessages`, up to the first token of the reply. */
  async #appendMessages(newMessages: Message[]): Promise<History & { prompt: Prompt }> {
    const { model } = this.#requestFactory.engine;
    const { prompt, erased, turnCount } = this.#history;
    const messages = [...this.#history.messages, ...newMessages];
    if (!prompt) {
      const firstPrompt = await encodePrompt(model, { messages, tools: this.#options.tools });
      return { messages, turnCount, prompt: firstPrompt, erased: firstPrompt.context };
    }
    const turnIds = await encodeTurnDelimiter(model, prompt, newMessages);
    const context = extendContext(prompt.context, turnIds);
    if (context.length >= model.architecture.contextLength) {
      const detail = `${context.length} tokens, context length ${model.architecture.contextLength}`;
      throw new CerlError(`The conversation is too long (${detail}). Start a new one.`);
    }
    const erasedContext = extendContext(erased, turnIds);
    return { messages, turnCount, prompt: { ...prompt, context }, erased: erasedContext };
  }

  /** Appends `rounds` without unmatched tags or unclosed thoughts. Always ends on a stop token. */
  #appendReply(prefix: Context, rounds: readonly Round[], retainThoughts: boolean): Context {
    const { stopTokenIds } = this.#requestFactory.engine.model;
    let context = prefix;
    for (const { thought, state } of rounds) {
      if (!state) break;
      if (thought && retainThoughts) context = extendContext(context, thought.ids);
      if (stopTokenIds.includes(state.ids[state.tokens])) return extendContext(context, state.ids);
      context = extendContext(context, state.ids.slice(0, state.tokens));
    }
    return extendContext(context, [stopTokenIds[0]]);
  }
}
