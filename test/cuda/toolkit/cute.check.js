// CuTe is an independent reference, in case both simulator and kernels misread the PTX manual.
import { join } from "node:path";
import test from "ava";
import { compileCuda, runTool, TOOLS } from "./toolkit.js";

const CUTE = `-I${process.env.CUTLASS_INCLUDE ?? join(TOOLS, "../include")}`;

test("the simulator's fragment layouts equal CuTe's", (t) => {
  const flags = [CUTE, "--expt-relaxed-constexpr", "--cudart=static"];
  const program = compileCuda(t, "layouts.cu", flags);
  t.deepEqual(runTool(program, []).trim().split("\n"), [
    "left 0/256",
    "right 0/128",
    "sums 0/128",
    "ldmatrix 0/256",
    "ldmatrix.trans 0/256",
    // A matrix and its transpose agree only on the diagonal.
    "mismatched 224/256",
  ]);
});

test("the PTX wrappers compile to the same SASS as CuTe's", (t) => {
  const compileToSass = (...flags) => {
    const cubin = compileCuda(t, "wrappers.cu", [CUTE, "-cubin", ...flags]);
    const listing = runTool("cuobjdump", ["--dump-sass", cubin]);
    return [...listing.matchAll(/\/\*[0-9a-f]{4}\*\/\s+(.+);/g)].map((match) => match[1].trim());
  };
  const actual = compileToSass();
  t.regex(actual.join("\n"), /LDGSTS.*LDSM.*LDSM.*HMMA.*F2FP/s);
  t.deepEqual(actual, compileToSass("-DUSE_CUTE"));
});
