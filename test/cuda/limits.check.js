import test from "ava";
import { loadCudaDevice } from "../support/engine.js";
import { withModel } from "./native-model.js";
import { runForcedRollout } from "./rollouts.js";

const cuda = loadCudaDevice(process.env.CERL_TEST_ADDON);
const runShortRollout = (model) => runForcedRollout(model, { promptTokens: 70, branchCount: 3 });

for (const [shape, message] of [
  [{ headDim: 80 }, /head_dim 80: expected one of 16, 32, 64, 128/],
  [{ headDim: 256 }, /head_dim 256/],
  [{ numAttentionHeads: 65, numKeyValueHeads: 1 }, /heads per KV head 65: expected at most 64/],
  [{ hiddenSize: 36 }, /hidden_size 36: expected a multiple of 8 up to 8192/],
  [{ hiddenSize: 8200 }, /hidden_size 8200/],
  [{ intermediateSize: 44 }, /intermediate_size 44: expected a multiple of 8/],
]) {
  test.serial(`${JSON.stringify(shape)} throws and names the size`, async (t) => {
    await t.throwsAsync(withModel(cuda, shape, runShortRollout), { message });
  });
}

test.serial("an oversized pool throws, and the device remains usable", async (t) => {
  const poolBytes = 2 * cuda.info.totalBytes;
  await t.throwsAsync(withModel(cuda, { poolBytes }, runShortRollout), { message: /memory/i });
  const { logprobs } = await withModel(cuda, {}, runShortRollout);
  t.true(logprobs.every(Number.isFinite));
});

test.serial("pages at offsets above 2^32 bytes give bitwise equal results", async (t) => {
  const shape = { dtype: "bfloat16" };
  const poolBytes = 2 ** 32 + 2 ** 26;
  const highOffsets = await withModel(cuda, { ...shape, poolBytes }, runShortRollout);
  t.true(highOffsets.logprobs.every(Number.isFinite));
  t.deepEqual(highOffsets, await withModel(cuda, shape, runShortRollout));
});

test.serial("an upload larger than the staging buffers is read back unchanged", async (t) => {
  const shape = { layers: 1, vocabSize: 2 ** 17, tiedEmbeddings: true };
  const values = new Float32Array(2 ** 22 + 1001).map((_, index) => index);
  const readBack = await withModel(cuda, shape, async ({ native }) => {
    const location = { store: "expAvg", offset: 3 };
    await native.write({ ...location, dtype: "float32", bytes: new Uint8Array(values.buffer) });
    return native.read({ ...location, count: values.length });
  });
  t.true(Buffer.from(readBack).equals(Buffer.from(values.buffer)));
});
