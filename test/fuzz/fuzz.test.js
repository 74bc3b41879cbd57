import test from "ava";
import { loadTestDevice } from "../support/engine.js";
import { fuzzAddon } from "./addon-fuzzer.js";
import { fuzzParsers } from "./parser-fuzzer.js";

test.serial("every addon call resolves or throws an Error, for any arguments", async (t) => {
  const counts = await fuzzAddon(loadTestDevice(), 0, 100);
  for (const method of [
    "open",
    "measure",
    "allocate",
    "write",
    "read",
    "executeModel",
    "forwardBackward",
  ]) {
    t.true(counts[method].accepted > 0 && counts[method].rejected > 0, method);
  }
});

test.serial("a mutated config, data file, model or run loads or throws a CerlError", async (t) => {
  const { counts, findings } = await fuzzParsers(t, 0, 60);
  t.deepEqual(findings, []);
  for (const [kind, { accepted, rejected }] of Object.entries(counts)) {
    t.true(accepted > 0 && rejected > 0, kind);
  }
});
