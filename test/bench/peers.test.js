import { execFile } from "node:child_process";
import { promisify } from "node:util";
import test from "ava";
import { measureInterleaved } from "../../dist/bench/interleave.js";
import { checkRatios } from "../../dist/bench/targets.js";

test("interleaved runs drop a slow setting and return each system's best", async (t) => {
  const order = [];
  const createCandidate = (name, setting, rates) => ({
    name,
    setting,
    run: async () => {
      order.push(setting);
      return rates.shift();
    },
  });
  const rankings = await measureInterleaved(
    [
      createCandidate("cerl", "a", [1, 3]),
      createCandidate("peer", "b", [10, 10]),
      createCandidate("peer", "c", [8, 14]),
      createCandidate("peer", "d", [6, 99]),
    ],
    2,
  );
  t.is(order.join(""), "abcdabc");
  t.like(rankings, [
    { name: "cerl", runs: [1, 3] },
    { name: "peer", setting: "c", runs: [8, 14] },
  ]);
});

test("a target is met only by a ratio that was measured and is high enough", (t) => {
  const medians = { cerl: 12, slow: 4, fast: 5, untargeted: 1 };
  const standings = Object.entries(medians).map(([name, median]) => ({ name, median }));
  t.deepEqual(checkRatios({ standings }, { slow: 3, fast: 3, absent: 3 }).verdicts, [
    { target: "3x slow", measured: 3, met: true },
    { target: "3x fast", measured: 2.4, met: false },
    { target: "3x absent", measured: Number.NaN, met: false },
  ]);
});

test("options that would be ignored throw before anything is installed", async (t) => {
  const runPeers = (...args) =>
    promisify(execFile)(process.execPath, ["dist/bench/peers.js", ...args], {
      env: { ...process.env, PYTHON: "false" },
    });
  await t.throwsAsync(runPeers("--targets", "--samples", "2"), { message: /Omit --samples/ });
  await t.throwsAsync(runPeers("--peer", "llama.cpp", "--work", "grpo"), { message: /not train/ });
});
