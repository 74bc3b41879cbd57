import { writeFile } from "node:fs/promises";
import { COMMANDS } from "../lib/cli/commands.js";
import { formatReferencePage } from "../lib/cli/reference.js";

await writeFile(new URL("../../docs/options.md", import.meta.url), formatReferencePage(COMMANDS));
