import { text } from "node:stream/consumers";
import { html } from "hono/html";
import type { ErasurePolicy } from "../options/bench.js";
import { renderPage } from "../report/html.js";
import type { Sweep } from "../report/page-data.js";
import type { Dimension, ErasureBenchmark, ErasureCase, PolicyResult } from "./erasure-case.js";
import { createPolicyTable, describeCase, describeSetup, MEBIBYTE } from "./tables.js";

const POLICIES: Record<ErasurePolicy, { color: string; description: string }> = {
  keep: { color: "var(--full)", description: "thoughts stay in the context" },
  exact: {
    color: "var(--erased)",
    description: "the thought is freed and its state prefilled again",
  },
  reprefill: { color: "#d9a21b", description: "the entire erased context is prefilled again" },
  stale: {
    color: "#e8604c",
    description: "the state keeps its old keys and values, which is inexact",
  },
};

const DIMENSION_LABELS: Record<Dimension, string> = {
  prompt_tokens: "prompt tokens",
  thought_tokens: "thought tokens",
  state_tokens: "state tokens",
  rounds: "rounds",
  batch: "batch",
};

const METRICS: Record<string, (result: PolicyResult) => number> = {
  "Milliseconds per erasure": (result) => 1000 * result.erasure_seconds,
  "Tokens per second": (result) => result.tokens_per_second,
  "Tokens recomputed": (result) => result.recomputed_tokens,
  "Peak KV memory, MiB": (result) => result.peak_kv_bytes / MEBIBYTE,
  "Mean error in log-probabilities": (result) => result.logprob_error,
};

function renderSweep(cases: readonly ErasureCase[], dimension: Dimension) {
  const swept = cases.filter(({ varies }) => varies === null || varies === dimension);
  const series = cases[0].policies.map(({ policy }) => ({
    label: policy,
    color: POLICIES[policy].color,
  }));
  const charts = Object.entries(METRICS).map(([title, getValue]) => {
    const points = swept.flatMap((erasureCase) =>
      erasureCase.policies.map((result) => ({
        label: result.policy,
        size: erasureCase[dimension],
        value: getValue(result),
      })),
    );
    const sweep: Sweep = { title, size: DIMENSION_LABELS[dimension], series, points };
    return html`<div data-sweep="${JSON.stringify(sweep)}"></div>`;
  });
  return html`<section><h2>By ${DIMENSION_LABELS[dimension]}</h2><div class="grid">${charts}</div></section>`;
}

function renderCase(erasureCase: ErasureCase) {
  const [columnTitles, ...rows] = createPolicyTable(erasureCase);
  const renderRow = ([policy, ...cells]: string[]) =>
    html`<tr><th scope="row">${policy}</th>${cells.map((cell) => html`<td>${cell}</td>`)}</tr>`;
  return html`<tbody>
    <tr class="group">
      <th scope="rowgroup" colspan="${columnTitles.length}">${describeCase(erasureCase)}</th>
    </tr>
    ${rows.map(renderRow)}
  </tbody>`;
}

/** A self-contained HTML page: one row of plots per swept dimension, and the table. */
export function renderErasurePage(benchmark: ErasureBenchmark): Promise<string> {
  const { cases } = benchmark;
  const swept = new Set(cases.flatMap(({ varies }) => varies ?? []));
  const dimensions: Dimension[] = swept.size > 0 ? [...swept] : ["thought_tokens"];
  const [columnTitles] = createPolicyTable(cases[0]);
  const mainHtml = html`${dimensions.map((dimension) => renderSweep(cases, dimension))}
    <section>
      <h2>All cases</h2>
      <div class="card scroll" tabindex="0"><table>
        <thead><tr>${columnTitles.map((title) => html`<th scope="col">${title}</th>`)}</tr></thead>
        ${cases.map(renderCase)}
      </table></div>
    </section>`;
  const notes = [
    `${describeCase(cases[0])}, unless a plot varies it.`,
    ...cases[0].policies.map(({ policy }) => `${policy}: ${POLICIES[policy].description}.`),
  ];
  const report = { title: describeSetup(benchmark), notes, columns: [] };
  return text(renderPage(report, "What erasure costs", mainHtml));
}
