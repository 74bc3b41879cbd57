// Injects faults into the simulator, and checks that the self-test and the autotuner detect them.
import { execFileSync } from "node:child_process";
import test from "ava";
import { completeVariants } from "../../dist/lib/addon/variants.js";
import { CerlError } from "../../dist/lib/common/errors.js";
import { autotune } from "../../dist/lib/engine/autotune.js";
import { openWorkloads } from "../../dist/lib/engine/autotune-workloads.js";
import { checkDevice } from "../../dist/lib/engine/device-check.js";
import { Engine } from "../../dist/lib/engine/engine.js";
import { createSelfTest } from "../../dist/lib/engine/self-test.js";
import { SMALL_BATCH_VARIANTS } from "../cuda/rollouts.js";
import { createTempDirectory } from "../support/cli.js";
import { createTinyModel, loadTestDevice } from "../support/engine.js";
import { setEnvironment } from "../support/environment.js";
import { createRanks } from "../support/ranks.js";

const device = loadTestDevice();
const model = await createTinyModel();
const shape = model.architecture;

const KERNEL_SYMBOLS = [
  ...execFileSync("nm", ["--demangle", device.addonPath], {
    encoding: "utf8",
    maxBuffer: Infinity,
  }).matchAll(
    /^(\w+) t (?:void )?cerl::cuda::\(anonymous namespace\)::(\w+Kernel)(<.*?>)?\(.*\)$/gm,
  ),
].map(([, address, name, instance = ""]) => ({ address, name, instance }));

/** The kernels of each family, by the name that the self-test reports. */
const FAMILIES = {
  rows: ["copyRows", "addRows", "addBias", "scale", "sumColumns"],
  linear: ["smallLinear"],
  norm: ["norm"],
  normBackward: ["normBackward"],
  rope: ["ropeAngles", "rope"],
  ropeBackward: ["ropeBackward"],
  pagedAttention: ["pagedAttention", "merge", "naivePaged"],
  treeAttention: ["treeAttention", "naiveTree"],
  treeAttentionBackward: [
    ...["queryGradient", "keyValueGradient", "spanEnds", "sortSpans"],
    ...["naiveQueryGradient", "naiveKeyValueGradient"],
  ],
  swiglu: ["swiglu", "swigluBackward"],
  sample: ["sample"],
  loss: ["loss"],
  optimizer: ["adamw", "sumSquares", "sumPartials"],
};

/** The kernel's instances that match `instancePattern` skip their first `blockCount` blocks. */
function injectFault(t, kernelName, blockCount = 1, instancePattern = /^/) {
  const addresses = KERNEL_SYMBOLS.filter(
    ({ name, instance }) => name === `${kernelName}Kernel` && instancePattern.test(instance),
  ).map(({ address }) => address);
  t.not(addresses.length, 0);
  setEnvironment(t, { CERL_SIM_FAULT: `${blockCount}:${addresses}` });
}

async function useEmptyCache(t) {
  setEnvironment(t, { XDG_CACHE_HOME: await createTempDirectory(t) });
}

/** Returns the variants that the engine selected, and its warnings. */
async function openAndClose(options = {}, executionContext = {}, settings = {}) {
  const warnings = [];
  await using engine = await Engine.open(
    model,
    { dtype: "bfloat16", memory_gb: 0.2, ...options },
    { device, ...settings },
    { ...executionContext, onNotice: (warning) => warnings.push(warning) },
  );
  return { variants: engine.variants, warnings: warnings.join("\n") };
}

const selfTests = {
  bfloat16: await createSelfTest(device, "bfloat16", shape),
  float32: await createSelfTest(device, "float32", shape),
};
const DEFAULTS = completeVariants(device.info);

test("FAMILIES lists every kernel of the addon", (t) => {
  const expectedNames = Object.values(FAMILIES).flatMap((names) =>
    names.map((name) => `${name}Kernel`),
  );
  t.deepEqual([...new Set(KERNEL_SYMBOLS.map(({ name }) => name))].sort(), expectedNames.sort());
});

