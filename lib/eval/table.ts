import type { Evaluation } from "./evaluation.js";
import type { AuditName, Estimate, MetricName } from "./metrics.js";
import { PATHS } from "./sample.js";

/** A formatted value and its optional confidence interval. */
export interface Cell {
  text: string;
  interval?: string;
}

export interface Section {
  title: string;
  /** Whether the summary table includes this section. */
  isMain: boolean;
  /** Each row has one cell per evaluation. */
  rows: { label: string; cells: Cell[] }[];
}

type RowSpec = readonly [label: string, formatCell: (evaluation: Evaluation) => Cell];

const RATE_DIGIT_COUNT = 3;
const TOKEN_DIGIT_COUNT = 1;
const CONTINUED_TITLE = "Continued samples only";

function formatEstimate({ value, low, high }: Estimate, digitCount: number): Cell {
  if (value === null) return { text: "n/a" };
  const formatNumber = (bound: number): string =>
    bound.toFixed(digitCount).replace(/^-(?=[0.]+$)/, "");
  if (low === null || high === null) return { text: formatNumber(value) };
  return { text: formatNumber(value), interval: `[${formatNumber(low)}, ${formatNumber(high)}]` };
}

function defineMetricRow(label: string, name: MetricName | AuditName): RowSpec {
  const digitCount = name.includes("tokens") ? TOKEN_DIGIT_COUNT : RATE_DIGIT_COUNT;
  return [label, (evaluation) => formatEstimate(evaluation[name], digitCount)];
}

type PathMetric = "later_thought_tokens" | "later_state_tokens" | "unfinished" | "malformed";

function definePathRows(label: string, name: PathMetric): RowSpec[] {
  return PATHS.map((path) => defineMetricRow(`${label}, ${path}`, `${name}_${path}`));
}

function defineContinuedRow(label: string, name: MetricName): RowSpec {
  return [label, (evaluation) => formatEstimate(evaluation.continued[name], RATE_DIGIT_COUNT)];
}

function defineCountRow(label: string, name: keyof Evaluation["counts"]): RowSpec {
  return [label, ({ counts }) => ({ text: String(counts[name]) })];
}

/** A low ASG is inconclusive by itself, so the main sections also show MSG and token counts. */
const SECTIONS: readonly { title: string; isMain: boolean; lines: readonly RowSpec[] }[] = [
  {
    title: "Accuracy",
    isMain: true,
    lines: [
      defineMetricRow("Full path", "acc_full"),
      defineMetricRow("Erased path", "acc_erased"),
      defineMetricRow("Skip path", "acc_skip"),
    ],
  },
  {
    title: "Dependence on the thought",
    isMain: true,
    lines: [
      defineMetricRow("ASG: full - erased", "asg"),
      defineMetricRow("MSG: erased - skip", "msg"),
      defineMetricRow("HTDR: right only with it", "htdr"),
      defineMetricRow("Purification: only without", "purification"),
      defineMetricRow("ESR: erased, given full", "esr"),
      defineMetricRow("AIS: erased / full", "ais"),
      defineMetricRow("Finished at the branch", "finished_at_branch"),
      ["Sufficiency", ({ verdict }) => ({ text: verdict })],
    ],
  },
  {
    title: "Tokens",
    isMain: true,
    lines: [
      defineMetricRow("Thought", "thought_tokens"),
      defineMetricRow("State", "state_tokens"),
      ...definePathRows("Later thoughts", "later_thought_tokens"),
    ],
  },
  {
    title: "Audits",
    isMain: false,
    lines: [
      defineMetricRow("HTDR, independent paths", "htdr_independent"),
      defineMetricRow("HTDR noise floor", "htdr_noise_floor"),
      defineMetricRow("Accuracy, swapped state", "acc_swapped"),
      defineMetricRow("State copied from thought", "state_overlap"),
      ...definePathRows("Later state tokens", "later_state_tokens"),
      ...definePathRows("Unfinished", "unfinished"),
      ...definePathRows("Malformed", "malformed"),
    ],
  },
  {
    title: CONTINUED_TITLE,
    isMain: false,
    lines: [
      defineContinuedRow("Full path", "acc_full"),
      defineContinuedRow("Erased path", "acc_erased"),
      defineContinuedRow("Skip path", "acc_skip"),
      defineContinuedRow("ASG", "asg"),
      defineContinuedRow("MSG", "msg"),
      defineContinuedRow("HTDR", "htdr"),
    ],
  },
  {
    title: "Counts",
    isMain: false,
    lines: [
      defineCountRow("Problems", "problems"),
      defineCountRow("Samples", "samples"),
      defineCountRow("Excluded: context overflow", "outgrew_context"),
      defineCountRow("Excluded: unscored", "unscored"),
    ],
  },
];

/** Creates the table shared by the terminal output and the HTML report. */
export function createTable(evaluations: readonly Evaluation[]): Section[] {
  return SECTIONS.map(({ title, isMain, lines }) => ({
    title,
    isMain,
    rows: lines.map(([label, formatCell]) => ({ label, cells: evaluations.map(formatCell) })),
  }));
}

const INDENT = "  ";

export function alignColumns(lines: readonly (readonly string[])[]): string[] {
  const widths = lines[0].map((_, i) => Math.max(...lines.map((line) => line[i]?.length ?? 0)));
  const padCell = (text: string, index: number): string =>
    index === 0 ? text.padEnd(widths[index]) : text.padStart(widths[index]);
  return lines.map((line) => line.map(padCell).join("  ").trimEnd());
}

function formatFullTable(evaluation: Evaluation): string {
  const { verdict, verdict_reason, branch_round, counts } = evaluation;
  const sections = createTable([evaluation]).filter(
    // This section duplicates the main metrics if every sample continued.
    ({ title }) => title !== CONTINUED_TITLE || counts.continued < counts.pairs,
  );
  const lines = sections.flatMap(({ title, rows }, index) => [
    index === 0 ? [title, "", "95% interval"] : [title],
    ...rows.map(({ label, cells: [cell] }) => [INDENT + label, cell.text, cell.interval ?? ""]),
  ]);
  const conclusion = `Sufficiency at round ${branch_round}: ${verdict} (${verdict_reason}).`;
  return [...alignColumns(lines), "", conclusion].join("\n");
}

/** Formats all metrics of one evaluation, or the main metrics of several in labeled columns. */
export function formatEvaluations(
  evaluations: readonly { label: string; evaluation: Evaluation }[],
): string {
  if (evaluations.length === 1) return formatFullTable(evaluations[0].evaluation);
  const sections = createTable(evaluations.map(({ evaluation }) => evaluation));
  const lines = sections
    .filter(({ isMain }) => isMain)
    .flatMap(({ title, rows }) => [
      [title],
      ...rows.map(({ label, cells }) => [INDENT + label, ...cells.map(({ text }) => text)]),
    ]);
  return alignColumns([["", ...evaluations.map(({ label }) => label)], ...lines]).join("\n");
}
