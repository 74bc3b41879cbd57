import { execFileSync } from "node:child_process";
import { createRequire } from "node:module";
import { join, resolve } from "node:path";
import { createBuildEnvironment } from "../../dist/scripts/distribution.js";

const CMAKE_JS = createRequire(import.meta.url).resolve("cmake-js/bin/cmake-js");
const COMPILER = process.env.CXX ?? "c++";
const SANITIZE = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all";
const WRAPPED = ["_ZN4cerl3cpu9mapMemoryEl", "_ZN4cerl3cpu11unmapMemoryEPvl"];

/** Builds the CPU addon with ASan and UBSan in `directory`, and returns its path. */
export function buildSanitized(directory, source = ".") {
  const wraps = WRAPPED.map((name) => `-Wl,--wrap=${name}`).join(" ");
  const definitions = [
    "--CDCERL_SANITIZE=ON",
    `--CDCMAKE_CXX_FLAGS_RELEASE=${SANITIZE} -O1 -g1 -D_GLIBCXX_ASSERTIONS`,
    `--CDCMAKE_MODULE_LINKER_FLAGS=${resolve("test/fuzz/heap-memory.cc")} ${wraps}`,
  ];
  const directoryArguments = [
    "--directory",
    resolve(source),
    "--out",
    resolve(directory),
    "--log-level",
    "error",
  ];
  execFileSync(process.execPath, [CMAKE_JS, "build", ...directoryArguments, ...definitions], {
    env: createBuildEnvironment(),
    encoding: "utf8",
    stdio: "pipe",
  });
  return join(resolve(directory), "Release", "cerl.node");
}

/** Node is not built with ASan, so its runtime has to be loaded first. */
export function createSanitizerEnvironment(addon) {
  const findLibrary = (name) =>
    execFileSync(COMPILER, [`-print-file-name=${name}`], { encoding: "utf8" }).trim();
  return {
    ...process.env,
    CERL_TEST_ADDON: addon,
    LD_PRELOAD: findLibrary("libasan.so"),
    // Node does not free its memory at exit. test/real/allocation.check.js checks for leaks.
    ASAN_OPTIONS: "detect_leaks=0:allocator_may_return_null=1",
    UBSAN_OPTIONS: "print_stacktrace=1",
  };
}
