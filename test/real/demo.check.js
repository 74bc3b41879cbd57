import test from "ava";
import { createTempDirectory, runCerl } from "../support/cli.js";

test("the demo removes a planted dependence, with shorter states than long SFT", async (t) => {
  const { stdout, stderr } = await runCerl(await createTempDirectory(t), "demo --json");
  t.true(stdout.length > 0, stderr);
  const {
    warm_start: warm,
    long_sft: long,
    cerl: trained,
  } = JSON.parse(stdout, (_, value) => value ?? Number.NaN).arms;
  t.true(warm.acc_erased.value < 0.5 && warm.asg.value >= 0.3);
  t.true(trained.acc_erased.value > 0.9 && trained.acc_full.value > 0.9);
  t.true(trained.asg.value <= 0.05 && trained.msg.value >= 0.4);
  t.true(trained.state_tokens.value < 0.7 * long.state_tokens.value);
});
