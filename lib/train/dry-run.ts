import { PAGE_TOKENS } from "../addon/types.js";
import { encodeDemonstration } from "../algorithms/sft.js";
import { readJobRecord } from "../common/output-directory.js";
import { throwRedacted } from "../common/secrets.js";
import type { TaskContext } from "../data/load.js";
import { getTokenIds } from "../engine/context.js";
import { formatGib } from "../engine/memory-plan.js";
import { getTrainableTensors } from "../models/adapter.js";
import { parseTrainOptions, type TrainOptionsInput } from "../options/train.js";
import { openGrader } from "../rewards/grader.js";
import { encodePrompt } from "../rollout/prompt.js";
import { countParameters } from "./checkpoint.js";
import { readInputs, readRunInputs, type TrainingInputs } from "./inputs.js";
import { checkResources } from "./resources.js";
import { createInitialResumePoint, findResumePoint, RUN_KIND } from "./resume.js";

/** A substring of a path's text. */
export interface TextChunk {
  text: string;
  trained: boolean;
}

/** The output of `cerl train --dry-run --json`. */
export interface DryRun {
  method: string;
  model: string;
  parameters: number;
  /** Less than `parameters` with an adapter. */
  trained_parameters: number;
  device: string;
  dtype: string;
  problems: number;
  replay_examples: number;
  eval_problems: number;
  /** Null if only `max_sampled_tokens` ends the run. */
  steps: number | null;
  /** The step of the newest checkpoint in `output_dir`. */
  steps_done: number;
  memory: {
    fixed_bytes: number;
    pool_bytes: number;
    /** Host memory used for buffers offloaded from the GPU. */
    host_bytes: number;
    kv_cache_tokens: number;
    /** An upper bound in tokens. `max_trained_path` is the limit of one training pass. */
    longest_trained_path: number;
    max_trained_path: number;
  };
  disk: { checkpoint_bytes: number; needed_bytes: number; free_bytes: number };
  /** The grade of the first problem's reference answer. Null if no completion is graded. */
  reward: { completion: string; score: number | null; timed_out: boolean } | null;
  /** Each trained segment of the first problem, preceded by its context. */
  example: { origin: string; paths: TextChunk[][] };
}

async function decodeExample(inputs: TrainingInputs): Promise<TextChunk[][]> {
  const { objective, model, problems } = inputs;
  const decodeChunk = async (ids: readonly number[], trained: boolean): Promise<TextChunk> => ({
    text: await model.tokenizer.decode(ids),
    trained,
  });
  if (objective.samplesRollouts) {
    const { context, thoughtPrefixIds } = await encodePrompt(model, problems[0]);
    const sampledChunk = { text: "what the model samples", trained: true };
    return [
      [await decodeChunk([...getTokenIds(context), ...thoughtPrefixIds], false), sampledChunk],
    ];
  }
  const samples = await encodeDemonstration(model, problems[0], "sft");
  const paths = samples.map(({ context, ids, logprobs }) => {
    const forcedTokenCount = logprobs.lastIndexOf(null) + 1;
    const prefixIds = [...getTokenIds(context), ...ids.slice(0, forcedTokenCount)];
    return Promise.all([
      decodeChunk(prefixIds, false),
      decodeChunk(ids.slice(forcedTokenCount), true),
    ]);
  });
  return Promise.all(paths);
}

/** Grades the reference answer, which a correct reward function scores as correct. */
async function testRewardFunction(
  inputs: TrainingInputs,
  { rewardFunction }: TaskContext,
): Promise<DryRun["reward"]> {
  const { objective, options, problems, evalProblems } = inputs;
  const [problem] = objective.samplesRollouts ? problems : evalProblems;
  if (!problem || problem.environment?.score) return null;
  const { answer = "", verifier, rounds } = problem;
  const isBoxed = verifier === "math" || verifier === "choice";
  const completion = rounds?.at(-1)?.state ?? (isBoxed ? `\\boxed{${answer}}` : answer);
  await using grader = await openGrader({ ...options, rewardFunction });
  const { score, timedOut } = await grader.grade(problem, completion);
  return { completion, score, timed_out: timedOut };
}

