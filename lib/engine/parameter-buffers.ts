import type { BufferKind, NamedTensor, NativeEngine } from "../addon/types.js";
import { CerlError } from "../common/errors.js";
import type { ExecutionContext } from "../common/progress.js";
import { countElements } from "../models/tensor.js";
import type { ModelSource, Tensor, Tensors } from "../models/types.js";

type Layout = readonly NamedTensor[];

/** Small enough to copy without blocking the event loop. */
const CHUNK_ELEMENT_COUNT = 2 ** 22;

/** The entries of `layout` that buffer `kind` contains. */
export function filterLayout(kind: BufferKind, layout: Layout, { adapter }: ModelSource): Layout {
  if (!adapter) return layout;
  return layout.filter(({ name }) => adapter.tensors.has(name) !== (kind === "base"));
}

/** Returns the tensor for each entry of `layout`. Throws on a missing tensor or wrong shape. */
export function matchTensors(layout: Layout, tensors: Tensors, modelName: string): Tensor[] {
  return layout.map(({ name, shape }) => {
    const tensor = tensors.get(name);
    if (!tensor) throw new CerlError(`${modelName} has no tensor ${name}.`);
    if (tensor.shape.join() !== shape.join()) {
      throw new CerlError(
        `${modelName}: ${name} has shape [${tensor.shape}], but the config specifies [${shape}].`,
      );
    }
    return tensor;
  });
}

/** Reads each chunk while the previous chunk is being written. */
export async function writeBuffer(
  native: NativeEngine,
  kind: BufferKind,
  layout: Layout,
  tensors: readonly Tensor[],
  executionContext: ExecutionContext,
): Promise<void> {
  let pendingWrite = Promise.resolve();
  for (const [index, tensor] of tensors.entries()) {
    const elementCount = countElements(tensor.shape);
    for (let start = 0; start < elementCount; start += CHUNK_ELEMENT_COUNT) {
      const pendingRead = tensor.read(start, Math.min(CHUNK_ELEMENT_COUNT, elementCount - start));
      const [bytes] = await Promise.all([pendingRead, pendingWrite]);
      executionContext.signal?.throwIfAborted();
      const offset = layout[index].offset + start;
      pendingWrite = native.write({ store: kind, offset, dtype: tensor.dtype, bytes });
    }
    executionContext.onProgress?.({ stage: "load", done: index + 1, total: tensors.length });
  }
  await pendingWrite;
}

/** Float32 views of a parameter buffer. Each `read` returns its current values. */
export function viewBuffer(
  readRange: NativeEngine["read"],
  kind: BufferKind,
  layout: Layout,
): Tensors {
  const createView = ({ offset, shape }: NamedTensor): Tensor => ({
    shape,
    dtype: "float32",
    read: async (start, count) =>
      new Uint8Array(await readRange({ store: kind, offset: offset + start, count })),
  });
  return new Map(layout.map((entry) => [entry.name, createView(entry)]));
}
