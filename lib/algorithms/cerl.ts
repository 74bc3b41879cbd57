import { deriveSeed, Random } from "../common/random.js";
import type { TrainOptions } from "../options/train.js";
import type { Grade } from "../rewards/types.js";
import type { RoundSettings } from "../rollout/settings.js";
import type { Path, Span, Trace } from "../rollout/trace.js";
import { commit, continues, countTokens, getFinishReason } from "../rollout/trace.js";
import { assignCredit, computeMean, type RewardShape, type ThoughtResult } from "./hsco.js";
import type { Objective, PolicyLossOptions, RolloutGroup, RolloutTask } from "./objective.js";
import { createPolicyLoss, gradeRollout, mapRange } from "./objective.js";
import { createPolicySamples } from "./training-sample.js";

type CerlOptions = Pick<
  TrainOptions,
  | `num_${"generations" | "states" | "continuations"}`
  | "monitor_continuations"
  | "max_branch_round"
  | "curriculum_steps"
  | `replay_${"data" | "size"}`
  | "reward_rule"
  | `length_${"penalty" | "scale"}`
  | `postponement_${"penalty" | "scale" | "reference"}`
  | "failure_penalty"
  | keyof PolicyLossOptions
>;

/** The rollout after a state. `grade` stays a promise so that sampling never waits for grading. */
interface Continuation {
  laterThoughtTokens: number;
  trace: Trace;
  grade: Promise<Grade>;
}

interface SampledThought {
  thought: Span;
  /** A state that ends the rollout is the only continuation in both `erased` and `full`. */
  states: { state: Span; erased: Continuation[]; full: Continuation[] }[];
  /** The full continuation that defines D_ref, if one was sampled. */
  reference: Continuation | undefined;
}

interface CerlGroup extends RolloutGroup {
  groupId: string;
  thoughts: { thought: Span; states: { state: Span }[] }[];
  /** Indexed like `thoughts`. */
  results: ThoughtResult[];
  shape: RewardShape;
}

/** Without `curriculum_steps`, the curriculum ends at this fraction of the run. */
const CURRICULUM_FRACTION = 0.5;

/** Grows linearly from 1 to `lastRound` as `curriculumProgress` goes from 0 to 1. */
export function computeMaxBranchRound(lastRound: number, curriculumProgress: number): number {
  return Math.min(lastRound, 1 + Math.floor(curriculumProgress * (lastRound - 1)));
}

function sampleBranchRound(task: RolloutTask, options: CerlOptions): number {
  const { maxRounds } = task.sampler.settings;
  const { max_branch_round, curriculum_steps: steps, replay_data, replay_size } = options;
  // Replay trains the last round. Without replay, that round must also be a branch round.
  const defaultRound = replay_data !== undefined && replay_size > 0 ? maxRounds - 1 : maxRounds;
  const lastRound = Math.max(1, Math.min(max_branch_round ?? defaultRound, maxRounds));
  const ratio = steps === undefined ? task.progress / CURRICULUM_FRACTION : (task.step - 1) / steps;
  const maxRound = steps === 0 ? lastRound : computeMaxBranchRound(lastRound, ratio);
  return 1 + new Random(task.seed, "branch").nextInt(maxRound);
}

function createRewardShape(options: CerlOptions, settings: RoundSettings): RewardShape {
  return {
    rule: options.reward_rule,
    lengthPenalty: options.length_penalty,
    lengthScale: options.length_scale ?? settings.maxStateTokens,
    postponementPenalty: options.postponement_penalty,
    postponementScale: options.postponement_scale ?? Math.max(1, settings.maxThoughtTokens),
    postponementReference: options.postponement_reference,
    failurePenalty: options.failure_penalty,
  };
}

function needsReference(options: CerlOptions): boolean {
  return options.postponement_reference === "full" && options.postponement_penalty > 0;
}

function shouldSampleFullPath(options: CerlOptions): boolean {
  return options.monitor_continuations > 0 || needsReference(options);
}

function createContinuation(task: RolloutTask, trace: Trace): Continuation {
  const grade = gradeRollout(task, trace);
  // Awaited later: a rejection before then must not be reported as unhandled.
  grade.catch(() => undefined);
  return { trace, grade, laterThoughtTokens: countTokens(trace.rounds, "thought") };
}

async function continuePath(task: RolloutTask, path: Path, key: number[]): Promise<Continuation> {
  return createContinuation(task, await task.sampler.follow(path, deriveSeed(task.seed, ...key)));
}

