// Runs `cerl train` from a package whose CUDA addon is the simulated one.
import { execFile } from "node:child_process";
import { cp, mkdir, readFile, rm, symlink } from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { promisify } from "node:util";
import test from "ava";
import { formatVariants } from "../../dist/lib/addon/variants.js";
import { readSafetensors } from "../../dist/lib/models/safetensors.js";
import { TOLERANCES } from "../cuda/native-model.js";
import { SMALL_BATCH_VARIANTS } from "../cuda/rollouts.js";
import { hashOutput, readLog, setUpTraining, writeReward } from "../resume/runs.js";
import { formatFlags } from "../support/cli.js";
import { readTensorValues } from "../support/engine.js";

async function createPackage(root) {
  await cp("dist/lib", join(root, "dist/lib"), { recursive: true });
  await cp("package.json", join(root, "package.json"));
  await mkdir(join(root, "build/cuda"), { recursive: true });
  for (const path of ["node_modules", "build/cpu"]) await symlink(resolve(path), join(root, path));
  await symlink(dirname(process.env.CERL_TEST_ADDON), join(root, "build/cuda/Release"));
  return (options, cacheName = "cache") =>
    promisify(execFile)(
      process.execPath,
      [join(root, "dist/lib/cli/main.js"), "train", ...formatFlags(options)],
      { env: { ...process.env, XDG_CACHE_HOME: join(root, cacheName) } },
    );
}

async function readValues(filePath) {
  const tensors = await Promise.all(
    [...(await readSafetensors(filePath)).values()].map(readTensorValues),
  );
  return tensors.flatMap((values) => [...values]);
}

const subtract = (left, right) => left.map((value, index) => value - right[index]);

test("CERL steps on CUDA match the CPU, and resume with their stored variants", async (t) => {
  // With a large epsilon, the update is a smooth function of the gradient.
  const settings = { method: "cerl", max_steps: 3, save_steps: 1, adam_epsilon: 0.1 };
  const { root, options } = await setUpTraining(t, settings);
  const train = await createPackage(root);
  const cpu = { ...options, reward: await writeReward(root) };
  const gpu = { ...cpu, device: "auto", dtype: "auto", output_dir: join(root, "gpu") };
  await train(cpu);
  await train({ ...gpu, kernel_variants: formatVariants(SMALL_BATCH_VARIANTS) });

  const checkpoint = join(gpu.output_dir, "checkpoint-3");
  t.like(JSON.parse(await readFile(join(checkpoint, "run-state.json"), "utf8")), {
    setup: { device: "cuda", dtype: "bfloat16" },
    counts: { updates: 3 },
    variants: SMALL_BATCH_VARIANTS,
  });
  const readTokenIds = async (run) => (await readLog(run, "rollouts.jsonl")).map(({ ids }) => ids);
  t.deepEqual(await readTokenIds(gpu), await readTokenIds(cpu));
  const [initial, actual, expected] = await Promise.all(
    [options.model, checkpoint, join(cpu.output_dir, "checkpoint-3")].map((directory) =>
      readValues(join(directory, "model.safetensors")),
    ),
  );
  const error =
    Math.hypot(...subtract(actual, expected)) / Math.hypot(...subtract(expected, initial));
  t.true(error <= TOLERANCES.bfloat16.gradient, `The weight update has relative error ${error}`);

  const uninterrupted = await hashOutput(gpu);
  for (const step of [2, 3])
    await rm(join(gpu.output_dir, `checkpoint-${step}`), { recursive: true });
  const { stderr } = await train(gpu, "empty-cache");
  t.regex(stderr, /Continuing from .*checkpoint-1/);
  t.notRegex(stderr, /Autotuned|round differently/);
  t.deepEqual(await hashOutput(gpu), uninterrupted);
});
