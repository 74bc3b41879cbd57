import { existsSync } from "node:fs";
import { join } from "node:path";
import { CerlError } from "../common/errors.js";
import { fingerprintRows } from "../common/fingerprint.js";
import { lockOutputDirectory } from "../common/output-directory.js";
import { SINGLE_PROCESS } from "../common/process-group.js";
import { suppressWarnings } from "../common/progress.js";
import { getTestSource, hasTestSplit, loadProblems, streamProblems } from "../data/load.js";
import { openModel } from "../models/open.js";
import { compareOptions } from "../options/compare.js";
import { dataOptions, rewardOptions } from "../options/data.js";
import { deviceOptions, offloadOptions, seedOptions } from "../options/engine.js";
import { checkBranchRound, protocolOptions } from "../options/eval.js";
import { loraOptions } from "../options/lora.js";
import {
  type OptionsInput,
  type ParsedOptions,
  parseOptions,
  pickOptions,
} from "../options/parse.js";
import { prepareOptions } from "../options/prepare.js";
import { roundOptions, samplingOptions } from "../options/rollout.js";
import { parseTrainOptions, trainOptions } from "../options/train.js";
import { prepare } from "../prepare/prepare.js";
import { formatSummary } from "../prepare/summary.js";
import { hasCustomReward, openGrader } from "../rewards/grader.js";
import { getTokenLimits, type TokenLimits } from "../rollout/settings.js";
import { checkRunAfterSft } from "../train/dry-run.js";
import {
  COLD_START_FILE,
  type ComparisonPlan,
  createRlRecipes,
  getRunOptions,
  LONG_ANSWER_FILE,
  parseArms,
  type Recipe,
  WARM_START,
} from "./plan.js";
import { type CompareContext, type Comparison, runComparison } from "./stages.js";

type Options = ParsedOptions<typeof compareOptions>;

const DEFAULT_HOLDOUT_FRACTION = 0.1;
const SFT_WARMUP_STEPS = 10;

/**
 * The cold-start data and the warm start are created once, so their options are immutable. Every
 * other stage validates its options itself.
 */
function listMutableOptions(options: Options): string[] {
  const { reward_concurrency, ...coldStart } = prepareOptions;
  const immutableKeys = Object.keys(coldStart).filter((key) => !(key in deviceOptions));
  if (existsSync(join(options.output_dir, WARM_START))) immutableKeys.push("sft_steps");
  return Object.keys(compareOptions).filter((key) => !immutableKeys.includes(key));
}

async function checkTestSet(
  options: Options,
  plan: ComparisonPlan,
  executionContext: CompareContext,
): Promise<void> {
  const requiredField = hasCustomReward({ ...options, ...executionContext }) ? "prompt" : "answer";
  const source = { ...options, ...plan.evaluation } as Options;
  const quietContext = suppressWarnings(executionContext);
  const [testProblem] = await loadProblems(source, requiredField, quietContext);
  if (options.eval_data) return;
  const [trainProblem] = await loadProblems({ ...options, limit: 1 }, requiredField, quietContext);
  if (testProblem.sourceLocation !== trainProblem.sourceLocation) return;
  throw new CerlError(
    `The training and test sets overlap, for example at ${testProblem.sourceLocation}. ` +
      "Omit split and eval_split, or pass a separate test set with --eval-data.",
  );
}

function createEvalOptions(options: Options): ComparisonPlan["evaluation"] {
  const fields = { ...dataOptions, ...rewardOptions, ...protocolOptions, ...samplingOptions };
  return {
    ...pickOptions({ ...fields, ...deviceOptions, ...seedOptions }, options),
    ...getTestSource(options),
  };
}

