import { execFile } from "node:child_process";
import { join } from "node:path";
import { promisify } from "node:util";
import test from "ava";
import { formatGib } from "../../dist/lib/engine/memory-plan.js";

const STEP = join(import.meta.dirname, "memory-step.js");
const model = "HuggingFaceTB/SmolLM2-135M-Instruct";

for (const [kind, options] of Object.entries({
  "in full": { model, memory_gb: 4 },
  "with LoRA": { model, memory_gb: 2, use_peft: true },
})) {
  test.serial(`SmolLM2 ${kind}: the plan is within 10% of the engine's peak`, async (t) => {
    const { stdout } = await promisify(execFile)(process.execPath, [STEP, JSON.stringify(options)]);
    const { planned, before, peak, rows } = JSON.parse(stdout);
    const usedBytes = peak - before;
    t.log(
      `${rows} rows: planned ${formatGib(planned)}, took ${formatGib(usedBytes)} beyond Node's ${formatGib(before)}`,
    );
    t.true(Math.abs(planned / usedBytes - 1) < 0.1);
  });
}
