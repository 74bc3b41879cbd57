import type { Seed } from "../common/random.js";
import type { DemonstrationRound, Grader, Problem } from "../rewards/types.js";
import { getThinkTagIds } from "../rollout/prompt.js";
import type { RoundSampler } from "../rollout/sampler.js";
import { commit, type Span } from "../rollout/trace.js";
import type { Tokenizer } from "../tokenizer/types.js";
import { checkLimits, countTextTokens, decodeSampledText, type PrepareResult } from "./result.js";

const PARAGRAPH_BOUNDARY = /(?<=\n\n)(?!\n)/;
const SENTENCE_BOUNDARY = /(?<=[.!?]\s|\n)/;
/** Extra tokens allowed per join of two chunks, because whitespace may tokenize differently. */
const JOIN_TOKEN_MARGIN = 1;

/** Packs paragraphs into thoughts of up to `maxTokens` tokens. Splits longer ones by sentence. */
async function splitThought(
  tokenizer: Tokenizer,
  text: string,
  maxTokens: number,
): Promise<string[]> {
  const paragraphs = text.split(PARAGRAPH_BOUNDARY);
  const lengths = await countTextTokens(tokenizer, paragraphs);
  const chunks = paragraphs.flatMap((part, index) =>
    lengths[index] > maxTokens ? part.split(SENTENCE_BOUNDARY) : part,
  );
  const thoughts = [""];
  let tokenCount = 0;
  for (const [index, length] of (await countTextTokens(tokenizer, chunks)).entries()) {
    if (tokenCount > 0 && tokenCount + length > maxTokens) {
      thoughts.push("");
      tokenCount = 0;
    }
    thoughts[thoughts.length - 1] += chunks[index];
    tokenCount += length + JOIN_TOKEN_MARGIN;
  }
  return thoughts.map((thought) => thought.trim());
}

/** Returns the last paragraphs of `reply` that fit in `maxTokens`; they contain the answer. */
async function truncateReply(
  tokenizer: Tokenizer,
  reply: string,
  maxTokens: number,
): Promise<string> {
  const paragraphs = reply.split(PARAGRAPH_BOUNDARY);
  const lengths = await countTextTokens(tokenizer, paragraphs);
  let startIndex = paragraphs.length - 1;
  let tokenCount = lengths[startIndex];
  while (startIndex > 0 && tokenCount + JOIN_TOKEN_MARGIN + lengths[startIndex - 1] < maxTokens) {
    startIndex--;
    tokenCount += JOIN_TOKEN_MARGIN + lengths[startIndex];
  }
  return paragraphs.slice(startIndex).join("").trim();
}

/** Splits `problem.trace` into thoughts, and samples each state with earlier thoughts erased. */
export async function convertTraceToRounds(
  sampler: RoundSampler,
  /** Undefined if the trace's answer cannot be graded. */
  grader: Grader | undefined,
  problem: Problem,
  seed: Seed,
): Promise<PrepareResult> {
  const { model } = sampler.engine;
  const { settings, prompt } = sampler;
  if (!problem.trace) return { dropped: "no_source" };
  const { tokenizer } = model;
  const thoughts = await splitThought(tokenizer, problem.trace.thought, settings.maxThoughtTokens);
  const answer = await truncateReply(tokenizer, problem.trace.reply, settings.maxStateTokens);
  const rounds: DemonstrationRound[] = thoughts.map((thought) => ({ thought, state: "" }));
  rounds[rounds.length - 1].state = answer;
  const limitCheck = await checkLimits(model, settings, rounds);
  if ("dropped" in limitCheck) return limitCheck;
  if (grader && (await grader.grade(problem, answer)).score === 0) {
    return { dropped: "wrong_answer" };
  }

  const tagIds = getThinkTagIds(model);
  let path = sampler.start(true);
  for (const round of rounds.slice(0, -1)) {
    const text = await tokenizer.encodeText(round.thought);
    const ids = [...prompt.thoughtPrefixIds, ...text, ...(tagIds ? [tagIds.endThink] : [])];
    const thought: Span = {
      kind: "thought",
      context: path.context,
      ids,
      actions: ids,
      logprobs: ids.map(() => null),
      end: "cap",
      tokens: text.length,
    };
    const state = await sampler.state(path, thought, seed);
    sampler.erase(thought);
    round.state = await decodeSampledText(model, state);
    if (round.state === "" || state.end === "context") return { dropped: "empty_state" };
    path = commit(path, { ...state, ids: await tokenizer.encodeText(`${round.state}\n`) });
  }
  return checkLimits(model, settings, rounds);
}
