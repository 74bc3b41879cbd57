import { CerlError } from "../common/errors.js";
import { type Context, extendContext } from "../engine/context.js";
import type { ModelSource } from "../models/types.js";
import type { DemonstrationRound, Problem } from "../rewards/types.js";
import { encodePrompt, type Prompt, type PromptInput, requireTags } from "../rollout/prompt.js";
import { encodeTurnDelimiter } from "../rollout/turns.js";
import type { Objective, RolloutGroup } from "./objective.js";
import type { TrainingSample } from "./training-sample.js";

/**
 * Encodes a demonstration as supervised samples. Without `erasedRounds` it covers both the erased
 * and the full path, so that neither is out of distribution. `mode` "replay" trains only thoughts
 * and the final state, because the reward optimizes the other states.
 */
export async function encodeDemonstration(
  model: ModelSource,
  problem: PromptInput &
    Pick<Problem, "sourceLocation" | "erasedRounds"> & { rounds?: readonly DemonstrationRound[] },
  mode: "sft" | "replay",
  encodedPrompt?: Prompt,
): Promise<TrainingSample[]> {
  const { think, endThink } = requireTags(model);
  const { context: prompt, thoughtPrefixIds } =
    encodedPrompt ?? (await encodePrompt(model, problem));
  const demonstration = problem.rounds ?? [];
  const rounds = await Promise.all(
    demonstration.map(async (round, index) => {
      const { tool_calls: calls, response } = round;
      const endsTurn = index === demonstration.length - 1 || response !== undefined;
      const thought = await model.tokenizer.encodeText(round.thought);
      // Erasure makes states adjacent, so a non-final state must end with a newline.
      const needsNewline = !endsTurn && round.state !== "" && !round.state.endsWith("\n");
      const text = needsNewline ? `${round.state}\n` : round.state;
      const state = await (calls
        ? model.chat.encodeReply(text, calls)
        : model.tokenizer.encodeText(text));
      // `actions` is the training target. Later contexts omit its `<think>`, but not a stop token.
      const actions = [...state, endsTurn ? model.stopTokenIds[0] : think];
      // The environment's response and its turn delimiters, if the round ends a turn.
      const responseIds = response
        ? await encodeTurnDelimiter(model, { thoughtPrefixIds }, response)
        : [];
      const thoughtIds = [...thoughtPrefixIds, ...thought, endThink];
      return { thought: thoughtIds, state: endsTurn ? actions : state, actions, responseIds };
    }),
  );

  const samples: TrainingSample[] = [];
  const addSample = (kind: "thought" | "state", context: Context, ids: number[]): void => {
    const forcedCount = kind === "thought" ? thoughtPrefixIds.length : 0;
    samples.push({
      kind: mode === "replay" ? mode : kind,
      group: problem.sourceLocation,
      context,
      ids,
      logprobs: ids.map((_, index) => (index < forcedCount ? null : 0)),
      supervised: true,
      reward: null,
      advantage: 1,
    });
  };
  /** Erases the thoughts of rounds [0, erasedCount), and adds the rounds from `startIndex` on. */
  const addPath = (erasedCount: number, startIndex: number): void => {
    let context = prompt;
    for (const [index, { thought, state, actions, responseIds }] of rounds.entries()) {
      const stateContext = extendContext(context, thought);
      if (index >= startIndex) addSample("thought", context, thought);
      if (index >= startIndex && (mode === "sft" || index === rounds.length - 1)) {
        addSample("state", stateContext, actions);
      }
      const retainedContext = index < erasedCount ? context : stateContext;
      context = extendContext(extendContext(retainedContext, state), responseIds);
    }
  };
  if (problem.erasedRounds === undefined) {
    addPath(rounds.length, 0);
    addPath(0, 1);
  } else {
    addPath(problem.erasedRounds, problem.erasedRounds);
  }

  const { contextLength } = model.architecture;
  const valid = samples.filter(({ context, ids }) => context.length + ids.length <= contextLength);
  if (valid.length > 0) return valid;
  throw new CerlError(
    `${problem.sourceLocation}: every round exceeds the model's context length of ${contextLength} tokens.`,
  );
}

/** Cross-entropy on each problem's demonstration: every sample has advantage 1. */
export function createSftObjective(): Objective<RolloutGroup & { samples: TrainingSample[] }> {
  return {
    // Supervised tokens have no importance ratio to clip and no KL term.
    loss: { epsilonLow: 0, epsilonHigh: 0, beta: 0 },
    samplesRollouts: false,
    async sampleGroup({ sampler: { engine, prompt }, problem }) {
      const samples = await encodeDemonstration(engine.model, problem, "sft", prompt);
      return { samples, grades: [], metricValues: {} };
    },
    computeAdvantages: ({ samples }) => samples,
  };
}
