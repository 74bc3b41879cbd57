import { getErrorMessage } from "../lib/common/errors.js";

/** Runs a script's entry point. An error is printed without its stack, and sets exit code 1. */
export async function runMain(main: () => unknown): Promise<void> {
  try {
    await main();
  } catch (error) {
    console.error(getErrorMessage(error));
    process.exitCode = 1;
  }
}
