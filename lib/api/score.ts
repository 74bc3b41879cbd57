import { CerlError } from "../common/errors.js";
import { extendContext } from "../engine/context.js";
import type { Engine } from "../engine/engine.js";
import { scoreSequences } from "../engine/passes.js";
import type { ReplyStart } from "./reply.js";
import { copyTokenIds } from "./start.js";

export interface Score {
  ids: readonly number[];
  logprobs: number[];
  /** The sum of `logprobs`. */
  logprob: number;
}

export async function scoreText(
  engine: Engine,
  { prompt, path }: ReplyStart,
  text: string | readonly number[],
  signal: AbortSignal | undefined,
): Promise<Score> {
  const { tokenizer, architecture } = engine.model;
  const ids = typeof text === "string" ? await tokenizer.encodeText(text) : copyTokenIds(text);
  const context = extendContext(prompt.context, path?.thoughtPrefixIds ?? []);
  if (context.length + ids.length > architecture.contextLength) {
    throw new CerlError(
      `Cannot score ${ids.length} tokens after ${context.length} context tokens: ` +
        `the model's context length is ${architecture.contextLength}.`,
    );
  }
  signal?.throwIfAborted();
  const [logprobs] = await scoreSequences(engine, [{ context, ids }]);
  return { ids, logprobs, logprob: logprobs.reduce((sum, value) => sum + value, 0) };
}
