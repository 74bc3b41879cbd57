import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import type { Readable } from "node:stream";
import type { Grade } from "../types.js";
import { createGrade, createSample, type Job, type Runner, TIMEOUT_GRADE } from "./runner.js";

/** Number of trailing characters retained from stdout and from stderr. */
const MAX_OUTPUT_LENGTH = 2000;
const PYTHON_LITERALS = new Map(Object.entries({ True: "true", False: "false", None: "null" }));

const runningChildren = new Set<ChildProcess>();

/** Each command is a process group leader, so this also kills its descendants. */
function killProcessGroup(child: ChildProcess): void {
  try {
    if (child.pid !== undefined) process.kill(-child.pid, "SIGKILL");
  } catch {
    child.kill("SIGKILL");
  }
}

function killAllChildren(): void {
  for (const child of runningChildren) killProcessGroup(child);
}

function captureTail(stream: Readable): () => string {
  let tail = "";
  stream.setEncoding("utf8").on("data", (text: string) => {
    tail = (tail + text).slice(-MAX_OUTPUT_LENGTH);
  });
  return () => tail.trim();
}

function parseScore(output: string): unknown {
  const line = output.slice(output.lastIndexOf("\n") + 1).trim();
  if (/^[\d.]+$/.test(line)) return Number(line);
  try {
    const value: unknown = JSON.parse(PYTHON_LITERALS.get(line) ?? line);
    return typeof value === "object" && value !== null && "score" in value ? value.score : value;
  } catch {
    return line;
  }
}

/** Spawns the command once per sample. The sample is written to stdin, never to the arguments. */
export function createCommandRunner(command: string, timeoutSeconds: number): Runner {
  let currentChild: ChildProcess | undefined;

  async function run([job]: readonly Job[]): Promise<Grade[]> {
    const input = `${JSON.stringify(createSample(job))}\n`;
    const child = spawn(command, { shell: true, detached: true });
    currentChild = child;
    if (runningChildren.size === 0) process.on("exit", killAllChildren);
    runningChildren.add(child);
    const [getStdout, getStderr] = [captureTail(child.stdout), captureTail(child.stderr)];
    // Ignore EPIPE: the command may exit without reading stdin.
    child.stdin.on("error", () => undefined).end(input);
    child.on("exit", () => killProcessGroup(child));
    const timeoutSignal = AbortSignal.timeout(Math.ceil(timeoutSeconds * 1000));
    try {
      const [exitCode, signal] = await once(child, "close", { signal: timeoutSignal });
      if (exitCode === 0) return [createGrade(parseScore(getStdout()))];
      throw new Error(
        `terminated with ${signal ?? `exit code ${exitCode}`}. ${getStderr()}`.trim(),
      );
    } catch (error) {
      if (!timeoutSignal.aborted) throw error;
      return [TIMEOUT_GRADE];
    } finally {
      await close();
      runningChildren.delete(child);
      if (runningChildren.size === 0) process.off("exit", killAllChildren);
    }
  }

  async function close(): Promise<void> {
    const child = currentChild;
    currentChild = undefined;
    if (child?.pid === undefined) return;
    child.stdout?.destroy();
    child.stderr?.destroy();
    if (child.exitCode !== null || child.signalCode !== null) return;
    killProcessGroup(child);
    await once(child, "exit");
  }

  return { batchSize: 1, run, close };
}
