import { existsSync } from "node:fs";
import { join } from "node:path";
import type { Dtype } from "../addon/types.js";
import { type ExecutionContext, suppressWarnings } from "../common/progress.js";
import { writeFileAtomic } from "../common/write-file.js";
import { CONFIG } from "../hub/files.js";
import { mergeAdapter } from "../models/adapter.js";
import { openModel } from "../models/open.js";
import { writeModel } from "../models/save.js";
import { type ExportOptionsInput, exportModelOptions } from "../options/export.js";
import { parseOptions } from "../options/parse.js";
import { getCheckpointPath, listCheckpoints } from "../train/checkpoint.js";
import { createModelCard, MODEL_CARD_FILE } from "./card.js";
import { checkLogprobsEqual, computeProbeLogprobs, verifyWeights } from "./check.js";
import { applyErasingTemplate, convertTensors, resolveExportDtype } from "./contents.js";
import { writeModelDirectory } from "./staging.js";

export interface ExportResult {
  /** The exported checkpoint; for a run directory, the latest. */
  checkpoint: string;
  output_dir: string;
  dtype: Dtype;
  /** Number of tokens on which the reloaded export matched the checkpoint's log-probabilities. */
  checked_tokens: number;
}

/** Resolves a run directory to its latest checkpoint. Returns any other `name` unchanged. */
async function resolveCheckpoint(name: string): Promise<string> {
  if (existsSync(join(name, CONFIG))) return name;
  const step = (await listCheckpoints(name).catch(() => [])).at(-1);
  return step === undefined ? name : getCheckpointPath(name, step);
}

/** Atomically writes a verified Hugging Face directory. Merges an adapter into its base model. */
export async function exportModel(
  rawOptions: ExportOptionsInput,
  executionContext: ExecutionContext = {},
): Promise<ExportResult> {
  const { checkpoint: name, output_dir, ...options } = parseOptions(exportModelOptions, rawOptions);
  const writeExport = async (stagingPath: string): Promise<ExportResult> => {
    const checkpoint = await resolveCheckpoint(name);
    await verifyWeights(checkpoint, executionContext.signal);
    const source = await openModel(checkpoint, executionContext);
    const model = mergeAdapter(source);
    const dtype = options.dtype === "auto" ? resolveExportDtype(source) : options.dtype;
    const exportedModel = applyErasingTemplate(model);
    const engineOptions = { ...options, dtype };
    const expectedLogprobs = await computeProbeLogprobs(model, engineOptions, executionContext);

    const tensors = convertTensors(model.tensors, dtype, executionContext);
    await writeModel(stagingPath, exportedModel, { tensors, dtype });
    const modelCard = await createModelCard(model, dtype, output_dir);
    await writeFileAtomic(join(stagingPath, MODEL_CARD_FILE), modelCard);

    // The first `openModel` call has already reported all warnings.
    const quietContext = suppressWarnings(executionContext);
    const reloadedModel = await openModel(stagingPath, quietContext);
    checkLogprobsEqual(
      expectedLogprobs,
      await computeProbeLogprobs(reloadedModel, engineOptions, quietContext),
    );
    return { checkpoint, output_dir, dtype, checked_tokens: expectedLogprobs.length };
  };
  return writeModelDirectory(output_dir, writeExport, executionContext);
}
