import { formatEvaluations } from "../eval/table.js";
import type { ArmName } from "../options/compare.js";
import { ARMS } from "./plan.js";
import type { Comparison } from "./stages.js";

export function formatComparison({ arms, notes, report }: Comparison): string {
  const columns = Object.entries(arms).map(([arm, evaluation]) => ({
    label: ARMS[arm as ArmName].label,
    evaluation,
  }));
  const lines = notes.map((note) => `- ${note}`);
  const footer = `Intervals and samples: ${report}`;
  return [formatEvaluations(columns), "", ...lines, "", footer].join("\n");
}
