import { alignColumns } from "../eval/table.js";
import type { RuntimeInfo } from "./benchmark-model.js";
import type { ErasureBenchmark, ErasureCase, PolicyResult } from "./erasure-case.js";
import type { Benchmark, Measurement } from "./measurement.js";
import type { StepBenchmark, StepTime } from "./step.js";

export const MEBIBYTE = 2 ** 20;
const GIGA = 1e9;

const formatNumber = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 }).format;
const formatInteger = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 }).format;

function formatPercent(fraction: number): string {
  return `${(100 * fraction).toFixed(1)}%`;
}

type Column<Row> = [title: string, cell: (row: Row) => string];

function createTable<Row>(columns: readonly Column<Row>[], rows: readonly Row[]): string[][] {
  return [
    columns.map(([title]) => title),
    ...rows.map((row) => columns.map(([, formatCell]) => formatCell(row))),
  ];
}

export function describeSetup({ model, device, device_name, dtype, threads }: RuntimeInfo): string {
  const cores = device === "cpu" ? `, ${threads} ${threads === 1 ? "thread" : "threads"}` : "";
  return `${model} in ${dtype} on ${device_name}${cores}`;
}

const THROUGHPUT_COLUMNS: Column<Measurement>[] = [
  ["", (row) => row.name],
  ["tokens", (row) => formatInteger(row.tokens)],
  ["seconds", (row) => formatNumber(row.seconds)],
  ["tokens/s", (row) => formatNumber(row.tokens_per_second)],
  ["of limit", (row) => formatPercent(row.share_of_limit)],
  ["peak MiB", (row) => formatInteger(row.peak_bytes / MEBIBYTE)],
  ["pool MiB", (row) => formatNumber(row.pool_bytes / MEBIBYTE)],
];

export function formatRates(benchmark: Benchmark<object>): string {
  const { bytes_per_second: bytesPerSecond, flops_per_second: flops } = benchmark.limits;
  const sizes = Object.entries(benchmark.sizes).map(([name, size]) => `${name} ${size}`);
  return [
    describeSetup(benchmark),
    `Limits: ${formatNumber(bytesPerSecond / GIGA)} GB/s, ${formatNumber(flops / GIGA)} GFLOP/s`,
    `Sizes: ${sizes.join(", ")}`,
    "",
    ...alignColumns(createTable(THROUGHPUT_COLUMNS, benchmark.results)),
  ].join("\n");
}

export function formatStep(benchmark: StepBenchmark): string {
  const { results } = benchmark;
  const phases = Object.keys(results[0].time) as (keyof StepTime)[];
  const lines = [
    ["seconds in", ...results.flatMap(({ name }) => [name, ""])],
    ...phases.map((phase) => [
      phase === "typescript" ? "TypeScript" : phase,
      ...results.flatMap(({ time, seconds }) => [
        time[phase].toFixed(3),
        formatPercent(time[phase] / seconds),
      ]),
    ]),
  ];
  return [formatRates(benchmark), "", ...alignColumns(lines)].join("\n");
}

const POLICY_COLUMNS: Column<PolicyResult>[] = [
  ["policy", (row) => row.policy],
  ["erasure ms", (row) => formatNumber(1000 * row.erasure_seconds)],
  ["/ prefill", (row) => row.erasure_over_prefill?.toFixed(2) ?? ""],
  ["tokens/s", (row) => formatNumber(row.tokens_per_second)],
  ["recomputed", (row) => formatInteger(row.recomputed_tokens)],
  ["peak KV MiB", (row) => formatNumber(row.peak_kv_bytes / MEBIBYTE)],
  ["logprob error", (row) => row.logprob_error.toExponential(1)],
];

export function describeCase(sizes: ErasureCase): string {
  const { prompt_tokens, thought_tokens, state_tokens, rounds, batch } = sizes;
  return (
    `Prompt ${prompt_tokens}, ${rounds} rounds of thought ${thought_tokens} + ` +
    `state ${state_tokens}, batch ${batch}`
  );
}

export function createPolicyTable({ policies }: ErasureCase): string[][] {
  return createTable(POLICY_COLUMNS, policies);
}

export function formatErasure(benchmark: ErasureBenchmark): string {
  const tables = benchmark.cases.flatMap((erasureCase) => [
    "",
    describeCase(erasureCase),
    ...alignColumns(createPolicyTable(erasureCase)),
  ]);
  return [describeSetup(benchmark), ...tables].join("\n");
}
