import { Command as Parser } from "commander";
import { CerlError } from "../common/errors.js";
import type { ProcessGroup } from "../common/process-group.js";
import { version } from "../common/version.js";
import type { Command, CommandContext } from "./command.js";
import { COMMANDS } from "./commands.js";
import { readConfigFile } from "./config-file.js";
import { createFlags, describeFields } from "./flags.js";
import { sanitizeText, type Terminal } from "./terminal.js";

/** State shared by all commands of the process. */
interface Runtime {
  terminal: Terminal;
  signal: AbortSignal;
  ranks: ProcessGroup;
}

function checkWorldSize(ranks: ProcessGroup, command: Command): void {
  if (ranks.worldSize === 1 || command.distributed) return;
  const names = COMMANDS.filter(({ distributed }) => distributed).map(({ name }) => name);
  throw new CerlError(
    `\`cerl ${command.name}\` is for a single process, but the world size is ${ranks.worldSize}. ` +
      `Run it without the launcher. Distributed commands: ${names.join(", ")}.`,
  );
}

function createContext(parser: Parser, { terminal, signal, ranks }: Runtime): CommandContext {
  const operands = parser.args;
  if (!ranks.isMainProcess) return { executionContext: { signal, ranks }, operands, print() {} };
  return {
    executionContext: {
      signal,
      ranks,
      onProgress: (progress) => terminal.showProgress(progress),
      onNotice: (message) => terminal.printMessage(message),
    },
    operands,
    print(value, format) {
      if (process.stdout.isTTY) terminal.clear();
      const text = parser.opts().json ? JSON.stringify(value) : sanitizeText(format(value));
      process.stdout.write(`${text}\n`);
    },
  };
}

function addCommand(parent: Parser, command: Command, runtime: Runtime): void {
  const parser = parent.command(command.name.split(" ").at(-1) ?? "").description(command.summary);
  if (command.operands) parser.argument(command.operands);
  parser.option("--config <path>", "YAML options file; flags override it");
  parser.option("--json", "Print only JSON to stdout");
  const fields = describeFields(command.fields);
  const flags = fields.map(createFlags);
  for (const flag of flags.flat()) parser.addOption(flag);

  parser.action(async () => {
    checkWorldSize(runtime.ranks, command);
    const { config, ...flagValues } = parser.opts();
    const allKeys = new Set(COMMANDS.flatMap((candidate) => Object.keys(candidate.fields)));
    const options = config ? await readConfigFile(config, fields, allKeys) : {};
    for (const [index, { key }] of fields.entries()) {
      const value: unknown = flagValues[flags[index][0].attributeName()];
      if (value !== undefined) options[key] = value;
    }
    await command.run(options, createContext(parser, runtime));
  });
}

export function createProgram(runtime: Runtime): Parser {
  const program = new Parser("cerl")
    .description("Train, measure and run reasoning models whose thoughts are erased.")
    .version(version);
  for (const command of COMMANDS) {
    const [groupName, subcommand] = command.name.split(" ");
    const getGroup = (): Parser =>
      program.commands.find((candidate) => candidate.name() === groupName) ??
      program.command(groupName).description(`Run \`cerl ${groupName} --help\` for its commands`);
    addCommand(subcommand ? getGroup() : program, command, runtime);
  }
  return program;
}
