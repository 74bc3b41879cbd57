// Converts the output of kernel_trace.cc into a table of time per kernel.

export interface TraceRecord {
  /** Both timestamps are relative to the Unix epoch. */
  startMicroseconds: number;
  endMicroseconds: number;
  blockCount: number;
  name: string;
}

export interface TraceWindow {
  name: string;
  /** The divisor of the table's per-step values. */
  stepCount: number;
  startMicroseconds: number;
  endMicroseconds: number;
}

const MIN_LISTED_FRACTION = 0.003;
const MAX_NAME_LENGTH = 48;

export function parseTraceRecord(line: string): TraceRecord {
  const [startTime, endTime, blockCount, ...symbolParts] = line.split(" ");
  const symbol = symbolParts.join(" ");
  const kernelName = symbol.match(/cerl.*\d([a-z][A-Za-z]+Kernel)/)?.[1];
  return {
    startMicroseconds: Number(startTime) / 1000,
    endMicroseconds: Number(endTime) / 1000,
    blockCount: Number(blockCount),
    name: kernelName ?? symbol.slice(0, MAX_NAME_LENGTH),
  };
}

/** Overlapping time is attributed to the kernel that started first. */
export function formatKernelTable(window: TraceWindow, records: readonly TraceRecord[]): string {
  const { startMicroseconds: startTime, endMicroseconds: endTime, stepCount } = window;
  let busyUntil = startTime;
  const intervals = records
    .filter((record) => record.startMicroseconds >= startTime && record.startMicroseconds < endTime)
    .sort((first, second) => first.startMicroseconds - second.startMicroseconds)
    .map((record) => {
      const from = Math.max(record.startMicroseconds, busyUntil);
      busyUntil = Math.max(busyUntil, record.endMicroseconds);
      return { key: `${record.name} | ${record.blockCount}`, microseconds: busyUntil - from };
    });
  const sumMicroseconds = (items: typeof intervals) =>
    items.reduce((sum, item) => sum + item.microseconds, 0);
  const formatPercent = (time: number) => `${((100 * time) / (endTime - startTime)).toFixed(1)}%`;
  const rows = [...Map.groupBy(intervals, ({ key }) => key)]
    .map(([key, items]) => ({ key, count: items.length, time: sumMicroseconds(items) }))
    .filter(({ time }) => time >= MIN_LISTED_FRACTION * (endTime - startTime))
    .sort((first, second) => second.time - first.time)
    .map(
      ({ key, count, time }) =>
        `| ${key} | ${(count / stepCount).toFixed(1)} | ${(time / count).toFixed(1)} | ${formatPercent(time)} |`,
    );
  return [
    `### ${window.name}: ${((endTime - startTime) / stepCount / 1000).toFixed(3)} ms per step, ` +
      `GPU busy ${formatPercent(sumMicroseconds(intervals))}`,
    "",
    "| Kernel | Blocks | Launches per step | µs per launch | Share |",
    "|---|---|---|---|---|",
    ...rows,
    "",
  ].join("\n");
}
