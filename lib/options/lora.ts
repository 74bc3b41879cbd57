import { z } from "zod";
import { createCommaList, type ParsedOptions, positiveCount } from "./parse.js";

/** The linear layers of a transformer block that an adapter can target. */
export const PROJECTIONS = [
  "q_proj",
  "k_proj",
  "v_proj",
  "o_proj",
  "gate_proj",
  "up_proj",
  "down_proj",
] as const;
export type Projection = (typeof PROJECTIONS)[number];

export const MAX_RANK = 1024;
export const MAX_ALPHA = 1e6;
export const DEFAULT_LORA = { rank: 16, alpha: 32, targets: PROJECTIONS };

const ALL_LINEAR = "all-linear";
const TARGET_LIST_HINT = `Expected ${ALL_LINEAR} or a subset of ${PROJECTIONS.join(", ")}`;

function splitNames(list: string): string[] {
  return list.toLowerCase().match(/[^\s,]+/g) ?? [];
}

function isTargetList(list: string): boolean {
  const names = splitNames(list);
  return names.length > 0 && new Set(names).isSubsetOf(new Set([ALL_LINEAR, ...PROJECTIONS]));
}

export const loraOptions = {
  use_peft: z
    .boolean()
    .optional()
    .describe("Train a LoRA adapter (true if any lora option is set)"),
  lora_r: positiveCount.max(MAX_RANK).optional().describe("LoRA rank (16)"),
  lora_alpha: z
    .number()
    .positive()
    .max(MAX_ALPHA)
    .optional()
    .describe("LoRA output is scaled by lora_alpha / lora_r (32)"),
  lora_target_modules: createCommaList(z.string().refine(isTargetList, TARGET_LIST_HINT))
    .optional()
    .describe("Target layers, such as q_proj,v_proj (all-linear)"),
};

export type LoraOptions = ParsedOptions<typeof loraOptions>;

export function isLoraEnabled(options: LoraOptions): boolean {
  const { use_peft, lora_r, lora_alpha, lora_target_modules } = options;
  return use_peft ?? (lora_r ?? lora_alpha ?? lora_target_modules) !== undefined;
}

/** Returns the targets in `PROJECTIONS` order. */
export function parseTargets(list: string): Projection[] {
  const names = splitNames(list);
  return PROJECTIONS.filter((name) => names.includes(name) || names.includes(ALL_LINEAR));
}