/** Forwards only the options in `rawOptions`, so that each method keeps its defaults. */
function createPlan(
  rawOptions: object,
  options: Options,
  tokenLimits: TokenLimits,
): ComparisonPlan {
  const { output_dir: directory, data, holdout, save_total_limit } = options;
  const coldStart = join(directory, COLD_START_FILE);
  const sftRecipe: Recipe = {
    ...pickOptions({ ...deviceOptions, ...seedOptions, ...roundOptions }, rawOptions),
    ...pickOptions({ ...loraOptions, ...offloadOptions }, rawOptions),
    method: "sft",
    data: coldStart,
    max_steps: options.sft_steps,
    batch_size: options.sft_batch_size ?? options.batch_size,
    learning_rate: options.sft_learning_rate,
    warmup_steps: SFT_WARMUP_STEPS,
    system_prompt: options.system_prompt,
    save_steps: options.save_steps,
    save_minutes: options.save_minutes,
    save_total_limit,
  };
  const longSftRecipe: Recipe = {
    ...sftRecipe,
    data: join(directory, LONG_ANSWER_FILE),
    max_steps: options.long_sft_steps ?? options.sft_steps,
    max_state_tokens: tokenLimits.max_thought_tokens + tokenLimits.max_state_tokens + 1,
  };
  // Training accepts eval_data only together with eval_steps.
  const eval_data = options.eval_steps ? options.eval_data : undefined;
  // max_steps together with max_sampled_tokens would end the arms at unequal token counts.
  const max_steps = options.max_sampled_tokens ? undefined : options.max_steps;
  const resolvedOptions = { data, holdout, eval_data, max_steps, save_total_limit };
  const cerlRecipe = { ...pickOptions(trainOptions, rawOptions), ...resolvedOptions };
  return {
    directory,
    title: `${options.model} on ${data}`,
    notes: [
      ...(options.note ? [options.note] : []),
      "Every arm starts from the warm start, and the RL arms sample equal numbers of tokens.",
      "A small ASG alone proves nothing: read it beside both accuracies, MSG and the lengths.",
    ],
    model: options.model,
    arms: parseArms(options.arms),
    recipes: {
      warm_start: sftRecipe,
      long_sft: longSftRecipe,
      ...createRlRecipes({ ...cerlRecipe, replay_data: coldStart }),
    },
    evaluation: createEvalOptions(options),
    concurrency: 1,
  };
}

/** Runs the cold start, CERL, its baselines and their evaluations, and writes a report. */
export async function compare(
  rawOptions: OptionsInput<typeof compareOptions>,
  executionContext: CompareContext = {},
): Promise<Comparison> {
  const options = parseOptions(compareOptions, rawOptions);
  const { ranks = SINGLE_PROCESS, rewardFunction } = executionContext;
  const quietContext = suppressWarnings(executionContext);
  const hasTestSet = options.eval_data || options.eval_split || options.holdout;
  if (
    !hasTestSet &&
    !(await ranks.runOnMainProcess(() => hasTestSplit(options, executionContext)))
  ) {
    options.holdout = DEFAULT_HOLDOUT_FRACTION;
    executionContext.onNotice?.(`${options.data} has no test split, so a tenth of it is held out.`);
  }
  const model = await ranks.runMainProcessFirst(() => openModel(options.model, executionContext));
  const tokenLimits = getTokenLimits(model, options);
  const plan = createPlan(rawOptions, options, tokenLimits);

  // Validate the options of later stages before the warm start, which may take hours.
  checkBranchRound(tokenLimits.max_rounds, options.branch_round);
  const grader = await openGrader({ ...options, rewardFunction });
  await grader.close();
  for (const arm of plan.arms) parseTrainOptions(getRunOptions(plan, arm));
  if (ranks.isMainProcess) await checkTestSet(options, plan, executionContext);

  const exemptOptions = listMutableOptions(options);
  const acquireLock = async (): Promise<AsyncDisposable> => {
    const problems = streamProblems(options, "prompt", quietContext);
    const fingerprints = { data: await fingerprintRows(problems) };
    const identity = { kind: "compare", options, exemptOptions, fingerprints };
    return lockOutputDirectory(plan.directory, identity, executionContext);
  };
  await using _lock = ranks.isMainProcess ? await acquireLock() : undefined;
  const output = join(plan.directory, COLD_START_FILE);
  if (!(await ranks.runOnMainProcess(() => existsSync(output)))) {
    const files = { output, output_long: join(plan.directory, LONG_ANSWER_FILE) };
    const coldStartOptions = pickOptions(prepareOptions, options);
    const inputs = { model: options.model, data: options.data };
    const summary = await prepare({ ...coldStartOptions, ...inputs, ...files }, executionContext);
    executionContext.onNotice?.(formatSummary(summary));
  }
  if (!(await ranks.runOnMainProcess(() => existsSync(join(plan.directory, WARM_START))))) {
    for (const arm of plan.arms.filter((name) => name !== "warm_start")) {
      await checkRunAfterSft({ ...getRunOptions(plan, arm), model: plan.model }, quietContext);
    }
  }
  return await runComparison(plan, executionContext);
}
