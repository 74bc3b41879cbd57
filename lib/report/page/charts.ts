import * as Plot from "@observablehq/plot";
import {
  LENGTH_LABELS,
  type LengthName,
  PERIODIC_METRIC_LABELS,
  type PeriodicMetricName,
  type ReportColumn,
  type Sweep,
} from "../page-data.js";
import { createElement, createSection } from "./element.js";

export interface Series extends ReportColumn {
  color: string;
}

const PATH_COLORS = { full: "var(--full)", erased: "var(--erased)", skip: "var(--skip)" };
const CURVE_HEIGHT = 190;
const ROW_HEIGHT = 46;
const AXIS_HEIGHT = 40;
const LABEL_WIDTH = 104;
const BIN_COUNT = 40;
const STYLE = { fontSize: "12px", fontFamily: "inherit", overflow: "visible" };
const CURVE_LAYOUT = { height: CURVE_HEIGHT, marginLeft: 50, marginTop: 10, marginBottom: 36 };

/** Shown by default, in this order. The remaining curves are in a collapsed section. */
const MAIN_CURVES: Readonly<Record<string, string>> = {
  reward: "Reward",
  acc_erased: "Accuracy, erased path",
  acc_full: "Accuracy, full path",
  state_tokens: "State tokens",
  later_thought_tokens: "Later thought tokens",
  loss: "Loss",
};

const EXPONENTIAL_THRESHOLD = 1e-3;
const FORMATTER = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

function formatNumber(value: number): string {
  const useExponent = value !== 0 && Math.abs(value) < EXPONENTIAL_THRESHOLD;
  return useExponent ? value.toExponential(1) : FORMATTER.format(value);
}

function createLegend(entries: readonly { label: string; color: string }[]): HTMLElement {
  const items = entries.map(({ label, color }) => {
    const swatch = createElement("i");
    swatch.style.background = color;
    return createElement("li", "", swatch, label);
  });
  return createElement("ul", "legend", ...items);
}

/** Redraws whenever the width changes to a nonzero value, so hidden figures are not drawn. */
function createFigure(title: string, options: Plot.PlotOptions): HTMLElement {
  const container = createElement("div", "chart");
  let renderedWidth = 0;
  new ResizeObserver(() => {
    const width = container.clientWidth;
    if (width === 0 || width === renderedWidth) return;
    renderedWidth = width;
    const plotOptions = { ...options, style: STYLE, width };
    requestAnimationFrame(() => container.replaceChildren(Plot.plot(plotOptions)));
  }).observe(container);
  return createElement("figure", "card", createElement("figcaption", "", title), container);
}

function createRowLabels(): Plot.Markish {
  const lineWidth = LABEL_WIDTH / Number.parseFloat(STYLE.fontSize) - 1;
  return Plot.axisFy({ anchor: "left", label: null, lineWidth, textOverflow: "ellipsis-start" });
}

export function createAccuracyFigure(series: readonly Series[]): HTMLElement {
  const evaluatedSeries = series.filter(({ accuracy }) => accuracy);
  const rows = evaluatedSeries.flatMap(({ label, accuracy }) =>
    Object.entries(accuracy ?? {}).map(([path, interval]) => ({ label, path, ...interval })),
  );
  const paths = Object.keys(PATH_COLORS);
  const channels = { fy: "label", y: "path" };
  const chart = createFigure("Accuracy on each path", {
    height: evaluatedSeries.length * ROW_HEIGHT + AXIS_HEIGHT,
    marginLeft: LABEL_WIDTH,
    marginRight: 44,
    marginTop: 4,
    x: { domain: [0, 1], label: null, grid: true, ticks: 5 },
    y: { type: "band", domain: paths, axis: null, padding: 0.15 },
    fy: { domain: evaluatedSeries.map(({ label }) => label), padding: 0.2 },
    color: { domain: paths, range: Object.values(PATH_COLORS) },
    marks: [
      createRowLabels(),
      Plot.barX(rows, { ...channels, x: "value", fill: "path" }),
      Plot.ruleY(rows, { ...channels, x1: "low", x2: "high", strokeWidth: 1.5 }),
      Plot.text(rows, {
        ...channels,
        x: (row) => row.high ?? row.value,
        text: (row) => row.value?.toFixed(2),
        textAnchor: "start",
        dx: 5,
        fontSize: 11,
      }),
    ],
  });
  const entries = Object.entries(PATH_COLORS).map(([label, color]) => ({ label, color }));
  chart.append(createLegend(entries));
  return chart;
}

interface StepRow {
  label: string;
  step: number;
  value: number | null;
}

function createStepFigure(
  title: string,
  series: readonly Series[],
  rows: readonly StepRow[],
  showInterval = false,
): HTMLElement {
  const channels = { x: "step", y: "value" };
  // A single-point line is invisible, so draw a dot.
  const dotRows = rows.filter(
    ({ label }) => showInterval || rows.filter((row) => row.label === label).length === 1,
  );
  return createFigure(title, {
    ...CURVE_LAYOUT,
    x: { label: "step", labelArrow: false, ticks: 4, zero: true },
    y: { label: null, grid: true, nice: true, ticks: 4, tickFormat: formatNumber },
    color: { domain: series.map(({ label }) => label), range: series.map(({ color }) => color) },
    marks: [
      showInterval
        ? Plot.areaY(rows, { x: "step", y1: "low", y2: "high", fill: "label", opacity: 0.15 })
        : null,
      Plot.line(rows, { ...channels, stroke: "label", strokeWidth: 1.75, tip: true }),
      Plot.dot(dotRows, { ...channels, fill: "label", r: 2.5 }),
    ],
  });
}

