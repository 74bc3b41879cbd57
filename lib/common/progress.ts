import type { ProcessGroup } from "./process-group.js";

/** Progress of a long-running job, reported by the library and rendered by the CLI. */
export interface Progress {
  /** The current operation, such as "download model.safetensors" or "train". */
  stage: string;
  done: number;
  total: number;
  /** Current metrics, formatted for display. */
  detail?: string;
}

export type WarningHandler = (message: string) => void;

/** Accepted by every long-running call. */
export interface ExecutionContext {
  signal?: AbortSignal;
  onProgress?: (progress: Progress) => void;
  /** Receives warnings and status messages that do not stop the job. */
  onNotice?: WarningHandler;
  /** The process group of a distributed job. Defaults to a single process. */
  ranks?: ProcessGroup;
}

/** For warnings that affect the result: without `onNotice`, emits a process warning. */
export function emitWarning({ onNotice }: ExecutionContext, message: string): void {
  if (onNotice) onNotice(message);
  else process.emitWarning(message, "CerlWarning");
}

/** Returns `context` with a no-op `onNotice`, for warnings that another call reports. */
export function suppressWarnings<Context extends ExecutionContext>(context: Context): Context {
  return { ...context, onNotice: () => undefined };
}
