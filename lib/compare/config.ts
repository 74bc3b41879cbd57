import { existsSync } from "node:fs";
import { isAbsolute, join, relative, resolve } from "node:path";
import { stringify } from "yaml";
import { redactOption } from "../common/secrets.js";
import { writeFileAtomic } from "../common/write-file.js";
import { type TrainOptionsInput, trainOptions } from "../options/train.js";

/** Paths inside the directory are relative, so that it can be moved. A hub id is unchanged. */
function toRelativePath(directory: string, path: string): string {
  if (!existsSync(path)) return path;
  const relativePath = relative(directory, path);
  const isOutside = relativePath.startsWith("..") || isAbsolute(relativePath);
  return isOutside ? resolve(path) : `./${relativePath}`;
}

/** Writes cerl.yaml, with which `cerl train` repeats the run. */
export async function writeTrainConfig(
  directory: string,
  options: TrainOptionsInput,
): Promise<void> {
  const entries = Object.entries(options).map(([key, value]) => {
    const isPath = trainOptions[key as keyof typeof trainOptions].meta()?.path === true;
    return [key, isPath && typeof value === "string" ? toRelativePath(directory, value) : value];
  });
  const config = { ...Object.fromEntries(entries), output_dir: "./cerl-repeat" };
  const comment = "# Repeat the CERL arm with: cerl train --config cerl.yaml\n";
  const yaml = stringify(config, (key, value) => redactOption(String(key), value));
  await writeFileAtomic(join(directory, "cerl.yaml"), comment + yaml);
}
