import { z } from "zod";
import { deviceOptions } from "./engine.js";
import { type OptionsInput, requiredPath } from "./parse.js";

export const exportOptions = {
  output_dir: requiredPath.describe("New or empty directory"),
  ...deviceOptions,
  dtype: deviceOptions.dtype.describe(
    "Weight dtype; auto is as trained, or float32 for an adapter",
  ),
};

/** The CLI passes `checkpoint` as a positional argument. */
export const exportModelOptions = {
  checkpoint: z.string().min(1).describe("Checkpoint, run directory (latest checkpoint) or model"),
  ...exportOptions,
};

export type ExportOptionsInput = OptionsInput<typeof exportModelOptions>;
