import { once } from "node:events";
import { CerlError } from "../common/errors.js";
import type { GradedRow } from "../eval/grade-file.js";
import {
  erasureBenchOptions,
  lossBenchOptions,
  rolloutBenchOptions,
  stepBenchOptions,
  trainBenchOptions,
} from "../options/bench.js";
import { compareOptions, demoOptions } from "../options/compare.js";
import { gradeFileOptions } from "../options/data.js";
import { evalOptions } from "../options/eval.js";
import { exportOptions } from "../options/export.js";
import { generateOptions } from "../options/generate.js";
import { parseOptions } from "../options/parse.js";
import { prepareOptions } from "../options/prepare.js";
import { reportOptions } from "../options/report.js";
import { serveOptions } from "../options/serve.js";
import { dryRunOptions, trainOptions } from "../options/train.js";
import { type Command, defineCommand } from "./command.js";

function formatGradedRow({ origin, correct, score, extracted }: GradedRow): string {
  const result = score === null ? "unscored" : correct ? "right" : score === 0 ? "wrong" : score;
  return `${origin}\t${result}\t${extracted?.replace(/\s+/g, " ") ?? ""}`.trimEnd();
}

/** In `--help` order. */
export const COMMANDS: readonly Command[] = [
  defineCommand({
    name: "demo",
    summary: "Compare CERL with its baselines on a tiny model and task, with no download",
    fields: demoOptions,
    async run(options, { executionContext, print }) {
      const { demo } = await import("../compare/demo.js");
      const { formatComparison } = await import("../compare/format.js");
      print(await demo(options, executionContext), formatComparison);
    },
  }),
  defineCommand({
    name: "prepare",
    summary: "Create cold-start rounds from solutions, reasoning traces or the scaffold",
    fields: prepareOptions,
    distributed: true,
    async run(options, { executionContext, print }) {
      const { prepare } = await import("../prepare/prepare.js");
      const { formatSummary } = await import("../prepare/summary.js");
      print(await prepare(options, executionContext), formatSummary);
    },
  }),
  defineCommand({
    name: "train",
    summary: "Train with CERL, GRPO or SFT; rerun the command to resume",
    fields: { ...trainOptions, ...dryRunOptions },
    distributed: true,
    async run({ dry_run, card, ranks, ...options }, { executionContext, print }) {
      const planOptions = { dry_run, card, ranks };
      const { dry_run: isDryRun, ...planTarget } = parseOptions(dryRunOptions, planOptions);
      if (planTarget.card !== undefined || planTarget.ranks !== undefined) {
        if (!isDryRun || !planTarget.card) {
          throw new CerlError("card and ranks only apply to a plan. Pass --dry-run and --card.");
        }
        const { cardPlan, formatGpuPlan } = await import("../train/gpu-plan.js");
        const plan = await cardPlan(
          options,
          { ...planTarget, card: planTarget.card },
          executionContext,
        );
        return print(plan, formatGpuPlan);
      }
      if (isDryRun) {
        const { dryRun, formatDryRun } = await import("../train/dry-run.js");
        return print(await dryRun(options, executionContext), formatDryRun);
      }
      const { train } = await import("../train/train.js");
      const result = await train(options, executionContext);
      print(result, () => `Trained ${result.steps} steps. The model is in ${result.checkpoint}`);
    },
  }),
  defineCommand({
    name: "eval",
    summary: "Measure how much a model's answers depend on its hidden thoughts",
    fields: evalOptions,
    distributed: true,
    async run(options, { executionContext, print }) {
      const { evaluate } = await import("../eval/evaluate.js");
      const { formatEvaluations } = await import("../eval/table.js");
      const evaluation = await evaluate(options, executionContext);
      print(evaluation, () => formatEvaluations([{ label: options.model, evaluation }]));
    },
  }),
  defineCommand({
    name: "compare",
    summary: "Run cold start, CERL, baselines, evaluation and report on a stock model",
    fields: compareOptions,
    distributed: true,
    async run(options, { executionContext, print }) {
      const { compare } = await import("../compare/compare.js");
      const { formatComparison } = await import("../compare/format.js");
      print(await compare(options, executionContext), formatComparison);
    },
  }),
  defineCommand({
    name: "generate",
    summary: "Reply to a prompt or a file of prompts, erasing each thought",
    fields: generateOptions,
    async run(options, { executionContext, print }) {
      const { generate } = await import("../api/generate.js");
      for await (const reply of generate(options, executionContext)) {
        print(reply, () => {
          const lines = reply.segments.map(({ kind, text }) =>
            kind === "thought" ? `<think> ${text.trim()} </think>` : text.trim(),
          );
          if (reply.finish_reason !== "stop") lines.push(`[unfinished: ${reply.finish_reason}]`);
          return (options.prompt === undefined ? [...lines, ""] : lines).join("\n");
        });
      }
    },
  }),
  defineCommand({
    name: "grade",
    summary: "Grade a file of completions against their answers",
    fields: gradeFileOptions,
    async run(options, { executionContext, print }) {
      const { grade } = await import("../api/grade.js");
      const rows = await grade(options, executionContext);
      for (const row of rows) print(row, formatGradedRow);
      const scoredRows = rows.filter(({ score }) => score !== null);
      const correctCount = scoredRows.filter(({ correct }) => correct).length;
      executionContext.onNotice?.(
        `${correctCount} of ${scoredRows.length} scored rows are correct.`,
      );
    },
  }),
  defineCommand({
    name: "report",
    summary: "Write an HTML report of evaluations, runs or a comparison",
    operands: "<directories...>",
    fields: reportOptions,
    async run(options, { executionContext, operands, print }) {
      const { writeReport } = await import("../report/report.js");
      const result = await writeReport({ ...options, folders: operands }, executionContext);
      print(result, () => `The report is in ${result.output}`);
    },
  }),
  defineCommand({
    name: "serve",
    summary: "Serve a model over the OpenAI protocol, erasing each thought",
    fields: serveOptions,
    async run(options, { executionContext, print }) {
      const { serve } = await import("../serve/serve.js");
      await using server = await serve(options, executionContext);
      const { url, model } = server;
      print({ url, model: model.name }, () => `Serving ${model.name} at ${url}`);
      const { signal } = executionContext;
      if (signal && !signal.aborted) await once(signal, "abort");
    },
  }),
  defineCommand({
    name: "export",
    summary: "Export a checkpoint, or a run's latest, as a Hugging Face directory",
    operands: "<checkpoint>",
    fields: exportOptions,
    async run(options, { executionContext, operands: [checkpoint], print }) {
      const { exportModel } = await import("../export/export.js");
      const result = await exportModel({ ...options, checkpoint }, executionContext);
      const lines = [
        `Exported ${result.checkpoint} to ${result.output_dir} in ${result.dtype}.`,
        `The reloaded export has identical log-probabilities on ${result.checked_tokens} tokens.`,
        "Other engines do not erase thoughts within a reply. See the model card.",
      ];
      print(result, () => lines.join("\n"));
    },
  }),
  defineCommand({
    name: "bench erasure",
    summary: "Compare retaining thoughts with three erasure policies",
    fields: erasureBenchOptions,
    async run(options, { executionContext, print }) {
      const { benchErasure } = await import("../bench/erasure.js");
      const { formatErasure } = await import("../bench/tables.js");
      print(await benchErasure(options, executionContext), formatErasure);
    },
  }),
  defineCommand({
    name: "bench rollout",
    summary: "Time decoding and prefill",
    fields: rolloutBenchOptions,
    async run(options, { executionContext, print }) {
      const { benchRollout } = await import("../bench/rollout.js");
      const { formatRates } = await import("../bench/tables.js");
      print(await benchRollout(options, executionContext), formatRates);
    },
  }),
  defineCommand({
    name: "bench train",
    summary: "Time the forward and backward passes",
    fields: trainBenchOptions,
    async run(options, { executionContext, print }) {
      const { benchTrain } = await import("../bench/train.js");
      const { formatRates } = await import("../bench/tables.js");
      print(await benchTrain(options, executionContext), formatRates);
    },
  }),
  defineCommand({
    name: "bench loss",
    summary: "Time the fused GRPO loss and its gradients",
    fields: lossBenchOptions,
    async run(options, { executionContext, print }) {
      const { benchLoss } = await import("../bench/loss.js");
      const { formatRates } = await import("../bench/tables.js");
      print(await benchLoss(options, executionContext), formatRates);
    },
  }),
  defineCommand({
    name: "bench step",
    summary: "Time complete CERL steps, by phase",
    fields: stepBenchOptions,
    async run(options, { executionContext, print }) {
      const { benchStep } = await import("../bench/step.js");
      const { formatStep } = await import("../bench/tables.js");
      print(await benchStep(options, executionContext), formatStep);
    },
  }),
  defineCommand({
    name: "doctor",
    summary: "Show the devices and versions, and run the GPU's self-test",
    fields: {},
    async run(_, { print }) {
      const { diagnose } = await import("../addon/diagnose.js");
      const { isGpuPresent } = await import("../addon/gpu-presence.js");
      const { loadDevice } = await import("../addon/load.js");
      const { checkDevice } = await import("../engine/device-check.js");
      const { formatGib } = await import("../engine/memory-plan.js");
      const report = diagnose();
      const isAvailable = (kind: string) =>
        report.devices.some((device) => device.kind === kind && device.available);
      // The CPU back end computes the reference results.
      const selfTest =
        isAvailable("cuda") && isAvailable("cpu") ? await checkDevice(loadDevice("cuda")) : null;
      print({ ...report, self_test: selfTest }, () => {
        const devices = report.devices.map((device) => {
          if (!device.available) return `${device.kind}: not available. ${device.problem}`;
          const memory = `${formatGib(device.free_bytes)} of ${formatGib(device.total_bytes)} free`;
          return `${device.kind}: ${device.name}; ${memory}; dtype ${device.dtype}; ${device.details}`;
        });
        const results = (selfTest?.results ?? []).map(
          ({ dtype, shape, kernel_variants, failure }) =>
            `self-test ${failure ? `FAILED in ${failure}` : "passed"}: ${dtype}, ${shape}; ${kernel_variants}`,
        );
        const hostSummary = `Node ${report.node}, ${report.platform}, ${report.cores} cores`;
        return [`cerl ${report.cerl}, ${hostSummary}`, ...devices, ...results].join("\n");
      });
      const isUsable = selfTest ? selfTest.passed : isAvailable("cpu") && !isGpuPresent();
      if (!isUsable) process.exitCode = 1;
    },
  }),
];
