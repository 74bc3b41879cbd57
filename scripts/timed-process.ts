// Runs a program with a timeout, and kills its process group on exit or timeout.
import { spawn } from "node:child_process";
import { writeSync } from "node:fs";
import { constants } from "node:os";

export type ProcessStatus = "passed" | "failed" | "out of time";

const SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP"] as const;
const SIGNAL_EXIT_BASE = 128;

/** `output` and `log` are file descriptors. Does not wait for a process that is blocked in a driver. */
export function runWithTimeout(
  timeoutSeconds: number,
  [program, ...args]: readonly string[],
  { output, log }: { output: number; log: number },
): Promise<ProcessStatus> {
  // `detached` creates a separate process group, which does not receive terminal signals.
  const child = spawn(program, args, { stdio: ["ignore", output, log], detached: true });
  child.unref();
  const killProcessGroup = (): void => {
    try {
      if (child.pid) process.kill(-child.pid, "SIGKILL");
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code !== "ESRCH") throw error;
    }
  };
  const exitOnSignal = (signal: NodeJS.Signals): void => {
    killProcessGroup();
    process.exit(SIGNAL_EXIT_BASE + constants.signals[signal]);
  };
  for (const signal of SIGNALS) process.on(signal, exitOnSignal);

  let timer: NodeJS.Timeout;
  return new Promise<ProcessStatus>((resolve) => {
    timer = setTimeout(resolve, timeoutSeconds * 1000, "out of time");
    child.once("exit", (exitCode) => resolve(exitCode === 0 ? "passed" : "failed"));
    child.once("error", (error) => {
      writeSync(log, `${error.message}\n`);
      resolve("failed");
    });
  }).finally(() => {
    clearTimeout(timer);
    killProcessGroup();
    for (const signal of SIGNALS) process.off(signal, exitOnSignal);
  });
}
