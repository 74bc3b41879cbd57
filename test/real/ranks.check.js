// Needs Open MPI. Every job stays on this machine: shared memory, and the loopback interface.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { cp, readdir, readFile, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import test from "ava";
import { lockDirectory } from "../../dist/lib/common/lock.js";
import { evaluate } from "../../dist/lib/eval/evaluate.js";
import { readSafetensors } from "../../dist/lib/models/safetensors.js";
import { countElements } from "../../dist/lib/models/tensor.js";
import { prepare } from "../../dist/lib/prepare/prepare.js";
import { verifyCheckpoint } from "../../dist/lib/train/checkpoint.js";
import {
  CLI,
  hashOutput,
  listCheckpoints,
  readLog,
  runTraining,
  setUpTraining,
  writeReward,
  writeTinyModel,
} from "../resume/runs.js";
import { formatFlags, isRunning } from "../support/cli.js";

const LOCAL_MPI = {
  OMPI_ALLOW_RUN_AS_ROOT: "1",
  OMPI_ALLOW_RUN_AS_ROOT_CONFIRM: "1",
  OMPI_MCA_rmaps_base_oversubscribe: "1",
  OMPI_MCA_hwloc_base_binding_policy: "none",
  OMPI_MCA_mpi_yield_when_idle: "1",
  OMPI_MCA_pml: "ob1",
  OMPI_MCA_btl: "self,vader",
  OMPI_MCA_btl_vader_single_copy_mechanism: "none",
  OMPI_MCA_oob_tcp_if_include: "lo",
  OMPI_MCA_ess_singleton_isolated: "1",
};
const JOB_TIMEOUT_MS = 240_000;
/** Relative to an array's norm. */
const TOLERANCE = 1e-4;
const POLL_MILLISECONDS = 20;

function startProcess(t, [program, ...args], options, env = {}) {
  const flags = formatFlags(options);
  const child = spawn(program, [...args, ...flags], {
    env: { ...process.env, ...LOCAL_MPI, ...env },
    timeout: JOB_TIMEOUT_MS,
  });
  t.teardown(() => child.kill());
  const ended = Promise.all([once(child, "close"), text(child.stdout), text(child.stderr)]).then(
    ([[code], stdout, stderr]) => ({ code, stdout, stderr }),
  );
  return { child, ended };
}

function launchRanks(t, ranks, command, options) {
  return startProcess(t, ["mpirun", "-n", String(ranks), process.execPath, CLI, command], options);
}

/** The result, which parses only if exactly one rank printed it. */
async function runSuccessfully(t, ranks, command, options) {
  const job = launchRanks(t, ranks, command, { ...options, json: true });
  const { code, stdout, stderr } = await job.ended;
  t.is(code, 0, stderr);
  return { result: JSON.parse(stdout), stderr };
}

/** Three layers, so that shards end inside layers. The larger epsilon keeps Adam from magnifying rounding. */
async function setUpRun(t, changes = {}, config = {}) {
  const { root, options } = await setUpTraining(t, {
    batch_size: 3,
    max_steps: 2,
    adam_epsilon: 1e-4,
  });
  await rm(options.model, { recursive: true });
  await writeTinyModel(options.model, { config: { num_hidden_layers: 3, ...config } });
  const runOptions = { ...options, reward: await writeReward(root), ...changes };
  return {
    root,
    options: runOptions,
    withOutputDirectory: (name) => ({ ...runOptions, output_dir: join(root, name) }),
  };
}

async function readValues(path) {
  const values = [];
  for (const tensor of (await readSafetensors(path)).values()) {
    const bytes = await tensor.read(0, countElements(tensor.shape));
    values.push(...new Float32Array(bytes.buffer));
  }
  return values;
}

