import { existsSync } from "node:fs";
import { rm } from "node:fs/promises";
import { join, resolve } from "node:path";
import { CerlError } from "../common/errors.js";
import { JsonlLog } from "../common/jsonl-log.js";
import { lockOutputDirectory } from "../common/output-directory.js";
import { SINGLE_PROCESS } from "../common/process-group.js";
import type { ExecutionContext } from "../common/progress.js";
import { deriveSeed } from "../common/random.js";
import { writeProblems } from "../data/write.js";
import { Engine } from "../engine/engine.js";
import { openModel } from "../models/open.js";
import type { ModelSource } from "../models/types.js";
import { type OptionsInput, parseOptions } from "../options/parse.js";
import { type PrepareOptions, prepareOptions } from "../options/prepare.js";
import { hasCustomReward, openGrader } from "../rewards/grader.js";
import type { DemonstrationRound, Problem, RewardFunction } from "../rewards/types.js";
import { mapInOrder, mapInOrderOnRanks } from "../rollout/in-order.js";
import { encodePrompt, getThinkTagIds } from "../rollout/prompt.js";
import { RoundSampler } from "../rollout/sampler.js";
import { applySystemPrompt, createRoundSettings, getTokenLimits } from "../rollout/settings.js";
import { type Corpus, readCorpus } from "./corpus.js";
import { checkLimits, type PrepareResult } from "./result.js";
import { sampleScaffoldRounds } from "./scaffold.js";
import {
  formatDropCounts,
  type PrepareSummary,
  type RoundSource,
  summarizeResults,
} from "./summary.js";
import { convertTraceToRounds } from "./traces.js";

type PrepareContext = ExecutionContext & { rewardFunction?: RewardFunction };

/** Problems per rank. Fills a decode batch; bounds progress latency and work lost on abort. */
const BATCH_SIZE = 128;
/** Options that may differ when an interrupted call is resumed. */
const MUTABLE_OPTIONS = [
  "data",
  "output",
  "device",
  "threads",
  "memory_gb",
  "kernel_variants",
  "reward_concurrency",
];

function chooseSource(options: PrepareOptions, model: ModelSource, corpus: Corpus): RoundSource {
  const source = options.source === "auto" ? corpus.source : options.source;
  if (source !== "scaffold" || getThinkTagIds(model)) return source;
  throw new CerlError(
    `The scaffold requires a model with <think> tags, and ${model.name} has none. ` +
      "Provide solutions or reasoning traces, and specify their column with --solution-column.",
  );
}

/** Yields the result of each problem from `startIndex` on, in order. */
async function* generateRounds(
  source: RoundSource,
  model: ModelSource,
  corpus: Corpus,
  startIndex: number,
  options: PrepareOptions,
  executionContext: PrepareContext,
): AsyncGenerator<PrepareResult> {
  // The limits apply to the model after SFT, which has think tags even if `model` has none.
  const roundOptions = { ...options, ...getTokenLimits(model, options), scaffold: "on" as const };
  const settings = await createRoundSettings(model, roundOptions, "always");
  const { ranks = SINGLE_PROCESS, signal, rewardFunction } = executionContext;
  const batches = corpus.readBatches(startIndex, BATCH_SIZE * ranks.worldSize);
  if (source === "solutions") {
    const checkRounds = async ({ rounds }: Problem): Promise<PrepareResult> =>
      rounds ? checkLimits(model, settings, rounds) : { dropped: "no_source" };
    for await (const batch of batches) yield* mapInOrder(batch, checkRounds);
    return;
  }

  // Encode all prompts first, so that an invalid one throws before any sampling.
  const promptIterator = mapInOrder(corpus.questions, (problem) => encodePrompt(model, problem));
  const prompts = await Array.fromAsync(promptIterator);
  const graderOptions = { ...options, rewardFunction };
  await using grader = await openGrader(graderOptions, signal);
  await using engine = await Engine.open(model, options, {}, executionContext);
  const sampleRounds = async (problem: Problem, index: number): Promise<PrepareResult> => {
    const sampler = new RoundSampler(engine, settings, prompts[index], { priority: index, signal });
    const seed = deriveSeed(options.seed, "prepare", index);
    const isGradable = hasCustomReward(graderOptions) || problem.answer !== undefined;
    if (source === "traces") {
      return convertTraceToRounds(sampler, isGradable ? grader : undefined, problem, seed);
    }
    if (!isGradable && !problem.environment?.score) return { dropped: "no_answer" };
    return sampleScaffoldRounds(sampler, grader, problem, seed, options.num_attempts);
  };
  let offset = startIndex;
  for await (const batch of batches) {
    const sampleItem = (problem: Problem, index: number) => sampleRounds(problem, offset + index);
    yield* mapInOrderOnRanks(ranks, batch, sampleItem, BATCH_SIZE);
    offset += batch.length;
  }
}