export function createTrainingSection(series: readonly Series[]): HTMLElement | undefined {
  const runs = series.filter(({ curves }) => Object.keys(curves).length > 0);
  if (runs.length === 0) return undefined;
  const names = new Set(runs.flatMap(({ curves }) => Object.keys(curves)));
  const plotCurve = (name: string): HTMLElement => {
    const rows = runs.flatMap(({ label, curves }) =>
      (curves[name] ?? []).map(([step, value]) => ({ label, step, value })),
    );
    return createStepFigure(MAIN_CURVES[name] ?? name, runs, rows);
  };
  const mainNames = Object.keys(MAIN_CURVES).filter((name) => names.has(name));
  const secondaryNames = [...names].filter((name) => !mainNames.includes(name));
  const plotPeriodicMetric = (name: PeriodicMetricName): HTMLElement => {
    const rows = runs.flatMap(({ label, tracked }) =>
      tracked.map((point) => ({ label, step: point.step, ...point[name] })),
    );
    return createStepFigure(`Evaluated: ${PERIODIC_METRIC_LABELS[name]}`, runs, rows, true);
  };
  const periodicNames = Object.keys(PERIODIC_METRIC_LABELS) as PeriodicMetricName[];
  const hasEvaluations = runs.some((run) => run.tracked.length > 0);
  const secondaryGrid = createElement("div", "grid", ...secondaryNames.map(plotCurve));
  return createSection(
    "training",
    "Training",
    "Measured on each step's rollouts. In a long run, each point is the mean of a window of steps.",
    createLegend(runs),
    createElement("div", "grid", ...mainNames.map(plotCurve)),
    hasEvaluations && createElement("div", "grid wide", ...periodicNames.map(plotPeriodicMetric)),
    secondaryNames.length > 0 &&
      createElement("details", "", createElement("summary", "", "All other curves"), secondaryGrid),
  );
}

function createLengthFigure(name: LengthName, sampledSeries: readonly Series[]): HTMLElement {
  const rows = sampledSeries.flatMap(({ label, samples }) => {
    const counts = samples?.lengths[name] ?? [];
    const sampleCount = counts.reduce((sum, [, count]) => sum + count, 0);
    return counts.map(([tokens, count]) => ({ label, tokens, share: count / sampleCount }));
  });
  // The full and erased paths share an x axis, for comparison.
  const keys: LengthName[] = name === "full" || name === "erased" ? ["full", "erased"] : [name];
  const maxLength = sampledSeries
    .flatMap(({ samples }) => keys.flatMap((key) => samples?.lengths[key] ?? []))
    .reduce((max, [tokenCount]) => Math.max(max, tokenCount), 0);
  const interval = Math.ceil((maxLength + 1) / BIN_COUNT);
  const tickCount = Math.min(5, maxLength + 1);
  const labels = sampledSeries.map(({ label }) => label);
  const binOptions = { x: "tokens", y: "share", fy: "label", fill: "label", interval };
  return createFigure(LENGTH_LABELS[name], {
    height: sampledSeries.length * ROW_HEIGHT + AXIS_HEIGHT,
    marginLeft: LABEL_WIDTH,
    marginTop: 4,
    marginBottom: 36,
    x: { label: "tokens", labelArrow: false, domain: [0, maxLength + interval], ticks: tickCount },
    y: { axis: null },
    fy: { domain: labels },
    color: { domain: labels, range: sampledSeries.map(({ color }) => color) },
    marks: [
      createRowLabels(),
      Plot.rectY(rows, Plot.binX({ y: "sum" }, binOptions)),
      Plot.ruleY([0], { strokeOpacity: 0.25 }),
    ],
  });
}

export function createLengthSection(series: readonly Series[]): HTMLElement | undefined {
  const sampledSeries = series.filter(({ samples }) => samples);
  if (sampledSeries.length === 0) return undefined;
  const names = Object.keys(LENGTH_LABELS) as LengthName[];
  const figures = names.map((name) => createLengthFigure(name, sampledSeries));
  return createSection(
    "lengths",
    "Lengths",
    "The share of samples at each length. Later thoughts that are longer on the erased path than " +
      "on the full one suggest that work is being repeated.",
    createElement("div", "grid wide", ...figures),
  );
}

export function createSweepFigure({ title, size, series, points }: Sweep): HTMLElement {
  const channels = { x: "size", y: "value" };
  const sizes = [...new Set(points.map((point) => point.size))];
  const chart = createFigure(title, {
    ...CURVE_LAYOUT,
    x: { label: size, labelArrow: false, ticks: sizes, tickFormat: formatNumber, inset: 8 },
    y: { zero: true, label: null, grid: true, nice: true, ticks: 4, tickFormat: formatNumber },
    color: { domain: series.map(({ label }) => label), range: series.map(({ color }) => color) },
    marks: [
      Plot.line(points, { ...channels, stroke: "label", strokeWidth: 1.75, sort: "size" }),
      Plot.dot(points, { ...channels, fill: "label", r: 3, tip: true }),
    ],
  });
  chart.append(createLegend(series));
  return chart;
}
