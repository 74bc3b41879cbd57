import { basename, dirname, isAbsolute, resolve } from "node:path";
import type { Dtype } from "../addon/types.js";
import { readJobRecord } from "../common/output-directory.js";
import { version } from "../common/version.js";
import type { ModelSource } from "../models/types.js";
import { getThinkTagIds } from "../rollout/prompt.js";
import { getRecordedOptions } from "../rollout/settings.js";
import { countParameters } from "../train/checkpoint.js";
import { RUN_KIND } from "../train/resume.js";

export const MODEL_CARD_FILE = "README.md";

/** The run options listed in the model card, with their labels. */
const RUN_OPTION_LABELS = { model: "Started from", method: "Method", data: "Data" };

const FRONT_MATTER = `---
library_name: transformers
pipeline_tag: text-generation
tags:
- cerl
---`;

const ERASURE_DESCRIPTION = `It alternates thoughts, between \`<think>\` and \`</think>\`, with visible states. cerl erases each
thought from the context as soon as its state is written, and goes on from the states alone.

## In another engine

**Another engine will not erase thoughts within a reply.** In transformers, vLLM, SGLang or
llama.cpp, every thought stays in the context until the reply ends. That is the full path, the same
as \`cerl generate --erase none\`: the context grows with each thought, and the answers may differ from
those with erasure. Nor does another engine apply cerl's caps on thoughts, states and rounds.

Thoughts do leave between turns. The chat template renders an earlier reply as all of its states and
none of its thoughts. Pass the reply back whole, tags included.

To erase within a reply, run \`cerl generate\` or \`cerl serve\` on this directory.`;

const NO_TAGS_DESCRIPTION = `It has no \`<think>\` and \`</think>\` tokens, so it has no thoughts to erase.`;

/** Formats `text` as a single-line code span, so that its Markdown and HTML are not rendered. */
export function formatCodeSpan(text: string): string {
  const line = text.replace(/[\p{Cc}\p{Zl}\p{Zp}]+/gu, " ");
  const maxRunLength = (line.match(/`+/g) ?? []).reduce((max, run) => Math.max(max, run.length), 0);
  const fence = "`".repeat(maxRunLength + 1);
  return maxRunLength > 0 ? `${fence} ${line} ${fence}` : fence + line + fence;
}

/** Model cards are published, so absolute paths are reduced to their base names. */
async function readRunDetails(checkpointPath: string): Promise<[string, string][]> {
  // A checkpoint copied out of its run directory has no job record.
  const record = await readJobRecord(dirname(checkpointPath), RUN_KIND).catch(() => undefined);
  if (!record) return [];
  const details = Object.entries(RUN_OPTION_LABELS).flatMap(([key, label]): [string, string][] => {
    const value = record.options[key];
    return typeof value === "string" ? [[label, isAbsolute(value) ? basename(value) : value]] : [];
  });
  return [...details, ["Checkpoint", basename(checkpointPath)]];
}

export async function createModelCard(
  model: ModelSource,
  dtype: Dtype,
  directory: string,
): Promise<string> {
  const details = [
    ["Architecture", model.architecture.family],
    ["Parameters", countParameters(model).toLocaleString("en-US")],
    ["Weights", dtype],
    ...(await readRunDetails(resolve(model.name))),
    ...Object.entries(getRecordedOptions(model) ?? {}).filter(([, value]) => value !== ""),
  ];
  const paragraphs = [
    FRONT_MATTER,
    `# ${formatCodeSpan(basename(resolve(directory)))}`,
    `A language model exported by cerl ${version}, a tool for Counterfactual Erasure RL.`,
    getThinkTagIds(model) ? ERASURE_DESCRIPTION : NO_TAGS_DESCRIPTION,
    "## Details",
    details.map(([label, value]) => `- ${label}: ${formatCodeSpan(String(value))}`).join("\n"),
    "The export ran no evaluation. Check the licences of the base model and the data before you " +
      "share it.",
  ];
  return `${paragraphs.join("\n\n")}\n`;
}