/** Builds a round of the long-answer baseline, whose state repeats the thought. */
function prependThought(round: DemonstrationRound): DemonstrationRound {
  return { ...round, state: `${round.thought}\n${round.state}`.trim() };
}

function readResults(log: JsonlLog | undefined): AsyncIterable<PrepareResult> | PrepareResult[] {
  return (log?.readRecords() as AsyncIterable<PrepareResult> | undefined) ?? [];
}

async function* readPrepared(
  { questions }: Corpus,
  log: JsonlLog | undefined,
  mapRound = (round: DemonstrationRound) => round,
): AsyncGenerator<Problem> {
  let index = 0;
  for await (const result of readResults(log)) {
    const question = questions[index++];
    if ("rounds" in result) yield { ...question, rounds: result.rounds.map(mapRound) };
  }
}

function checkOutputs({ output, output_long }: PrepareOptions, isResuming: boolean): void {
  if (output_long && resolve(output_long) === resolve(output)) {
    throw new CerlError("output and output_long must be different files.");
  }
  const existingPath = [output, output_long].find((path) => path && existsSync(path));
  if (!existingPath || isResuming) return;
  throw new CerlError(`Output file ${existingPath} exists. Remove it, or specify another path.`);
}

/** Writes cold-start rounds for SFT and replay. Calling it again resumes an interrupted call. */
export async function prepare(
  rawOptions: OptionsInput<typeof prepareOptions>,
  executionContext: PrepareContext = {},
): Promise<PrepareSummary> {
  const options = parseOptions(prepareOptions, rawOptions);
  const workDirectory = `${options.output}.work`;
  const { ranks = SINGLE_PROCESS } = executionContext;
  await ranks.runOnMainProcess(() => checkOutputs(options, existsSync(workDirectory)));
  const corpus = await ranks.runMainProcessFirst(() => readCorpus(options, executionContext));
  const openBaseModel = () => openModel(options.model, executionContext);
  const model = applySystemPrompt(await ranks.runMainProcessFirst(openBaseModel), options);
  const source = chooseSource(options, model, corpus);

  const fingerprints = { data: corpus.fingerprint };
  const identity = { kind: "prepare", options, exemptOptions: MUTABLE_OPTIONS, fingerprints };
  await ranks.assertEqualAcrossRanks(fingerprints);
  await using lock = ranks.isMainProcess
    ? await lockOutputDirectory(workDirectory, identity, executionContext)
    : undefined;
  await using log = lock && (await JsonlLog.open(join(lock.directory, "outcomes.jsonl")));
  const summarizeLog = () => summarizeResults(options.output, source, readResults(log));
  let { problems: completedCount } = await ranks.runOnMainProcess(summarizeLog);
  const total = corpus.questions.length;
  const results = generateRounds(source, model, corpus, completedCount, options, executionContext);
  for await (const result of results) {
    log?.append([result]);
    executionContext.onProgress?.({ stage: "prepare", done: ++completedCount, total });
    executionContext.signal?.throwIfAborted();
  }

  const summary = await ranks.runOnMainProcess(summarizeLog);
  await ranks.runOnMainProcess(async () => {
    const { output, output_long } = options;
    if (summary.kept > 0) {
      if (output_long) await writeProblems(output_long, readPrepared(corpus, log, prependThought));
      await writeProblems(output, readPrepared(corpus, log));
    }
    await rm(workDirectory, { recursive: true });
  });
  if (summary.kept > 0) return summary;
  const reasons = formatDropCounts(summary).join("\n");
  throw new CerlError(`All problems of ${options.data} were dropped.\n${reasons}`);
}
