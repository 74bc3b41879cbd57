import type { ExecutionContext } from "../common/progress.js";
import type { Engine } from "../engine/engine.js";
import { packSequences, type TrainingSequence } from "../engine/pack.js";
import { createRandomModel } from "../models/random.js";
import type { ModelSource } from "../models/types.js";
import { lossBenchOptions } from "../options/bench.js";
import { type OptionsInput, parseOptions } from "../options/parse.js";
import {
  createRandomIds,
  createRandomPrompt,
  mergeSizes,
  setUpBenchmark,
} from "./benchmark-model.js";
import { type Benchmark, runBenchmark } from "./measurement.js";
import { measureThroughput, type Workload } from "./workloads.js";

const DEFAULT_ROW_COUNTS = { cpu: 1024, cuda: 8192 };
/** The default on a GPU: the size of published fused-loss benchmarks. */
const LARGE_HEAD = { hidden_size: 4096, vocab_size: 131_072 };
const MIN_LAYER_WIDTH = 64;
const LOSS_SPEC = { epsilonLow: 0.2, epsilonHigh: 0.2, beta: 0.03 };

export type LossBenchmark = Benchmark<{ rows: number; hidden_size: number; vocab_size: number }>;

/** One layer with one small attention head, so that the loss dominates a pass. */
function createHeadOnlyModel(headSizes: typeof LARGE_HEAD): Promise<ModelSource> {
  const config = {
    ...headSizes,
    num_hidden_layers: 1,
    num_attention_heads: 1,
    head_dim: MIN_LAYER_WIDTH,
    intermediate_size: MIN_LAYER_WIDTH,
    tie_word_embeddings: true,
    dtype: "bfloat16",
  };
  return createRandomModel({ config, seed: 0, tags: false });
}

function createLossWorkload(engine: Engine, rowCount: number): Workload {
  const { tokenizerSize } = engine;
  const sequences = createRandomIds(tokenizerSize, rowCount, "targets").map(
    (id, rowIndex): TrainingSequence => ({
      context: createRandomPrompt(engine, 1, rowIndex),
      ids: [id],
      logprobs: [-Math.log(tokenizerSize)],
      supervised: false,
      temperature: 1,
      weight: 1 / rowCount,
      advantage: rowIndex % 2 === 0 ? 1 : -1,
    }),
  );
  const batches = packSequences(sequences, engine.plan, false);
  return () =>
    measureThroughput(rowCount, async () => {
      for (const { batch } of batches) await engine.forwardBackward(batch, "gradient", LOSS_SPEC);
    });
}

/** Times the fused GRPO loss, with the gradients of its inputs and of the head. */
export async function benchLoss(
  rawOptions: OptionsInput<typeof lossBenchOptions> = {},
  executionContext: ExecutionContext = {},
): Promise<LossBenchmark> {
  const options = parseOptions(lossBenchOptions, rawOptions);
  const setup = await setUpBenchmark(options, executionContext);
  const { hiddenSize, vocabSize } = setup.model.architecture;
  const usesLargeHead = setup.device.kind === "cuda" && options.model === undefined;
  const defaultHeadSizes = usesLargeHead
    ? LARGE_HEAD
    : { hidden_size: hiddenSize, vocab_size: vocabSize };
  const headSizes = mergeSizes(defaultHeadSizes, options);
  const rows = options.rows ?? DEFAULT_ROW_COUNTS[setup.device.kind];
  setup.model = { ...(await createHeadOnlyModel(headSizes)), name: "a head with random weights" };
  return runBenchmark(setup, { rows, ...headSizes }, { optimizer: true }, (engine, roofline) => [
    {
      name: "loss and its gradients",
      workload: createLossWorkload(engine, rows),
      limitSeconds: roofline.computeLossSeconds(rows),
    },
  ]);
}