/** The largest distance of the last weights or moments, each relative to its norm. */
async function computeDistance(left, right) {
  const weights = left.lora_r ? "adapter_model.safetensors" : "model.safetensors";
  const distances = [weights, "first-moment.bin", "second-moment.bin"].map(async (file) => {
    const read = (runOptions) =>
      readValues(join(runOptions.output_dir, `checkpoint-${runOptions.max_steps}`, file));
    const [first, second] = [await read(left), await read(right)];
    return Math.hypot(...first.map((value, index) => value - second[index])) / Math.hypot(...first);
  });
  return Math.max(...(await Promise.all(distances)));
}

/** The paths at which two JSON values differ by more than `TOLERANCE`. */
function findDifferences(left, right, path = "") {
  if (typeof left === "number" && typeof right === "number") {
    const close = Math.abs(left - right) <= TOLERANCE * Math.max(1, Math.abs(left));
    return close ? [] : [`${path}: ${left} and ${right}`];
  }
  if (!(left instanceof Object && right instanceof Object)) {
    return left === right ? [] : [`${path}: ${left} and ${right}`];
  }
  const keys = Object.keys({ ...left, ...right });
  return keys.flatMap((key) => findDifferences(left[key], right[key], `${path}/${key}`));
}

async function assertSameRun(t, singleRank, multiRank) {
  const distance = await computeDistance(singleRank, multiRank);
  t.log(`distance ${distance.toExponential(1)}`);
  t.true(distance < TOLERANCE);
  for (const log of ["metrics.jsonl", "rollouts.jsonl", "evals.jsonl"]) {
    if (!existsSync(join(singleRank.output_dir, log))) continue;
    // A prefix that problems on different ranks have in common is packed on each.
    const read = async (runOptions) =>
      (await readLog(runOptions, log)).map(({ packed_tokens, ...rest }) => rest);
    t.deepEqual(findDifferences(await read(singleRank), await read(multiRank), log), []);
  }
}

async function waitUntil(predicate) {
  for (; ; await setTimeout(POLL_MILLISECONDS)) {
    const result = await predicate();
    if (result) return result;
  }
}

/** Starts a long job, waits for three steps, and returns it with its ranks' process ids. */
async function startLongJob(t, options) {
  const job = launchRanks(t, 2, "train", options);
  const log = join(options.output_dir, "metrics.jsonl");
  const countSteps = async () =>
    existsSync(log) && (await readLog(options, "metrics.jsonl")).length;
  await waitUntil(async () => !isRunning(job.child) || (await countSteps()) >= 3);
  const { pid } = job.child;
  const children = await readFile(`/proc/${pid}/task/${pid}/children`, "utf8");
  return { ...job, pids: children.trim().split(" ").map(Number) };
}

const CASES = {
  "CERL with replay and evaluations on two ranks": [2, { replay_size: 2, eval_steps: 2 }],
  "GRPO with two iterations and an untied head on three ranks": [
    3,
    { method: "grpo", num_iterations: 2, batch_size: 4, weight_decay: 0.1 },
    { tie_word_embeddings: false },
  ],
  "CERL on three ranks, one with nothing to train,": [3, { batch_size: 2, offload: "all" }],
  "LoRA on two ranks": [2, { lora_r: 8 }],
};

for (const [name, [ranks, changes, config]] of Object.entries(CASES)) {
  test.serial(`${name} makes the updates and logs of one process`, async (t) => {
    const { options, withOutputDirectory } = await setUpRun(t, changes, config);
    const { data } = options;
    const extraOptions = changes.replay_size ? { replay_data: data, eval_data: data } : {};
    await runTraining({ ...options, ...extraOptions });
    t.true((await readLog(options, "metrics.jsonl")).every((line) => line.grad_norm > 0));
    await runSuccessfully(t, ranks, "train", { ...withOutputDirectory("ranks"), ...extraOptions });
    await assertSameRun(t, options, withOutputDirectory("ranks"));
  });
}

