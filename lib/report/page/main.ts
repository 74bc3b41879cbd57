/*! Includes Observable Plot and D3, under the ISC licence.
 * Copyright 2020-2025 Observable, Inc.
 * Copyright 2010-2026 Mike Bostock
 * Permission to use, copy, modify, and/or distribute this software for any purpose
 * with or without fee is hereby granted, provided that the above copyright notice
 * and this permission notice appear in all copies.
 *
 * THE SOFTWARE IS PROVIDED "AS IS" AND THE AUTHOR DISCLAIMS ALL WARRANTIES WITH
 * REGARD TO THIS SOFTWARE INCLUDING ALL IMPLIED WARRANTIES OF MERCHANTABILITY AND
 * FITNESS. IN NO EVENT SHALL THE AUTHOR BE LIABLE FOR ANY SPECIAL, DIRECT,
 * INDIRECT, OR CONSEQUENTIAL DAMAGES OR ANY DAMAGES WHATSOEVER RESULTING FROM LOSS
 * OF USE, DATA OR PROFITS, WHETHER IN AN ACTION OF CONTRACT, NEGLIGENCE OR OTHER
 * TORTIOUS ACTION, ARISING OUT OF OR IN CONNECTION WITH THE USE OR PERFORMANCE OF
 * THIS SOFTWARE.
 */
import { DATA_ID, type ReportColumn } from "../page-data.js";
import * as charts from "./charts.js";
import { createSampleSection } from "./sample-browser.js";

/** Series colors that are legible on both the light and the dark background. */
const COLORS = [
  "#8b93a3",
  "#d9a21b",
  "#a463f2",
  "#e8604c",
  "#17a58b",
  "#4c7de8",
  "#e27ab4",
  "#9c6b4e",
];

const columns: ReportColumn[] = JSON.parse(document.getElementById(DATA_ID)?.textContent ?? "[]");
const series = columns.map((column, index) => ({
  ...column,
  color: columns.length === 1 ? "var(--full)" : COLORS[index % COLORS.length],
}));

document.getElementById("accuracy")?.append(charts.createAccuracyFigure(series));
const sections = [
  charts.createTrainingSection(series),
  charts.createLengthSection(series),
  createSampleSection(columns),
];
document.querySelector("main")?.append(...sections.filter((section) => section !== undefined));
for (const placeholder of document.querySelectorAll<HTMLElement>("[data-sweep]")) {
  placeholder.replaceWith(charts.createSweepFigure(JSON.parse(placeholder.dataset.sweep ?? "")));
}