/** Runs every check that `train` runs before its first step, and tests the reward function. */
export async function dryRun(
  rawOptions: TrainOptionsInput,
  executionContext: TaskContext = {},
): Promise<DryRun> {
  const options = parseTrainOptions(rawOptions);
  const previousJob = await readJobRecord(options.output_dir, RUN_KIND);
  const inputs = await readInputs(options, executionContext);
  const resumePoint = await findResumePoint(previousJob, inputs, executionContext);
  const resources = await checkResources(inputs, resumePoint, executionContext);
  const { device, dtype, plan, lengths, disk } = resources;
  return {
    method: options.method,
    model: options.model,
    parameters: countParameters(inputs.model),
    trained_parameters: countParameters({ tensors: getTrainableTensors(inputs.model) }),
    device: device.kind,
    dtype,
    problems: inputs.problems.length,
    replay_examples: inputs.replay.length,
    eval_problems: inputs.evalProblems.length,
    steps: Number.isFinite(inputs.budget.steps) ? inputs.budget.steps : null,
    steps_done: resumePoint.state?.step ?? 0,
    memory: {
      fixed_bytes: plan.fixedBytes,
      pool_bytes: plan.poolBytes,
      host_bytes: plan.hostBytes,
      kv_cache_tokens: plan.pages * PAGE_TOKENS,
      longest_trained_path: lengths.trained.tokens,
      max_trained_path: plan.maxPassRows,
    },
    disk: {
      checkpoint_bytes: disk.checkpointBytes,
      needed_bytes: disk.neededBytes,
      free_bytes: disk.freeBytes,
    },
    reward: await testRewardFunction(inputs, executionContext).catch(throwRedacted),
    example: { origin: inputs.problems[0].sourceLocation, paths: await decodeExample(inputs) },
  };
}

/** Checks the memory and disk for a run whose model SFT will produce, with think tags added. */
export async function checkRunAfterSft(
  rawOptions: TrainOptionsInput,
  executionContext: TaskContext,
): Promise<void> {
  const inputs = await readRunInputs(parseTrainOptions(rawOptions), executionContext, true);
  await checkResources(inputs, createInitialResumePoint(), executionContext);
}

function formatReward(reward: DryRun["reward"]): string {
  if (!reward) return "not used";
  const result = reward.timed_out ? "timeout" : `score ${reward.score}`;
  return `${result} for ${JSON.stringify(reward.completion)}, the first problem's reference answer`;
}

export function formatDryRun(run: DryRun): string {
  const { memory, disk, example } = run;
  const formatChunk = ({ text, trained }: TextChunk): string => (trained ? `⟦${text}⟧` : text);
  return [
    `Model     ${run.model}: ${run.parameters.toLocaleString("en")} parameters, ` +
      `${run.trained_parameters.toLocaleString("en")} trained, in ${run.dtype} on ${run.device}`,
    `Data      ${run.problems} to train on, ${run.replay_examples} to replay, ` +
      `${run.eval_problems} to evaluate on`,
    `Steps     ${run.steps ?? "until max_sampled_tokens"} of ${run.method}, ${run.steps_done} done`,
    `Reward    ${formatReward(run.reward)}`,
    `Memory    ${formatGib(memory.fixed_bytes)} of weights, optimizer state and workspace, ` +
      `and a pool of ${formatGib(memory.pool_bytes)}` +
      (memory.host_bytes > 0 ? `; ${formatGib(memory.host_bytes)} more on the host` : ""),
    `Pool      ${memory.kv_cache_tokens} tokens of KV cache, or a trained path of ` +
      `${memory.max_trained_path}; this run needs at most ${memory.longest_trained_path}`,
    `Disk      ${formatGib(disk.checkpoint_bytes)} a checkpoint, ` +
      `${formatGib(disk.needed_bytes)} needed, ${formatGib(disk.free_bytes)} free`,
    `\nThe example ${example.origin}, with trained tokens in ⟦ ⟧:`,
    ...example.paths.map((chunks) => `\n${chunks.map(formatChunk).join("")}`),
    "\nNothing was written.",
  ].join("\n");
}