test.serial("omitting one rank's problems exceeds the tolerance", async (t) => {
  const { options, withOutputDirectory } = await setUpRun(t);
  await runTraining(options);
  await runTraining({ ...withOutputDirectory("fewer"), batch_size: 2 });
  t.true((await computeDistance(options, withOutputDirectory("fewer"))) > 100 * TOLERANCE);
});

// With one problem a step there is no sum to round, so even bfloat16 must agree to the bit.
test.serial("sharded float32 master weights save and resume exactly", async (t) => {
  const changes = { method: "sft", dtype: "bfloat16", batch_size: 1, max_grad_norm: 0 };
  const { options, withOutputDirectory } = await setUpRun(t, {
    ...changes,
    max_steps: 4,
    save_steps: 2,
  });
  await runTraining(options);
  const resumed = withOutputDirectory("resumed");
  await cp(options.output_dir, resumed.output_dir, { recursive: true });
  await rm(join(resumed.output_dir, "checkpoint-4"), { recursive: true });
  await runSuccessfully(t, 2, "train", resumed);
  t.is(await computeDistance(options, resumed), 0);
});

test.serial(
  "a run saved on two ranks resumes on one and on three, and exactly on two",
  async (t) => {
    const { options, withOutputDirectory } = await setUpRun(t, {
      max_steps: 4,
      save_steps: 2,
    });
    await runSuccessfully(t, 2, "train", options);
    for (const ranks of [1, 2, 3]) {
      const resumed = withOutputDirectory(`on-${ranks}`);
      await cp(options.output_dir, resumed.output_dir, { recursive: true });
      await rm(join(resumed.output_dir, "checkpoint-4"), { recursive: true });
      const { stderr } = await runSuccessfully(t, ranks, "train", resumed);
      t.is(stderr.match(/Continuing from .*checkpoint-2/g).length, 1);
      t.is(/the number of ranks was 2/.test(stderr), ranks !== 2);
      await assertSameRun(t, options, resumed);
      if (ranks === 2) t.deepEqual(await hashOutput(resumed), await hashOutput(options));
    }
  },
);

const STOPS = {
  "SIGTERM to one rank": ({ pids }) => process.kill(pids[1], "SIGTERM"),
  "SIGTERM to every rank": ({ pids }) => pids.map((pid) => process.kill(pid, "SIGTERM")),
  "SIGUSR2 to mpirun": ({ child }) => child.kill("SIGUSR2"),
};

for (const [name, stop] of Object.entries(STOPS)) {
  test.serial(`${name} saves the last completed step`, async (t) => {
    const { options } = await setUpRun(t, { max_steps: 100_000, save_steps: 100_000 });
    const job = await startLongJob(t, options);
    stop(job);
    const { code, stderr } = await job.ended;
    t.not(code, 0);
    t.is(stderr.match(/Stopped by SIG/g).length, 1, stderr);
    const { step } = (await readLog(options, "metrics.jsonl")).at(-1);
    t.deepEqual(await listCheckpoints(options), [`checkpoint-${step}`]);
    t.is((await verifyCheckpoint(options.output_dir, step, () => false)).step, step);
  });
}

test.serial("a killed rank ends the job, and the run resumes from its checkpoint", async (t) => {
  const { options } = await setUpRun(t, { max_steps: 100_000, save_steps: 2 });
  const { child, pids, ended } = await startLongJob(t, options);
  process.kill(pids[1], "SIGKILL");
  t.not((await ended).code, 0);
  t.false(child.killed, "it ended by itself, not at the time limit");
  // mpirun may exit before the rank that it killed has.
  const unlock = await waitUntil(() => lockDirectory(options.output_dir).catch(() => undefined));
  await unlock();
  const max_steps = (await readLog(options, "metrics.jsonl")).length + 1;
  const { warnings, trainedSteps } = await runTraining({ ...options, max_steps });
  t.regex(warnings, /Continuing from/);
  t.notRegex(warnings, /corrupt/);
  t.is(trainedSteps.at(-1), max_steps);
});

