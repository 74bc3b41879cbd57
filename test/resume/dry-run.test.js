import { readdir, stat } from "node:fs/promises";
import { join } from "node:path";
import test from "ava";
import { dryRun, formatDryRun } from "../../dist/lib/train/dry-run.js";
import { writeLines } from "../support/cli.js";
import { ROWS, readLog, runTraining, setUpTraining } from "./runs.js";

test("a dry run writes nothing and predicts the run's tokens and checkpoint size", async (t) => {
  const { root, options } = await setUpTraining(t, { method: "sft", max_steps: 1, batch_size: 1 });
  await writeLines(options.data, ROWS.slice(0, 1));
  const plan = await dryRun(options);
  t.deepEqual((await readdir(root)).sort(), ["model", "rows.jsonl"]);
  t.regex(formatDryRun(plan), /^a b <think>⟦a b a <\/think>⟧$/m);

  const { checkpoint } = await runTraining(options);
  const trainedChunks = plan.example.paths.flat().filter(({ trained }) => trained);
  const [{ trained_tokens }] = await readLog(options, "metrics.jsonl");
  t.is(trainedChunks.flatMap(({ text }) => text.split(" ")).length, trained_tokens);
  let bytes = 0;
  for (const name of await readdir(checkpoint)) bytes += (await stat(join(checkpoint, name))).size;
  const maxHeaderBytes = 2 ** 13;
  t.true(bytes > plan.disk.checkpoint_bytes && bytes < plan.disk.checkpoint_bytes + maxHeaderBytes);
  t.like(await dryRun(options), { steps: 1, steps_done: 1 });
});

test("a dry run grades the first problem's reference answer", async (t) => {
  const { options } = await setUpTraining(t);
  t.like(await dryRun(options), { reward: { completion: "a", score: 1 } });
  const rewardFunction = ({ absent }) => absent.length;
  await t.throwsAsync(dryRun(options, { rewardFunction }), { message: /reward function failed/ });
});

test("a dry run throws the same validation errors as a run", async (t) => {
  const { root, options } = await setUpTraining(t);
  await t.throwsAsync(dryRun({ ...options, memory_gb: 1e-5 }), { message: /leaving too little/ });
  await t.throwsAsync(dryRun({ ...options, output_dir: root }), { message: /is not empty/ });
});

test("holdout splits data but not eval_data", async (t) => {
  const { options } = await setUpTraining(t);
  const plan = await dryRun({ ...options, holdout: 0.5, eval_steps: 1, eval_data: options.data });
  t.true(plan.problems < ROWS.length);
  t.is(plan.eval_problems, ROWS.length);
});

test("held-out problems are not replayed from the same file", async (t) => {
  const { options } = await setUpTraining(t, { holdout: 0.5 });
  const plan = await dryRun({ ...options, replay_data: options.data });
  t.true(plan.problems < ROWS.length);
  t.is(plan.replay_examples, plan.problems);
});

test("evaluating on training problems throws unless eval_data is set", async (t) => {
  const { options } = await setUpTraining(t);
  const evaluated = { ...options, eval_steps: 1 };
  await t.throwsAsync(dryRun(evaluated), { message: /training problems.*--holdout.*--eval-data/ });
  const plan = await dryRun({ ...evaluated, holdout: 0.5 });
  t.is(plan.problems + plan.eval_problems, ROWS.length);
});

test("a dry run skips grading if the environment provides the score", async (t) => {
  const { options } = await setUpTraining(t);
  await writeLines(options.data, [{ prompt: "a" }]);
  const environment = () => ({ respond: () => [], fork: environment, score: () => 1 });
  t.like(await dryRun(options, { environment }), { problems: 1, reward: null });
});

test("an example's responses count towards the longest path", async (t) => {
  const { options } = await setUpTraining(t, { method: "sft" });
  const response = [{ role: "user", content: "a ".repeat(100) }];
  const rounds = [{ ...ROWS[0].rounds[0], response }, ROWS[0].rounds[1]];
  await writeLines(options.data, [{ prompt: "a", rounds }]);
  t.true((await dryRun(options)).memory.longest_trained_path > 100);
});
