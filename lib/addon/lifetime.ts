import type { Addon, NamedTensor, NativeEngine, NativeModel } from "./types.js";

const openEngines = new Set<WeakRef<NativeEngine>>();
const finalizationRegistry = new FinalizationRegistry<WeakRef<NativeEngine>>((reference) => {
  openEngines.delete(reference);
});

// `process.exit` unloads the native libraries without joining the threads that use them.
process.once("exit", () => {
  for (const reference of openEngines) reference.deref()?.stop();
});

export function createNativeEngine(addon: Addon): NativeEngine {
  const nativeEngine = new addon.NativeEngine();
  const reference = new WeakRef(nativeEngine);
  openEngines.add(reference);
  finalizationRegistry.register(nativeEngine, reference);
  return nativeEngine;
}

export async function closeNativeEngine(nativeEngine: NativeEngine): Promise<void> {
  await nativeEngine.release();
  nativeEngine.stop();
}

/** Opens `model` on a new native engine, which is closed on disposal. */
export async function openNativeEngine(
  addon: Addon,
  model: NativeModel,
): Promise<{ native: NativeEngine; layout: NamedTensor[] } & AsyncDisposable> {
  const native = createNativeEngine(addon);
  const closeEngine = () => closeNativeEngine(native);
  try {
    return { native, layout: await native.open(model), [Symbol.asyncDispose]: closeEngine };
  } catch (error) {
    await closeEngine();
    throw error;
  }
}
