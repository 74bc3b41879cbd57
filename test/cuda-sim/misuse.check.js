import { spawnSync } from "node:child_process";
import { dirname, join } from "node:path";
import test from "ava";

const MISUSE = join(dirname(process.env.CERL_TEST_ADDON), "misuse");

function runProgram(program) {
  return spawnSync(MISUSE, [program], { encoding: "utf8" });
}

for (const [title, program, expected] of [
  ["accepts an aligned store at the end of an allocation", "store", /^accepted/],
  ["accepts a store inside shared memory", "shared", /^accepted/],
  ["accepts a captured GEMM that has a workspace", "gemm", /^accepted/],
  ["poisons a cp.async's destination until the wait", "copy-late", /^ffffffff then 0,/],
  ["reads pinned memory only when the copy runs", "pinned-reused", /^b,/],
  ["rejects a misaligned vector", "store-misaligned", /misaligned address/],
  ["rejects a kernel's store to host memory", "store-to-host", /outside device memory/],
  ["rejects a host pointer as an argument", "host-argument", /outside device memory/],
  ["rejects a store past shared memory", "shared-past-end", /outside device memory/],
  ["rejects an oversized shared layout", "shared-too-small", /than dynamicSmemBytes/],
  ["rejects over 48 KiB shared without opt-in", "shared-without-opt-in", /kernel's limit/],
  ["rejects shared memory over the device limit", "shared-past-limit", /device limit/],
  ["rejects ldmatrix from global memory", "ldmatrix-from-global", /outside the block's shared/],
  ["rejects an empty grid", "grid-empty", /grid is empty or exceeds/],
  ["rejects a grid over the limits", "grid-past-limit", /grid is empty or exceeds/],
  ["rejects a block over the limits", "block-past-limit", /block is empty or exceeds/],
  ["rejects a divergent barrier", "barrier-divergent", /only some warps .*misuse.cc/],
  ["rejects a divergent shuffle", "shuffle-divergent", /only some lanes .*misuse.cc/],
  ["rejects a thread exit with a copy in flight", "copy-pending", /copies in flight/],
  ["accepts a dependent that waits before it stores", "dependent", /^accepted/],
  ["rejects a dependent's store before its wait", "dependent-stores-early", /before waiting/],
  ["rejects a dependent that never waits", "dependent-never-waits", /ended without waiting/],
  ["rejects an allocation during capture", "capture-allocates", /cudaMalloc is not permitted/],
  ["rejects a wait during capture", "capture-waits", /cudaStreamSynchronize is not permitted/],
  ["rejects a GEMM of mixed types", "gemm-mixed-types", /unsupported combination/],
  ["rejects a leading dimension that is too small", "gemm-short-stride", /exceeds its stride/],
  ["rejects a matrix past its allocation", "gemm-past-end", /exceeds its stride/],
  [
    "resets the workspace when the stream is set",
    "gemm-workspace-reset",
    /allocate during capture/,
  ],
]) {
  test(`the simulator ${title}`, (t) => {
    t.regex(runProgram(program).stdout, expected);
  });
}

for (const [title, program] of [
  ["the host reads device memory", "host-reads-device"],
  ["a kernel writes past its allocation", "store-past-end"],
]) {
  test(`the process segfaults when ${title}`, (t) => {
    const { signal, stderr } = runProgram(program);
    t.true(signal === "SIGSEGV" || /AddressSanitizer: SEGV/.test(stderr), stderr);
  });
}

if (process.env.CERL_TEST_ADDON.includes("sim-asan")) {
  test("ASan reports a kernel's store just past an allocation", (t) => {
    t.regex(runProgram("store-in-padding").stderr, /AddressSanitizer: use-after-poison/);
  });
}
