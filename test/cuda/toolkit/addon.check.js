import { spawnSync } from "node:child_process";
import test from "ava";
import { ADDON, compileCuda, runTool } from "./toolkit.js";

/** sinf and cosf use a stack, but only for angles above 100,000. */
const MAY_USE_STACK = /ropeAnglesKernel/;
const HOT_KERNELS = [
  "pagedAttentionKernel",
  "treeAttentionKernel",
  "queryGradientKernel",
  "keyValueGradientKernel",
  "sampleKernel",
  "lossKernel",
  "adamwKernel",
];

/** A register spill and an array in local memory both appear as a nonzero stack size. */
function listKernels(file) {
  const report = runTool("cuobjdump", ["--dump-resource-usage", file]);
  const lines = report.matchAll(/^arch = (\w+)|Function (\S+):\s+REG:\d+ STACK:(\d+)/gm);
  const kernels = [];
  let architecture;
  for (const [, architectureName, name, stack] of lines) {
    if (architectureName) architecture = architectureName;
    else kernels.push({ architecture, name, stack: Number(stack) });
  }
  return kernels;
}

function listSpillingKernels(file) {
  return listKernels(file).filter(({ name, stack }) => stack > 0 && !MAY_USE_STACK.test(name));
}

test("every hot kernel has machine code for each supported architecture, and there is PTX", (t) => {
  const kernels = listKernels(ADDON);
  for (const kernelName of HOT_KERNELS) {
    const instances = kernels.filter(({ name }) => name.includes(kernelName));
    const architectures = [...new Set(instances.map((kernel) => kernel.architecture))].sort();
    t.deepEqual(architectures, ["sm_100", "sm_120", "sm_80", "sm_89", "sm_90"], kernelName);
  }
  t.regex(runTool("cuobjdump", ["--list-ptx", ADDON]), /sm_90\.ptx/);
});

test("neither addon requires a recent libstdc++ or libgcc_s", (t) => {
  for (const addonPath of [ADDON, ADDON.replace("/cuda/Release/", "/cpu/Release/")]) {
    const versions = runTool("readelf", ["--version-info", addonPath]);
    t.regex(versions, /GCC_3\.0/);
    t.notRegex(versions, /GLIBCXX_|CXXABI_|GCC_([5-9]|\d\d)/);
  }
});

test("no kernel spills registers", (t) => {
  t.deepEqual(listSpillingKernels(ADDON), []);
});

test("a kernel that spills registers is detected", (t) => {
  t.is(listSpillingKernels(compileCuda(t, "spill.cu", ["-c"])).length, 1);
});

test("without a visible GPU, the error names the missing driver or GPU", (t) => {
  const script = `require(${JSON.stringify(ADDON)}).describeDevice()`;
  const env = { ...process.env, CUDA_VISIBLE_DEVICES: "" };
  const { stderr } = spawnSync(process.execPath, ["-e", script], { encoding: "utf8", env });
  t.regex(stderr, /CUDA is unavailable: (no NVIDIA driver|the NVIDIA driver reports no GPU)/);
});
