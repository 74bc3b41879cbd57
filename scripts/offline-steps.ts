// The steps of the offline bundle.
import { join } from "node:path";
import { ROOT } from "./paths.js";

export interface Step {
  name: string;
  /** The expected time on an H100. The time limit is divided in proportion to it. */
  expectedSeconds: number;
  command: string[];
  /** Whether stdout is JSON, which is then stored separately from the log. */
  json?: boolean;
  /** Whether the step accepts `--limit-gbps` and `--limit-gflops`. */
  usesLimits?: boolean;
  /** Whether the step is untimed, and so may run in parallel with adjacent concurrent steps. */
  concurrent?: boolean;
  gpuOnly?: boolean;
}

export function createNodeCommand(scriptPath: string, ...args: string[]): string[] {
  return [process.execPath, join(ROOT, "dist", scriptPath), ...args];
}

/** Returns the steps for `device`, in descending order of priority. */
export function listSteps(device: string, outputDirectory: string, benchArgs: string[]): Step[] {
  const createCliCommand = (...args: string[]) => createNodeCommand("lib/cli/main.js", ...args);
  const createBenchStep = (name: string, expectedSeconds: number, ...args: string[]): Step => {
    const command = createCliCommand("bench", ...args, "--device", device, "--json", ...benchArgs);
    return { name, expectedSeconds, command, json: true, usesLimits: true };
  };
  const createTestCommand = (mode: string) => createNodeCommand("scripts/test-cuda.js", mode);
  const peer = [process.env.PYTHON ?? "python3", join(ROOT, "bench/flat_peer.py")];
  const demoDirectory = join(outputDirectory, "demo");
  const doctorCommand = createCliCommand("doctor", "--json");
  const demoCommand = createCliCommand("demo", "--device", device, "--output-dir", demoDirectory);
  const resume = createNodeCommand("scripts/kill-and-resume.js", join(demoDirectory, "cerl.yaml"));
  const kernelsCommand = createNodeCommand("bench/kernels.js");
  const erasure = createCliCommand("bench", "erasure", "--device", device, "--output-dir");
  const isGpu = device === "cuda";
  const checkStep = { expectedSeconds: 25, concurrent: true };
  const steps: Step[] = [
    { name: "doctor", expectedSeconds: 10, command: doctorCommand, json: true },
    { ...checkStep, name: "tests", command: createTestCommand(isGpu ? "gpu-suite" : "cpu") },
    { ...checkStep, name: "sanitizer", command: createTestCommand("gpu-sanitizer"), gpuOnly: true },
    { ...checkStep, name: "peer-compile", command: [...peer, "--compile-only"], gpuOnly: true },
    { name: "demo", expectedSeconds: 90, command: demoCommand },
    { name: "resume", expectedSeconds: 20, command: [...resume, join(outputDirectory, "resume")] },
    createBenchStep("reference-step", 60, "step", "--kind", "reference"),
    { name: "peer", expectedSeconds: 50, command: peer, json: true, gpuOnly: true },
    { name: "kernels", expectedSeconds: 25, command: kernelsCommand, gpuOnly: true },
    createBenchStep("default-step", 35, "step", "--kind", "default"),
    createBenchStep("train", 15, "train"),
    createBenchStep("loss", 15, "loss"),
    createBenchStep("rollout", 25, "rollout"),
    createBenchStep("flat-step", 55, "step", "--kind", "reference", "--no-share"),
    { name: "erasure", expectedSeconds: 80, command: [...erasure, outputDirectory, ...benchArgs] },
  ];
  return steps.filter((step) => isGpu || !step.gpuOnly);
}
