import { DROP_REASONS, type DropReason, type PrepareResult } from "./result.js";

export type RoundSource = "solutions" | "traces" | "scaffold";

export interface PrepareSummary {
  output: string;
  source: RoundSource;
  problems: number;
  kept: number;
  /** Number of `kept` problems with one round, which erasure does not affect. */
  single_round: number;
  dropped: Partial<Record<DropReason, number>>;
  /** Means: rounds per kept problem, tokens per thought and tokens per state. */
  rounds: number;
  thought_tokens: number;
  state_tokens: number;
}

export async function summarizeResults(
  output: string,
  source: RoundSource,
  results: AsyncIterable<PrepareResult> | Iterable<PrepareResult>,
): Promise<PrepareSummary> {
  const dropped: PrepareSummary["dropped"] = {};
  const counts = { problems: 0, kept: 0, single_round: 0 };
  const sums = { rounds: 0, thoughtTokens: 0, stateTokens: 0 };
  for await (const result of results) {
    counts.problems++;
    if ("dropped" in result) {
      dropped[result.dropped] = (dropped[result.dropped] ?? 0) + 1;
      continue;
    }
    counts.kept++;
    if (result.rounds.length === 1) counts.single_round++;
    sums.rounds += result.rounds.length;
    sums.thoughtTokens += result.thoughtTokens;
    sums.stateTokens += result.stateTokens;
  }
  return {
    output,
    source,
    ...counts,
    dropped,
    rounds: sums.rounds / counts.kept,
    thought_tokens: sums.thoughtTokens / sums.rounds,
    state_tokens: sums.stateTokens / sums.rounds,
  };
}

export function formatDropCounts({ dropped }: PrepareSummary): string[] {
  const counts = Object.entries(dropped) as [DropReason, number][];
  return counts.map(([reason, count]) => `Dropped ${count}: ${DROP_REASONS[reason]}.`);
}

export function formatSummary(summary: PrepareSummary): string {
  const { kept, problems, source, output, rounds, thought_tokens, state_tokens } = summary;
  return [
    `Wrote ${kept} of ${problems} problems to ${output} (source: ${source}).`,
    `Mean: ${rounds.toFixed(1)} rounds, ${thought_tokens.toFixed(0)} tokens per thought, ` +
      `${state_tokens.toFixed(0)} per state. Single-round problems: ${summary.single_round}.`,
    ...formatDropCounts(summary),
  ].join("\n");
}