async function sampleThought(
  task: RolloutTask,
  options: CerlOptions,
  path: Path,
  i: number,
): Promise<SampledThought> {
  const { sampler, seed } = task;
  const thought = await sampler.thought(path, deriveSeed(seed, i));
  const states = await mapRange(continues(thought) ? options.num_states : 0, (j) =>
    sampler.state(path, thought, deriveSeed(seed, i, j)),
  );

  const referenceIndex = states.findIndex(continues);
  const getFullCount = (j: number): number =>
    Math.max(options.monitor_continuations, +(needsReference(options) && j === referenceIndex));
  const continueStates = (parentPath: Path, getCount: (j: number) => number) =>
    mapRange(states.length, (j) =>
      mapRange(continues(states[j]) ? getCount(j) : 0, (k) =>
        continuePath(task, commit(parentPath, states[j]), [i, j, k]),
      ),
    );
  const terminalContinuations = states.map((state) => {
    if (continues(state)) return undefined;
    const round = { thought: undefined, state };
    return [createContinuation(task, { rounds: [round], finish: getFinishReason(round) })];
  });
  const [fullContinuations, erasedContinuations] = await Promise.all([
    continueStates({ ...path, erase: false }, getFullCount).finally(() => sampler.erase(thought)),
    continueStates(path, () => options.num_continuations),
  ]);
  return {
    thought,
    states: states.map((state, j) => ({
      state,
      erased: terminalContinuations[j] ?? erasedContinuations[j],
      full: terminalContinuations[j] ?? fullContinuations[j],
    })),
    reference: fullContinuations[referenceIndex]?.[0],
  };
}

function awaitScores(continuations: readonly Continuation[]): Promise<(number | null)[]> {
  return Promise.all(continuations.map(async ({ grade }) => (await grade).score));
}

/** A thought's states are i.i.d., so `reference` substitutes where a state's `full` is empty. */
function getFullContinuations({ states, reference }: SampledThought): Continuation[][] {
  return states.map(({ full }) => (full.length === 0 && reference ? [reference] : full));
}

async function sampleCerlGroup(task: RolloutTask, options: CerlOptions): Promise<CerlGroup> {
  const { sampler, seed, groupId } = task;
  const branchRound = sampleBranchRound(task, options);
  const { path } = await sampler.samplePrefix(branchRound, deriveSeed(seed, "prefix"));
  const skipCount = path.round < sampler.settings.maxRounds ? options.monitor_continuations : 0;
  const [thoughts, skipContinuations] = await Promise.all([
    mapRange(options.num_generations, (i) => sampleThought(task, options, path, i)),
    mapRange(skipCount, (k) => continuePath(task, sampler.skipRound(path), [0, 0, k])),
  ]);

  const results = await mapRange(thoughts.length, async (i) => ({
    fullThoughtTokens: thoughts[i].reference?.laterThoughtTokens ?? 0,
    states: await mapRange(thoughts[i].states.length, async (j) => {
      const { state, erased } = thoughts[i].states[j];
      const continuations = (await awaitScores(erased)).map((score, k) => ({
        score,
        laterThoughtTokens: erased[k].laterThoughtTokens,
      }));
      return { tokens: state.tokens, continuations };
    }),
  }));
  const shape = createRewardShape(options, sampler.settings);

  const states = thoughts.flatMap((thought) => thought.states);
  const erasedContinuations = states.map((state) => state.erased);
  const full = shouldSampleFullPath(options) ? thoughts.flatMap(getFullContinuations) : [];
  // Each state has equal weight, regardless of its continuation count.
  const averageByState = (getValue: (continuation: Continuation) => number): (number | null)[] =>
    erasedContinuations.map((continuations) => computeMean(continuations.map(getValue)));
  const computeAccuracies = (continuationsByState: Continuation[][]) =>
    Promise.all(continuationsByState.map((list) => awaitScores(list).then(computeMean)));
  const grades = await Promise.all(erasedContinuations.flat().map(({ grade }) => grade));
  const metricValues = {
    reward: assignCredit(results, shape).map(({ reward }) => reward),
    acc_erased: await computeAccuracies(erasedContinuations),
    acc_full: await computeAccuracies(full),
    acc_skip: await awaitScores(skipContinuations),
    thought_tokens: thoughts.map(({ thought }) => thought.tokens),
    state_tokens: states.map(({ state }) => state.tokens),
    later_thought_tokens: averageByState(({ laterThoughtTokens }) => laterThoughtTokens),
    branch_round: [path.round],
    finished_in_round_1: states.map(({ state }) => +(path.round === 1 && state.end === "stop")),
    unfinished: averageByState(({ trace }) => +["rounds", "context"].includes(trace.finish)),
    malformed: [
      ...thoughts.filter(({ thought }) => thought.end === "malformed").map(() => 1),
      ...averageByState(({ trace }) => +(trace.finish === "malformed")),
    ],
  };
  return { groupId, thoughts, results, shape, grades, metricValues };
}

/** Samples a tree of thoughts i, states j and continuations k. Trains the thoughts and states. */
export function createCerlObjective(options: CerlOptions): Objective<CerlGroup> {
  return {
    loss: createPolicyLoss(options),
    samplesRollouts: true,
    samplesFullPath: shouldSampleFullPath(options),
    requiresThinkTags: true,
    maxTrainedRound: options.max_branch_round,
    hasProgressCurriculum: options.curriculum_steps === undefined,
    sampleGroup: (task) => sampleCerlGroup(task, options),
    computeAdvantages({ groupId, thoughts, results, shape }) {
      return assignCredit(results, shape).flatMap((credit, i) => [
        ...createPolicySamples(thoughts[i].thought, groupId, credit),
        ...thoughts[i].states.flatMap(({ state }, j) =>
          createPolicySamples(state, `${groupId}/${i}`, credit.states[j]),
        ),
      ]);
    },
  };
}
