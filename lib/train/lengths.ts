/** Computes a run's maximum path lengths. This also detects rows that cannot be encoded. */
import { encodeDemonstration } from "../algorithms/sft.js";
import type { ExecutionContext } from "../common/progress.js";
import { countPages } from "../engine/page-pool.js";
import type { ModelSource } from "../models/types.js";
import type { Problem } from "../rewards/types.js";
import { mapInOrder } from "../rollout/in-order.js";
import { encodePrompt, getThinkTagIds } from "../rollout/prompt.js";
import type { RunInputs } from "./inputs.js";

export interface PathLength {
  tokens: number;
  /** A breakdown of `tokens`, for error messages. */
  description: string;
}

export interface PathLengths {
  /** The longest path in one training pass. May be an upper bound for a demonstration. */
  trained: PathLength;
  /** The longest path in the KV cache, and its page count. */
  sampled: PathLength & { pages: number };
}

interface PromptLength {
  tokens: number;
  /** The length of the forced thought prefix. */
  prefixTokens: number;
  sourceLocation: string;
}

/** An upper bound on a round's two tags, newline and template whitespace. */
const ROUND_OVERHEAD_TOKENS = 8;
const EMPTY_PATH = { tokens: 0, description: "", pages: 0 };

function selectLongerPath<Path extends { tokens: number }>(a: Path, b: Path): Path {
  return b.tokens > a.tokens ? b : a;
}

async function findLongestPath<Path extends { tokens: number }>(
  problems: readonly Problem[],
  measurePath: (problem: Problem) => Promise<Path>,
  executionContext: ExecutionContext,
): Promise<Path | undefined> {
  let longestPath: Path | undefined;
  let done = 0;
  for await (const path of mapInOrder(problems, measurePath)) {
    longestPath = selectLongerPath(longestPath ?? path, path);
    executionContext.signal?.throwIfAborted();
    executionContext.onProgress?.({ stage: "check data", done: ++done, total: problems.length });
  }
  return longestPath;
}

async function measurePrompt(model: ModelSource, problem: Problem): Promise<PromptLength> {
  const { context, thoughtPrefixIds } = await encodePrompt(model, problem);
  const { sourceLocation } = problem;
  return { tokens: context.length, prefixTokens: thoughtPrefixIds.length, sourceLocation };
}

/** A token is at least one byte, so the byte length usually avoids encoding the demonstration. */
async function measureExample(
  model: ModelSource,
  problem: Problem,
  sampleKind: "sft" | "replay",
  maxTokenCount: number,
): Promise<PathLength> {
  const description = `the example ${problem.sourceLocation}`;
  const { rounds = [] } = problem;
  const upperBound = rounds.reduce(
    (sum, { thought, state }) => sum + Buffer.byteLength(thought + state) + ROUND_OVERHEAD_TOKENS,
    (await measurePrompt(model, problem)).tokens,
  );
  // The byte length does not bound the template's rendering of tool calls and responses.
  const isTextOnly = rounds.every(({ tool_calls, response }) => !tool_calls && !response);
  if (isTextOnly && upperBound <= maxTokenCount) return { tokens: upperBound, description };
  const samples = await encodeDemonstration(model, problem, sampleKind);
  const lengths = samples.map(({ context, ids }) => context.length + ids.length);
  return { tokens: Math.max(...lengths), description };
}

/** Assumes that every thought and state reaches its token limit. An erased path has one thought. */
function measureRollout(
  { model, settings }: RunInputs,
  prompt: PromptLength | undefined,
  isErased: boolean,
  rounds = settings.maxRounds,
): PathLengths["sampled"] {
  if (!prompt) return EMPTY_PATH;
  const hasThinkTags = getThinkTagIds(model) !== undefined;
  const stateCount = hasThinkTags ? rounds : 1;
  const thoughtCount = hasThinkTags ? (isErased ? 1 : rounds) : 0;
  const thought = prompt.prefixTokens + settings.maxThoughtTokens + 1;
  const state = settings.maxStateTokens;
  const { contextLength } = model.architecture;
  const tokens = Math.min(
    contextLength,
    prompt.tokens + thoughtCount * thought + stateCount * state,
  );
  // Segments do not share pages.
  const pages = Math.min(
    countPages(prompt.tokens) + thoughtCount * countPages(thought) + stateCount * countPages(state),
    countPages(tokens) + thoughtCount + stateCount,
  );
  const description =
    `${prompt.tokens} for the prompt of ${prompt.sourceLocation}, ${thoughtCount} x ${thought} for thoughts ` +
    `and ${stateCount} x ${state} for states`;
  return { tokens, pages, description };
}

export async function measurePathLengths(
  inputs: RunInputs,
  maxPassRowCount: number,
  executionContext: ExecutionContext,
): Promise<PathLengths> {
  const { objective, options, model, settings, problems, replay, evalProblems } = inputs;
  const isSupervised = !objective.samplesRollouts;
  const maxTokenCount = Math.min(maxPassRowCount, model.architecture.contextLength);
  const longestExample = await findLongestPath(
    isSupervised ? problems : replay,
    (problem) => measureExample(model, problem, isSupervised ? "sft" : "replay", maxTokenCount),
    executionContext,
  );
  const findLongestPrompt = (rows: readonly Problem[]): Promise<PromptLength | undefined> =>
    findLongestPath(rows, (problem) => measurePrompt(model, problem), executionContext);
  const prompt = await findLongestPrompt(isSupervised ? [] : problems);

  const isErased = options.erase === "exact";
  const lastRound = Math.min(objective.maxTrainedRound ?? Infinity, settings.maxRounds);
  const evalPath = measureRollout(inputs, await findLongestPrompt(evalProblems), false);
  return {
    trained: selectLongerPath(
      longestExample ?? EMPTY_PATH,
      measureRollout(inputs, prompt, isErased, lastRound),
    ),
    sampled: selectLongerPath(measureRollout(inputs, prompt, !objective.samplesFullPath), evalPath),
  };
}
