import type { ExecutionContext } from "../common/progress.js";
import { rolloutBenchOptions } from "../options/bench.js";
import { type OptionsInput, parseOptions } from "../options/parse.js";
import { checkTokenCounts, mergeSizes, setUpBenchmark } from "./benchmark-model.js";
import { type Benchmark, runBenchmark } from "./measurement.js";
import { createDecodeWorkload, createPrefillWorkload } from "./workloads.js";

const DEFAULT_SIZES = {
  cpu: { prompts: 1, samples: 32, prompt_tokens: 256, new_tokens: 64 },
  cuda: { prompts: 16, samples: 32, prompt_tokens: 1024, new_tokens: 256 },
};

export type RolloutBenchmark = Benchmark<typeof DEFAULT_SIZES.cpu>;

/** Times the decoding of groups, the decoding of one sequence, and prefill. */
export async function benchRollout(
  rawOptions: OptionsInput<typeof rolloutBenchOptions> = {},
  executionContext: ExecutionContext = {},
): Promise<RolloutBenchmark> {
  const options = parseOptions(rolloutBenchOptions, rawOptions);
  const setup = await setUpBenchmark(options, executionContext);
  const sizes = mergeSizes(DEFAULT_SIZES[setup.device.kind], options);
  const { prompts, samples, prompt_tokens: promptTokens, new_tokens: newTokens } = sizes;
  const tokenCount = prompts * (promptTokens + samples * newTokens);
  checkTokenCounts(setup.model, promptTokens + newTokens + 1, tokenCount);
  const { signal } = executionContext;

  return runBenchmark(setup, sizes, { share: options.share }, (engine, roofline) => {
    const createDecodeCase = (name: string, prompts: number, samples: number) => ({
      name,
      workload: createDecodeWorkload(engine, { prompts, samples, promptTokens, newTokens }, signal),
      limitSeconds: roofline.computeDecodeSeconds(
        { count: prompts * samples, tokens: newTokens, context: promptTokens },
        prompts * promptTokens,
      ),
    });
    const promptSegments = [{ count: prompts, tokens: promptTokens, context: 0 }];
    return [
      createDecodeCase("group decode", prompts, samples),
      createDecodeCase("single decode", 1, 1),
      {
        name: "prefill",
        workload: createPrefillWorkload(engine, { prompts, promptTokens }, signal),
        limitSeconds: roofline.computeForwardSeconds(promptSegments, prompts),
      },
    ];
  });
}
