import { join } from "node:path";
import type { ArmName } from "../options/compare.js";
import type { evalOptions } from "../options/eval.js";
import type { OptionsInput } from "../options/parse.js";
import type { TrainOptionsInput } from "../options/train.js";

/** A run's options, except `model` and `output_dir`. */
export type Recipe = Omit<TrainOptionsInput, "model" | "output_dir">;

/** The stages of a comparison after data preparation. */
export interface ComparisonPlan {
  directory: string;
  title: string;
  /** Caveats for the report. */
  notes: string[];
  /** The warm start's base model. */
  model: string;
  arms: ArmName[];
  recipes: Record<ArmName, Recipe>;
  evaluation: Omit<OptionsInput<typeof evalOptions>, "model" | "output_dir">;
  /** The number of arms that train concurrently. */
  concurrency: number;
}

export const ARMS: Record<ArmName, { label: string; directory: string }> = {
  warm_start: { label: "Warm start", directory: "warm-start-run" },
  long_sft: { label: "Long SFT", directory: "long-sft" },
  grpo: { label: "GRPO", directory: "grpo" },
  grpo_erased: { label: "GRPO erased", directory: "grpo-erased" },
  cerl: { label: "CERL", directory: "cerl" },
  paper: { label: "CERL paper", directory: "paper" },
};

export const WARM_START = "warm-start";
export const COLD_START_FILE = "cold-start.jsonl";
export const LONG_ANSWER_FILE = "long-answers.jsonl";

/** Parses comma-separated arm names, and returns them in `ARMS` order. */
export function parseArms(armList: string): ArmName[] {
  const names = armList.split(",").map((name) => name.trim());
  return (Object.keys(ARMS) as ArmName[]).filter((name) => names.includes(name));
}

export function getRunOptions(plan: ComparisonPlan, arm: ArmName): TrainOptionsInput {
  const model = arm === "warm_start" ? plan.model : join(plan.directory, WARM_START);
  return { ...plan.recipes[arm], model, output_dir: join(plan.directory, ARMS[arm].directory) };
}

/** Derives the RL arms from CERL's recipe. The baselines are rewarded for correctness alone. */
export function createRlRecipes(
  cerl: Recipe,
): Omit<ComparisonPlan["recipes"], "warm_start" | "long_sft"> {
  const { preset, num_generations, length_penalty, failure_penalty, replay_data, ...common } = cerl;
  const { num_states, num_continuations, max_branch_round, ...ungroupedOptions } = common;
  const { reward_rule, postponement_reference, replay_size, ...baselineRecipe } = ungroupedOptions;
  return {
    cerl: { ...cerl, method: "cerl" },
    paper: { ...baselineRecipe, method: "cerl", preset: "paper" },
    grpo: { ...baselineRecipe, method: "grpo", erase: "none" },
    grpo_erased: { ...baselineRecipe, method: "grpo", erase: "exact" },
  };
}
