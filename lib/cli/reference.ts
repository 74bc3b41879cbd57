import type { Command } from "./command.js";
import { describeFields, type FieldInfo, formatPlaceholder } from "./flags.js";

const INTRODUCTION = `# Options

<!-- Generated from the option schemas by \`npm run docs\`. -->

Every option is a flag (\`--max-steps 10\`), a key in a config file (\`max_steps: 10\`) and a key in
library calls (\`{ max_steps: 10 }\`), where \`dry_run\` and \`card\` are
[separate functions](library.md#jobs). Defaults in parentheses depend on other options or on the
model.

| Flag | Description |
|---|---|
| \`--config FILE\` | YAML options file for all commands. Paths are relative to the file, flags override it, and unknown keys are errors. |
| \`--json\` | Prints only JSON to stdout. Progress always goes to stderr. |
| \`--no-NAME\` | Disables a boolean option. |
`;

function escapeCell(text: string): string {
  return text.replaceAll("|", "\\|").replaceAll("<", "&lt;");
}

function formatRow(field: FieldInfo): string {
  const value = field.choices?.join(", ") ?? formatPlaceholder(field).slice(1, -1);
  const defaultText = field.defaultValue === undefined ? "" : `\`${field.defaultValue}\``;
  const defaultCell = field.required ? "required" : defaultText;
  return `| \`${field.key}\` | ${value} | ${defaultCell} | ${escapeCell(field.description)} |`;
}

/** Renders docs/options.md. A shared option is described once, under `train` if possible. */
export function formatReferencePage(commands: readonly Command[]): string {
  const commandByRow = new Map<string, string>();
  const trainCommands = commands.filter(({ name }) => name === "train");
  const orderedCommands = [...new Set([...trainCommands, ...commands])];
  const sections = orderedCommands.map(({ name, operands, summary, fields }) => {
    const rows: string[] = [];
    const sharedKeysByCommand = new Map<string, string[]>();
    for (const field of describeFields(fields)) {
      const row = formatRow(field);
      const commandName = commandByRow.get(row);
      if (commandName) sharedKeysByCommand.getOrInsert(commandName, []).push(`\`${field.key}\``);
      else rows.push(row);
      commandByRow.set(row, commandName ?? name);
    }
    const table = ["| Option | Value | Default | Description |", "|---|---|---|---|", ...rows];
    const references = [...sharedKeysByCommand].map(
      ([commandName, keys]) => `As \`${commandName}\`: ${keys.join(", ")}.`,
    );
    return [
      `## cerl ${name}${operands ? ` \`${operands}\`` : ""}`,
      `${summary}.`,
      ...(rows.length > 0 ? [table.join("\n")] : []),
      ...(references.length > 0 ? [references.join(" ")] : []),
    ].join("\n\n");
  });
  return `${[INTRODUCTION.trimEnd(), ...sections].join("\n\n")}\n`;
}
