import type { ExecutionContext } from "../common/progress.js";
import { type GradedRow, gradeFile } from "../eval/grade-file.js";
import { gradeFileOptions } from "../options/data.js";
import { type OptionsInput, parseOptions } from "../options/parse.js";
import type { RewardFunction } from "../rewards/types.js";

/** Grades a file of completions. Returns one result per row, in order. */
export async function grade(
  rawOptions: OptionsInput<typeof gradeFileOptions>,
  executionContext: ExecutionContext & { rewardFunction?: RewardFunction } = {},
): Promise<GradedRow[]> {
  const options = parseOptions(gradeFileOptions, rawOptions);
  const { rewardFunction } = executionContext;
  return gradeFile({ ...options, rewardFunction }, executionContext);
}
