/** An error in the user's input or environment. The CLI prints it without a stack trace. */
export class CerlError extends Error {
  override name = "CerlError";
}

/** A fatal engine error: every subsequent request also fails. */
export class EngineError extends CerlError {}

export function getErrorMessage(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

export function isSystemError(error: unknown): error is NodeJS.ErrnoException {
  return error instanceof Error && "syscall" in error;
}