for (const [family, kernelNames] of Object.entries(FAMILIES)) {
  for (const name of kernelNames) {
    test.serial(`a fault in ${name}Kernel fails the self-test of ${family}`, async (t) => {
      const selfTest = selfTests[name.startsWith("naive") ? "float32" : "bfloat16"];
      const variants = { ...DEFAULTS, ...(name === "smallLinear" && SMALL_BATCH_VARIANTS) };
      injectFault(t, name);
      t.regex(await selfTest(variants), new RegExp(`^kernel ${family} .*element \\d+ of`));
    });
  }
}

test.serial("a fault in the fused norm fails the self-test of projection", async (t) => {
  injectFault(t, "smallLinear", 1, /^<true/);
  t.regex(
    await selfTests.bfloat16({ ...DEFAULTS, ...SMALL_BATCH_VARIANTS }),
    /^kernel projection /,
  );
});

test.serial("a fault in cuBLAS fails the self-test of linear", async (t) => {
  setEnvironment(t, { CERL_SIM_FAULT: "1:cublas" });
  t.regex(await selfTests.bfloat16(DEFAULTS), /^kernel linear /);
});

test.serial("a mismatch throws, names the kernel and is not cached", async (t) => {
  await useEmptyCache(t);
  injectFault(t, "loss");
  const message = /self-test failed on CUDA simulator .* kernel loss \(bfloat16, head size 16\)/;
  await t.throwsAsync(openAndClose(), { instanceOf: CerlError, message });
  await t.throwsAsync(openAndClose(), { message });
});

test.serial("a pass is cached per driver and build until checkDevice fails", async (t) => {
  await useEmptyCache(t);
  const options = { kernel_variants: "default" };
  await openAndClose(options);
  injectFault(t, "sample");
  await t.notThrowsAsync(openAndClose(options));
  for (const otherDevice of [
    { ...device, info: { ...device.info, details: "another cuBLAS" } },
    { ...device, info: { ...device.info, name: "another GPU" } },
    { ...device, addonPath: import.meta.filename },
  ]) {
    await t.throwsAsync(openAndClose(options, {}, { device: otherDevice }), {
      message: /kernel sample/,
    });
  }
  const { passed, results } = await checkDevice(device);
  t.false(passed);
  t.regex(results[0].failure, /^kernel sample /);
  await t.throwsAsync(openAndClose(options), { message: /kernel sample/ });
});

test.serial("the autotuner rejects a faster but incorrect variant", async (t) => {
  // With every block skipped, the kernel for 64 keys is by far the fastest.
  injectFault(t, "pagedAttention", 1e6, /, 64>$/);
  const target = { device, dtype: "bfloat16", shape, maxBytes: Infinity };
  await using workloads = await openWorkloads(target);
  const variant = { name: "forward_keys", values: [32, 64], workloads: ["prefill"] };
  const tune = (isCorrect) => autotune({ ...workloads, isCorrect }, [variant], DEFAULTS);
  t.is((await tune(async () => true)).forward_keys, 64);

  await useEmptyCache(t);
  for (const [name, value] of Object.entries(DEFAULTS)) {
    if (name !== "forward_keys") setEnvironment(t, { [`CERL_${name.toUpperCase()}`]: `${value}` });
  }
  const { variants, warnings } = await openAndClose();
  t.not(variants.forward_keys, 64);
  t.regex(warnings, /Autotuning rejected .*forward_keys=64.*: kernel pagedAttention/);
  t.regex(warnings, /Autotuned for CUDA simulator: --kernel-variants /);
  t.deepEqual(await openAndClose(), { variants, warnings: "" });
});

test.serial("ranks with the same GPU are rejected", async (t) => {
  const message = /^Ranks 0 and 1 have the same GPU \(UUID [0-9a-f]{32}\)/;
  await Promise.all(
    createRanks(2).map((ranks) => t.throwsAsync(openAndClose({}, { ranks }), { message })),
  );
});

test.serial("kernels that were compiled below compute_90 do not offer dependent launch", (t) => {
  const getValues = ({ info }) =>
    info.variants.find(({ name }) => name === "dependent_launch").values;
  t.deepEqual([...getValues(device)], [0, 1]);
  setEnvironment(t, { CERL_SIM_PTX_VERSION: "80" });
  t.deepEqual([...getValues(loadTestDevice())], [0]);
});
