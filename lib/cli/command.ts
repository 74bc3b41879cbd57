import type { ExecutionContext } from "../common/progress.js";
import type { OptionSchemas, OptionsInput } from "../options/parse.js";

export interface CommandContext {
  executionContext: ExecutionContext;
  /** Positional arguments. */
  operands: string[];
  /** Writes to stdout: `value` as one JSON line with --json, otherwise `format(value)`. */
  print<Value>(value: Value, format: (value: Value) => string): void;
}

/** `run` imports its implementation dynamically, so that startup loads only one command. */
export interface Command<Shape extends OptionSchemas = OptionSchemas> {
  /** May include a subcommand, as in `bench step`. */
  name: string;
  summary: string;
  /** In commander's notation, such as `<directories...>`. */
  operands?: string;
  fields: Shape;
  /** True if the command supports multiple ranks. */
  distributed?: boolean;
  /** `options` is unvalidated; the library function validates it. */
  run(options: OptionsInput<Shape>, context: CommandContext): Promise<void>;
}

export function defineCommand<Shape extends OptionSchemas>(command: Command<Shape>): Command {
  return command;
}
