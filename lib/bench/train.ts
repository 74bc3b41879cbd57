import type { ExecutionContext } from "../common/progress.js";
import { trainBenchOptions } from "../options/bench.js";
import { type OptionsInput, parseOptions } from "../options/parse.js";
import { checkTokenCounts, mergeSizes, setUpBenchmark } from "./benchmark-model.js";
import { type Benchmark, runBenchmark } from "./measurement.js";
import { createTrainingWorkload } from "./workloads.js";

const DEFAULT_SIZES = {
  cpu: { sequences: 2, sequence_tokens: 512 },
  cuda: { sequences: 32, sequence_tokens: 1024 },
};

export type TrainBenchmark = Benchmark<typeof DEFAULT_SIZES.cpu>;

/** Times the forward pass, the loss and the backward pass over unrelated sequences. */
export async function benchTrain(
  rawOptions: OptionsInput<typeof trainBenchOptions> = {},
  executionContext: ExecutionContext = {},
): Promise<TrainBenchmark> {
  const setup = await setUpBenchmark(parseOptions(trainBenchOptions, rawOptions), executionContext);
  const sizes = mergeSizes(DEFAULT_SIZES[setup.device.kind], setup.options);
  const { sequences, sequence_tokens: tokens } = sizes;
  checkTokenCounts(setup.model, tokens, sequences * tokens);
  const segments = [{ count: sequences, tokens, context: 0 }];
  return runBenchmark(setup, sizes, { optimizer: true }, (engine, roofline) => [
    {
      name: "forward and backward",
      workload: createTrainingWorkload(engine, { sequences, tokens }),
      limitSeconds: roofline.computeGradientSeconds(segments, sequences * tokens),
    },
  ]);
}
