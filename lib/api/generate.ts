import { CerlError } from "../common/errors.js";
import type { ExecutionContext } from "../common/progress.js";
import { deriveSeed } from "../common/random.js";
import { loadProblems } from "../data/load.js";
import { addInstructions } from "../data/prompts.js";
import { Engine } from "../engine/engine.js";
import { openModel } from "../models/open.js";
import { generateOptions } from "../options/generate.js";
import { type OptionsInput, type ParsedOptions, parseOptions } from "../options/parse.js";
import { type Completion, createCompletion } from "../rollout/completion.js";
import { mapInOrder } from "../rollout/in-order.js";
import { encodePrompt } from "../rollout/prompt.js";
import { RoundSampler } from "../rollout/sampler.js";
import { applySystemPrompt, createRoundSettings } from "../rollout/settings.js";
import type { Message } from "../tokenizer/types.js";

async function readPrompts(
  options: ParsedOptions<typeof generateOptions>,
  executionContext: ExecutionContext,
): Promise<{ messages: Message[] }[]> {
  const { prompt, data } = options;
  if (prompt !== undefined) {
    return [{ messages: addInstructions([{ role: "user", content: prompt }], "", options) }];
  }
  if (data === undefined) throw new CerlError("generate requires --prompt or --data.");
  return loadProblems({ ...options, data }, "prompt", executionContext);
}

/** Loads a model and yields the completion of `prompt`, or of each row of `data` in order. */
export async function* generate(
  rawOptions: OptionsInput<typeof generateOptions>,
  executionContext: ExecutionContext = {},
): AsyncGenerator<Completion> {
  const options = parseOptions(generateOptions, rawOptions);
  const rows = await readPrompts(options, executionContext);
  const model = applySystemPrompt(await openModel(options.model, executionContext), options);
  const prompts = await Promise.all(rows.map((row) => encodePrompt(model, row)));
  const settings = await createRoundSettings(model, options, "when asked");
  await using engine = await Engine.open(model, options, {}, executionContext);
  const { signal } = executionContext;
  const completions = mapInOrder(prompts, async (prompt, rowIndex) => {
    const sampler = new RoundSampler(engine, settings, prompt, { priority: rowIndex, signal });
    const initialPath = sampler.start(options.erase === "exact");
    const trace = await sampler.follow(initialPath, deriveSeed(options.seed, "generate", rowIndex));
    return createCompletion(model, prompt, trace);
  });
  let completedCount = 0;
  for await (const completion of completions) {
    executionContext.onProgress?.({
      stage: "generate",
      done: ++completedCount,
      total: prompts.length,
    });
    yield completion;
  }
}
