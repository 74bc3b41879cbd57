import test from "ava";
import { Engine } from "../../dist/lib/engine/engine.js";
import { planGpuMemory } from "../../dist/lib/engine/gpu-plan.js";
import { createRandomModel } from "../../dist/lib/models/random.js";
import { SHAPES } from "../../dist/lib/models/shapes.js";
import { attachNewAdapter } from "../support/adapter.js";
import { loadTestDevice } from "../support/engine.js";

test("the CPU addon's memory plan for a GPU equals the CUDA addon's", async (t) => {
  const baseModel = await createRandomModel({ config: SHAPES["SmolLM2-135M"], seed: 0 });
  for (const model of [baseModel, await attachNewAdapter(baseModel)]) {
    for (const memory_gb of [20, 4]) {
      const options = { dtype: "bfloat16", memory_gb };
      const requirements = { optimizer: true, reference: true };
      const { plan } = await Engine.describe(model, options, {
        ...requirements,
        device: loadTestDevice(),
      });
      const settings = { ...options, ...requirements, card: "h100", adapter: model.adapter };
      t.deepEqual(await planGpuMemory(model.architecture, settings), plan);
    }
  }
});