test.serial("a single failing rank is named and ends the job", async (t) => {
  const { root, options } = await setUpRun(t);
  const failing = 'if (process.env.OMPI_COMM_WORLD_RANK === "1") throw new Error("no licence");';
  const rewards = {
    loading: `${failing} export default () => 1;`,
    grading: `export default () => { ${failing} return 1; };`,
  };
  for (const [name, source] of Object.entries(rewards)) {
    const reward = join(root, `${name}.mjs`);
    await writeFile(reward, source);
    const { code, stderr } = await launchRanks(t, 2, "train", { ...options, reward }).ended;
    t.is(code, 1, stderr);
    t.regex(stderr, /cerl: Rank 1: .*no licence/s);
  }
});

test.serial("evaluation on three ranks gives the samples and metrics of one process", async (t) => {
  const { root, options } = await setUpRun(t);
  const { batch_size, max_steps, learning_rate, adam_epsilon, save_rollouts, ...rest } = options;
  const singleRank = { ...rest, num_samples: 2, audits: true };
  const multiRank = { ...singleRank, output_dir: join(root, "ranks") };
  const evaluation = await evaluate(singleRank);
  t.is(evaluation.counts.samples, 10);
  t.deepEqual((await runSuccessfully(t, 3, "eval", multiRank)).result, evaluation);
  t.deepEqual(
    await readLog(multiRank, "samples.jsonl"),
    await readLog(singleRank, "samples.jsonl"),
  );
});

test.serial("prepare on two ranks samples the rounds of one process", async (t) => {
  const { root, options } = await setUpRun(t);
  const { model, data, reward, device, dtype, threads, memory_gb } = options;
  await writeFile(reward, "export default () => 1;");
  const tokenLimits = {
    max_thought_tokens: 64,
    max_state_tokens: 64,
    max_rounds: 3,
    num_attempts: 16,
  };
  const shared = { model, data, reward, device, dtype, threads, memory_gb, ...tokenLimits };
  const withOutput = (name) => ({ ...shared, source: "scaffold", output: join(root, name) });
  await prepare(withOutput("alone.jsonl"));
  await runSuccessfully(t, 2, "prepare", withOutput("ranks.jsonl"));
  const directory = { output_dir: root };
  t.deepEqual(await readLog(directory, "ranks.jsonl"), await readLog(directory, "alone.jsonl"));
});

test.serial("compare goes from a stock model to its report on two ranks", async (t) => {
  const { options } = await setUpRun(t);
  const { result } = await runSuccessfully(t, 2, "compare", {
    ...options,
    eval_data: options.data,
    arms: "warm_start,grpo,cerl",
    max_thought_tokens: 6,
    sft_steps: 2,
  });
  t.deepEqual(Object.keys(result.arms), ["warm_start", "grpo", "cerl"]);
  t.true(result.sampled_tokens.grpo >= result.sampled_tokens.cerl);
  t.true((await readdir(options.output_dir)).includes("report.html"));
});

test.serial("an unsupported launch fails and writes nothing", async (t) => {
  const { root, options } = await setUpRun(t);
  const startSlurmTask = (env) =>
    startProcess(t, [process.execPath, CLI, "train"], options, {
      SLURM_STEP_NUM_TASKS: "2",
      ...env,
    }).ended;
  const unjoined = await startSlurmTask({});
  t.is(unjoined.code, 1);
  t.regex(unjoined.stderr, /Open MPI joined 1 .*srun --mpi=pmix/);

  await writeFile(join(root, "libmpi.so.40"), "");
  const unloadable = await startSlurmTask({ LD_LIBRARY_PATH: root });
  t.is(unloadable.code, 1);
  t.regex(unloadable.stderr, /Cannot join the 2 ranks: .*apt install openmpi-bin/);
  t.false(existsSync(options.output_dir));

  const single = await launchRanks(t, 2, "generate", { model: options.model, prompt: "a" }).ended;
  t.is(single.code, 1);
  t.regex(single.stderr, /`cerl generate` is for a single process/);
});
