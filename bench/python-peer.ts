// A Python subprocess that keeps its model loaded, and returns tokens per second per stdin line.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { CerlError } from "../lib/common/errors.js";
import { PYTHON, PYTHON_ENV, SOURCE_DIRECTORY } from "./install.js";

export interface PythonPeer {
  request(request: object): Promise<number>;
  close(): Promise<void>;
}

export function openPythonPeer(name: string, scriptName: string, args: string[]): PythonPeer {
  const peerProcess = spawn(PYTHON, [join(SOURCE_DIRECTORY, scriptName), ...args], {
    env: { ...PYTHON_ENV, HF_HUB_DISABLE_PROGRESS_BARS: "1" },
    stdio: ["pipe", "pipe", "inherit"],
  });
  const closePromise = once(peerProcess, "close");
  const responses = createInterface({ input: peerProcess.stdout })[Symbol.asyncIterator]();
  // A terminated peer is reported below, when its response is missing.
  peerProcess.stdin.on("error", () => {});
  return {
    async request(request) {
      peerProcess.stdin.write(`${JSON.stringify(request)}\n`);
      const rate = Number((await responses.next()).value);
      if (rate > 0) return rate;
      throw new CerlError(`${name} did not respond. Its error output is above.`);
    },
    async close() {
      peerProcess.stdin.end();
      await closePromise;
    },
  };
}
