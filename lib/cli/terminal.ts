import progressBars, { type Options, Presets, SingleBar } from "cli-progress";
import type { Progress } from "../common/progress.js";

/** Stages shorter than this delay show no progress bar or log lines. */
const BAR_DELAY_MS = process.stderr.isTTY ? 500 : 5000;
const LOG_INTERVAL_MS = 10_000;
const SECONDS_PER_MINUTE = 60;
const SECONDS_PER_HOUR = 3600;

/** Removes control characters, so that untrusted text cannot inject terminal escape sequences. */
export function sanitizeText(text: string): string {
  return text.replace(/[^\P{Cc}\n\t]/gu, "");
}

/** cli-progress rounding can produce "1m60s". It has no ETA until the second update. */
function formatTime(seconds: number, options: Options): string {
  const roundedSeconds =
    seconds > SECONDS_PER_HOUR ? seconds - (seconds % SECONDS_PER_MINUTE) : seconds;
  return seconds > 0 ? progressBars.Format.TimeFormat(roundedSeconds, options, 0) : "?";
}

/** Writes progress and warnings to stderr: a bar on a TTY, otherwise periodic log lines. */
export class Terminal {
  #stage = "";
  #startTimeMs = 0;
  #bar: SingleBar | undefined;

  showProgress({ stage, done, total, detail = "" }: Progress): void {
    if (stage !== this.#stage) {
      this.clear();
      this.#stage = stage;
      this.#startTimeMs = performance.now();
    }
    const payload = { stage: sanitizeText(stage), detail };
    if (this.#bar) {
      this.#bar.setTotal(total);
      this.#bar.update(done, payload);
    } else if (done < total && performance.now() - this.#startTimeMs > BAR_DELAY_MS) {
      this.#bar = new SingleBar(
        {
          format: "{stage} {bar} {value}/{total}  eta {eta_formatted}  {detail}",
          barsize: 20,
          formatTime,
          etaBuffer: 100,
          noTTYOutput: true,
          notTTYSchedule: LOG_INTERVAL_MS,
          linewrap: true,
        },
        Presets.shades_classic,
      );
      this.#bar.start(total, done, payload);
    }
    if (done >= total) this.clear();
  }

  printMessage(message: string): void {
    this.clear();
    process.stderr.write(`${sanitizeText(message)}\n`);
  }

  clear(): void {
    this.#bar?.stop();
    this.#bar = undefined;
  }
}
