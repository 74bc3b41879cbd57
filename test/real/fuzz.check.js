import { spawnSync } from "node:child_process";
import test from "ava";
import { buildSanitized, createSanitizerEnvironment } from "../fuzz/sanitized.js";

const FIRST_SEED = 1000;

test.before((t) => {
  t.context.env = createSanitizerEnvironment(buildSanitized("build/cpu-sanitized"));
});

function runCampaign(t, target, seeds, changes = {}) {
  const script = ["test/fuzz/campaign.js", target, FIRST_SEED, seeds];
  const env = { ...t.context.env, ...changes };
  const { status, stdout, stderr } = spawnSync(process.execPath, script, { env, encoding: "utf8" });
  const last = stdout.trimEnd().split("\n").at(-1);
  t.is(status, 0, `At the seed ${last}: ${stderr}`);
  t.deepEqual(JSON.parse(last).findings, []);
  t.log(last);
}

test.serial("no call of the addon triggers ASan or UBSan", (t) => {
  runCampaign(t, "addon", 3000);
});

test.serial("no call triggers ASan or UBSan with the baseline instruction set", (t) => {
  runCampaign(t, "addon", 1000, { CERL_CPU_INSTRUCTIONS: "baseline" });
});

test.serial("a corrupt file throws a CerlError and triggers no sanitizer", (t) => {
  runCampaign(t, "parsers", 1000);
});
