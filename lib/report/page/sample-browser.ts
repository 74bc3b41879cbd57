import type { EvalSample } from "../../eval/sample.js";
import { FILTERS, getChunkId, type ReportColumn, SAMPLES_PER_CHUNK } from "../page-data.js";
import { createElement, createSection } from "./element.js";
import { createSampleCard } from "./sample-card.js";

const SAMPLES_PER_PAGE = 5;

async function readSample(columnIndex: number, sampleIndex: number): Promise<EvalSample> {
  const id = getChunkId(columnIndex, Math.floor(sampleIndex / SAMPLES_PER_CHUNK));
  const packed = atob(document.getElementById(id)?.textContent ?? "");
  const bytes = new Uint8Array(packed.length).map((_, index) => packed.charCodeAt(index));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const samples: EvalSample[] = await new Response(stream).json();
  return samples[sampleIndex % SAMPLES_PER_CHUNK];
}

export function createSampleSection(columns: readonly ReportColumn[]): HTMLElement | undefined {
  const columnOptions = columns.flatMap(({ label, samples }, index) =>
    samples ? [new Option(label, String(index))] : [],
  );
  if (columnOptions.length === 0) return undefined;
  const columnSelect = createElement("select", "", ...columnOptions);
  const filterSelect = createElement("select", "", ...FILTERS.map(([label]) => new Option(label)));
  const previousButton = createElement("button", "", "Previous");
  const nextButton = createElement("button", "", "Next");
  const status = createElement("output");
  const truncationNote = createElement("p", "description");
  const cards = createElement("div");
  // Incremented per render, so that a slow render cannot overwrite a newer one.
  let renderCount = 0;

  const renderPage = async (offset: number): Promise<void> => {
    const renderId = ++renderCount;
    const columnIndex = Number(columnSelect.value);
    const { matches = [], total = 0 } = columns[columnIndex].samples ?? {};
    const matchesByFilter = FILTERS.map((_, bit) =>
      [...matches.keys()].filter((sampleIndex) => matches[sampleIndex] & (1 << bit)),
    );
    for (const [bit, [label]] of FILTERS.entries()) {
      filterSelect.options[bit].text = `${label} (${matchesByFilter[bit].length})`;
    }
    const indices = matchesByFilter[filterSelect.selectedIndex];
    const pageIndices = indices.slice(offset, offset + SAMPLES_PER_PAGE);
    const endIndex = offset + pageIndices.length;
    previousButton.onclick = () => renderPage(offset - SAMPLES_PER_PAGE);
    nextButton.onclick = () => renderPage(offset + SAMPLES_PER_PAGE);
    previousButton.disabled = offset === 0;
    nextButton.disabled = endIndex === indices.length;
    truncationNote.hidden = matches.length === total;
    truncationNote.textContent = `The page holds the first ${matches.length} of ${total} samples. All are in samples.jsonl.`;

    const samples = await Promise.all(pageIndices.map((index) => readSample(columnIndex, index)));
    if (renderId !== renderCount) return;
    cards.replaceChildren(...samples.map(createSampleCard));
    status.value =
      endIndex === 0 ? "No such sample" : `${offset + 1} to ${endIndex} of ${indices.length}`;
  };
  columnSelect.onchange = () => renderPage(0);
  filterSelect.onchange = () => renderPage(0);
  void renderPage(0);

  const columnLabel = createElement("label", "", "Model", columnSelect);
  const filterLabel = createElement("label", "", "Show", filterSelect);
  const pager = createElement("div", "pager", status, previousButton, nextButton);
  const controls = createElement("div", "controls", columnLabel, filterLabel, pager);
  const description =
    "The three paths from one thought and state. A dimmed thought left the context once its " +
    "state was written.";
  return createSection("samples", "Samples", description, controls, truncationNote, cards);
}
