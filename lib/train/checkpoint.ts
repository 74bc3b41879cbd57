import { readdir, rename, rm } from "node:fs/promises";
import { join } from "node:path";
import { z } from "zod";
import { CerlError, getErrorMessage } from "../common/errors.js";
import { parseObject, parseWithSchema } from "../common/json.js";
import { checkFormatVersion, FORMAT_VERSION } from "../common/output-directory.js";
import type { ExecutionContext } from "../common/progress.js";
import { syncPath, wrapWriteError, writeJsonAtomic } from "../common/write-file.js";
import type { Engine } from "../engine/engine.js";
import { MEBIBYTE, readText } from "../hub/files.js";
import { getTrainableTensors } from "../models/adapter.js";
import { readAdapterWeights } from "../models/peft.js";
import { readSafetensors, writeSafetensors } from "../models/safetensors.js";
import { writeModel } from "../models/save.js";
import { countElements, ELEMENT_BYTES } from "../models/tensor.js";
import type { ModelSource } from "../models/types.js";
import { readWeights } from "../models/weights.js";
import { CorruptCheckpointError, readChecksums, verifyFile, writeChecksums } from "./checksums.js";
import { type RunState, runStateSchema, serializeRunState } from "./run-state.js";

const CHECKPOINT_PATTERN = /^checkpoint-([1-9]\d*)$/;
/** Used while a checkpoint is written or removed, so `checkpoint-<step>` is always complete. */
const PARTIAL_NAME = ".checkpoint.partial";
const STATE_FILE = "run-state.json";
/** Safetensors files. The .bin extension prevents model loaders from reading them as weights. */
const MOMENT_FILES = [
  { kind: "expAvg", file: "first-moment.bin" },
  { kind: "expAvgSq", file: "second-moment.bin" },
] as const;

export function getCheckpointPath(runDirectory: string, step: number): string {
  return join(runDirectory, `checkpoint-${step}`);
}

/** Returns the step numbers of the checkpoints in `runDirectory`, in ascending order. */
export async function listCheckpoints(runDirectory: string): Promise<number[]> {
  const names = await readdir(runDirectory);
  const steps = names.flatMap((name) => CHECKPOINT_PATTERN.exec(name)?.[1] ?? []);
  return steps.map(Number).sort((a, b) => a - b);
}

export function countParameters({ tensors }: Pick<ModelSource, "tensors">): number {
  return tensors.values().reduce((sum, { shape }) => sum + countElements(shape), 0);
}

export function computeCheckpointBytes(model: ModelSource): number {
  const textBytes = model.files.values().reduce((sum, text) => sum + Buffer.byteLength(text), 0);
  const trainableParameterCount = countParameters({ tensors: getTrainableTensors(model) });
  return textBytes + (1 + MOMENT_FILES.length) * ELEMENT_BYTES.float32 * trainableParameterCount;
}

function removePartialCheckpoint(runDirectory: string): Promise<void> {
  return rm(join(runDirectory, PARTIAL_NAME), { recursive: true, force: true });
}

/** Saves the float32 master weights, so that updates below bfloat16 precision are preserved. */
export async function saveCheckpoint(runDirectory: string, engine: Engine, state: RunState) {
  const directory = getCheckpointPath(runDirectory, state.step);
  const partialDirectory = join(runDirectory, PARTIAL_NAME);
  try {
    const { model, dtype } = engine;
    await writeModel(partialDirectory, model, { tensors: engine.getTensors("weights"), dtype });
    for (const { kind, file } of MOMENT_FILES) {
      await writeSafetensors(join(partialDirectory, file), engine.getTensors(kind));
    }
    const storedState = { version: FORMAT_VERSION, ...serializeRunState(state) };
    await writeJsonAtomic(join(partialDirectory, STATE_FILE), storedState);
    await writeChecksums(partialDirectory, STATE_FILE);
    await rename(partialDirectory, directory);
    await syncPath(runDirectory);
  } catch (error) {
    await removePartialCheckpoint(runDirectory).catch(() => undefined);
    if (error instanceof CerlError || "syscall" in Object(error)) {
      throw wrapWriteError(directory, error);
    }
    throw new CerlError(`Cannot save ${directory}: ${getErrorMessage(error)}`, { cause: error });
  }
}

/**
 * Removes the checkpoint of `replacedStep`, all but the newest `limit` of the rest, and any partial
 * checkpoint left by an interrupted save or removal.
 */
export async function pruneCheckpoints(
  runDirectory: string,
  limit = Infinity,
  replacedStep?: number,
): Promise<void> {
  try {
    await removePartialCheckpoint(runDirectory);
    const steps = await listCheckpoints(runDirectory);
    const retainedSteps = new Set(steps.filter((step) => step !== replacedStep).slice(-limit));
    for (const step of new Set(steps).difference(retainedSteps)) {
      await rename(getCheckpointPath(runDirectory, step), join(runDirectory, PARTIAL_NAME));
      await removePartialCheckpoint(runDirectory);
    }
  } catch (error) {
    throw wrapWriteError(runDirectory, error);
  }
}

/**
 * Verifies every file's checksum and returns the run state, or throws `CorruptCheckpointError`. If
 * `isFinished`, the optimizer moments are not required: they may have been deleted to save space.
 */
export async function verifyCheckpoint(
  runDirectory: string,
  step: number,
  isFinished: (state: RunState) => boolean,
  { signal, onProgress }: ExecutionContext = {},
): Promise<RunState> {
  const directory = getCheckpointPath(runDirectory, step);
  const checksums = await readChecksums(directory, STATE_FILE);
  await verifyFile(directory, STATE_FILE, checksums.get(STATE_FILE));
  const path = join(directory, STATE_FILE);
  const storedState = parseObject((await readText(directory, STATE_FILE, MEBIBYTE)) ?? "", path);
  checkFormatVersion(path, parseWithSchema(z.int(), storedState.version, path));
  const state = parseWithSchema(runStateSchema, storedState, path);
  if (state.step !== step) throw new CorruptCheckpointError(`stored step is ${state.step}`);

  if (isFinished(state)) for (const { file } of MOMENT_FILES) checksums.delete(file);
  for (const [index, [name, checksum]] of [...checksums].entries()) {
    signal?.throwIfAborted();
    await verifyFile(directory, name, checksum);
    onProgress?.({ stage: "verify checkpoint", done: index + 1, total: checksums.size });
  }
  return state;
}

/** Leaves the reference weights unchanged: they remain those of the initial model. */
export async function restoreCheckpoint(
  directory: string,
  engine: Engine,
  includeMoments: boolean,
  executionContext: ExecutionContext,
): Promise<void> {
  const { adapter, architecture } = engine.model;
  const tensors = adapter
    ? await readAdapterWeights(directory, directory)
    : await readWeights(directory, directory, architecture.tiedEmbeddings);
  await engine.writeTensors("weights", tensors, executionContext);
  for (const { kind, file } of includeMoments ? MOMENT_FILES : []) {
    await engine.writeTensors(kind, await readSafetensors(join(directory, file)), executionContext);
  }
}
