#!/usr/bin/env node
import { constants } from "node:os";
import { setTimeout } from "node:timers/promises";
import { inspect } from "node:util";
import { CerlError } from "../common/errors.js";
import { SINGLE_PROCESS } from "../common/process-group.js";
import { redactSecrets } from "../common/secrets.js";
import { type DistributedJob, detectLaunch, initProcessGroup } from "../distributed/launch.js";
import { createProgram } from "./program.js";
import { Terminal } from "./terminal.js";

const SIGNAL_EXIT_BASE = 128;
/** Lets rank 0 abort the job first if it has the same error, so that the error is printed once. */
const WORKER_ERROR_DELAY_MS = 3000;

const terminal = new Terminal();
const abortController = new AbortController();
const { signal } = abortController;
const launch = detectLaunch();

// The first signal requests a graceful shutdown; a second has no listener and kills the process.
// `mpirun` forwards SIGUSR2, but follows SIGINT and SIGTERM with SIGKILL before a save can finish.
for (const name of ["SIGINT", "SIGTERM", ...(launch ? (["SIGUSR2"] as const) : [])] as const) {
  process.once(name, () => {
    process.exitCode = SIGNAL_EXIT_BASE + constants.signals[name];
    abortController.abort(new CerlError(`Stopped by ${name}.`));
  });
}

// A downstream process such as `head` may close the pipe.
process.stdout.on("error", (error: NodeJS.ErrnoException) => {
  if (error.code === "EPIPE") process.exit(0);
  terminal.printMessage(`cerl: cannot write the output: ${error.message}`);
  process.exit(1);
});

/** Any other error is a bug in cerl and is printed with its stack trace. */
function isUserError(error: unknown): error is Error {
  return error instanceof CerlError || (error instanceof Error && "syscall" in error);
}

/** Aborts the job unless all ranks have stopped, because the others would block indefinitely. */
async function terminateJob(job: DistributedJob, error: unknown): Promise<void> {
  const { ranks, finish, abort } = job;
  const text = redactSecrets(isUserError(error) ? error.message : inspect(error));
  if (ranks.stopped) {
    if (ranks.isMainProcess) terminal.printMessage(`cerl: ${text}`);
    else process.exitCode = 0;
    return finish();
  }
  if (!ranks.isMainProcess) await setTimeout(WORKER_ERROR_DELAY_MS);
  terminal.printMessage(`cerl: ${ranks.isMainProcess ? "" : `Rank ${ranks.rank}: `}${text}`);
  abort(Number(process.exitCode));
}

let job: DistributedJob | undefined;
try {
  job = launch && (await initProcessGroup(launch));
  await createProgram({ terminal, signal, ranks: job?.ranks ?? SINGLE_PROCESS }).parseAsync();
  terminal.clear();
  await job?.finish();
} catch (caughtError) {
  const error: unknown = signal.aborted ? signal.reason : caughtError;
  terminal.clear();
  process.exitCode ??= 1;
  if (job) await terminateJob(job, error);
  else if (isUserError(error)) terminal.printMessage(`cerl: ${redactSecrets(error.message)}`);
  else throw error;
}
