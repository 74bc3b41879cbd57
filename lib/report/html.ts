import { createHash } from "node:crypto";
import { readFile } from "node:fs/promises";
import { html, raw } from "hono/html";
import { version } from "../common/version.js";
import type { Evaluation } from "../eval/evaluation.js";
import { type Cell, createTable, type Section } from "../eval/table.js";
import { DATA_ID, getChunkId, type ReportColumn } from "./page-data.js";

/** The prefix of every report. It identifies files that are safe to overwrite. */
export const REPORT_PREFIX = '<!doctype html>\n<html lang="en" data-generator="cerl">\n';

export interface ColumnInput {
  column: ReportColumn;
  evaluation?: (Evaluation & { step?: number }) | undefined;
  chunks: string[];
}

export interface Report {
  title: string;
  notes: readonly string[];
  columns: readonly ColumnInput[];
}

type Markup = ReturnType<typeof html>;
type EvaluatedColumn = { label: string; evaluation: NonNullable<ColumnInput["evaluation"]> };

const VERDICTS: readonly string[] = ["holds", "fails", "undecided"];

function renderCell({ text, interval }: Cell): Markup {
  if (VERDICTS.includes(text)) return html`<td><span class="badge ${text}">${text}</span></td>`;
  return html`<td>${text} <span class="interval">${interval}</span></td>`;
}

function renderTable(sections: readonly Section[], columns: readonly EvaluatedColumn[]): Markup {
  const headings = columns.map(
    ({ label, evaluation: { step } }) =>
      html`<th scope="col">${label}${step === undefined ? "" : `, step ${step}`}</th>`,
  );
  const bodies = sections.map(
    ({ title, rows }) => html`<tbody>
      <tr class="group"><th scope="rowgroup">${title}</th><td colspan="${columns.length}"></td></tr>
      ${rows.map((row) => html`<tr><th scope="row">${row.label}</th>${row.cells.map(renderCell)}</tr>`)}
    </tbody>`,
  );
  return html`<div class="card scroll" tabindex="0">
    <table><thead><tr><td></td>${headings}</tr></thead>${bodies}</table>
  </div>`;
}

function renderResults(columns: readonly ColumnInput[]): Markup | undefined {
  const evaluatedColumns = columns.flatMap(({ column: { label }, evaluation }) =>
    evaluation ? [{ label, evaluation }] : [],
  );
  if (evaluatedColumns.length === 0) return undefined;
  const sections = createTable(evaluatedColumns.map(({ evaluation }) => evaluation));
  const verdicts = evaluatedColumns.map(({ label, evaluation }) => {
    const { verdict, verdict_reason, branch_round, counts } = evaluation;
    return html`<li><b>${label}</b>: ${verdict} (${verdict_reason}), at round ${branch_round}, on
      ${counts.pairs} of ${counts.samples} samples from ${counts.problems} problems.</li>`;
  });
  const main = sections.filter((section) => section.isMain);
  const secondarySections = sections.filter((section) => !section.isMain);
  return html`<section id="results">
    <h2>Results</h2>
    <p class="description">Each sample is one thought and the state after it. The full path
      continues with both, the erased path with the state alone, and the skip path with neither.
      Intervals are 95%, from a paired bootstrap over problems.</p>
    <div id="accuracy"></div>
    ${renderTable(main, evaluatedColumns)}
    <ul class="verdicts">${verdicts}</ul>
    <details><summary>Audits and counts</summary>${renderTable(secondarySections, evaluatedColumns)}</details>
  </section>`;
}

export function renderReport(report: Report): AsyncGenerator<string> {
  return renderPage(report, "Erasure Dependence Protocol", renderResults(report.columns));
}

/** Yields the HTML file in chunks. Its CSP allows the inline script and no external resources. */
export async function* renderPage(
  { title, notes, columns }: Report,
  subtitle: string,
  main: Markup | undefined,
): AsyncGenerator<string> {
  const readAsset = (name: string) => readFile(new URL(`page/${name}`, import.meta.url), "utf8");
  const script = await readAsset("main.js");
  const hash = createHash("sha256").update(script).digest("base64");
  const policy = `default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-${hash}'`;
  const data = JSON.stringify(columns.map(({ column }) => column)).replaceAll("<", "\\u003c");
  const markup = await html`<head>
  <meta charset="utf-8">
  <meta name="viewport" content="width=device-width, initial-scale=1">
  <meta http-equiv="Content-Security-Policy" content="${policy}">
  <title>${title}</title>
  <style>${raw(await readAsset("style.css"))}</style>
</head>
<body>
<header>
  <p class="subtitle">${subtitle}</p>
  <h1>${title}</h1>
  ${notes.length > 0 && html`<ul class="notes">${notes.map((note) => html`<li>${note}</li>`)}</ul>`}
</header>
<main>${main}</main>
<footer>Written by cerl ${version}.</footer>
<script type="application/json" id="${DATA_ID}">${raw(data)}</script>
`;
  yield REPORT_PREFIX + markup;
  for (const [column, { chunks }] of columns.entries()) {
    for (const [index, chunk] of chunks.entries()) {
      yield `<script type="text/plain" id="${getChunkId(column, index)}">${chunk}</script>\n`;
    }
  }
  yield `<script>${script}</script>\n</body>\n</html>\n`;
}
