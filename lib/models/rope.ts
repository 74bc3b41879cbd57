import { z } from "zod";
import { CerlError } from "../common/errors.js";
import { isObject, type JsonObject, parseWithSchema } from "../common/json.js";

const DEFAULT_THETA = 10_000;
const YARN_BETA_FAST = 32;
const YARN_BETA_SLOW = 1;
const YARN_SCALE_SLOPE = 0.1;
const YARN_MIN_RAMP = 0.001;

const positiveSchema = z.number().positive();
const baseSchema = z.object({ rope_theta: z.number().gt(1) });
const linearSchema = baseSchema.extend({ factor: positiveSchema });
const llama3Schema = linearSchema.extend({
  low_freq_factor: positiveSchema,
  high_freq_factor: positiveSchema,
  original_max_position_embeddings: positiveSchema,
});
const yarnSchema = baseSchema.extend({
  factor: positiveSchema.nullish(),
  original_max_position_embeddings: positiveSchema,
  attention_factor: positiveSchema.nullish(),
  mscale: z.number().nullish(),
  mscale_all_dim: z.number().nullish(),
  beta_fast: z.number().nullish(),
  beta_slow: z.number().nullish(),
  truncate: z.boolean().default(true),
});

type Llama3Settings = z.infer<typeof llama3Schema>;
type YarnSettings = z.infer<typeof yarnSchema>;

// PyTorch rounds every step to float32. One ULP of a frequency is 0.002 radians at position 30,000.
const toFloat32 = Math.fround;

/** Returns `theta ** (2i / headDim)` for each dimension pair i. */
function computePeriods(theta: number, headDim: number): Float32Array {
  return Float32Array.from(
    { length: headDim / 2 },
    (_, pairIndex) => toFloat32(theta) ** toFloat32((2 * pairIndex) / headDim),
  );
}

/** PyTorch computes scalar / tensor as reciprocal(tensor) * scalar. */
function divideScalar(scalar: number, tensor: number): number {
  return toFloat32(toFloat32(1 / tensor) * toFloat32(scalar));
}

function computeLlama3Frequency(frequency: number, settings: Llama3Settings): number {
  const { low_freq_factor: low, high_freq_factor: high } = settings;
  const originalLength = settings.original_max_position_embeddings;
  const factor = toFloat32(settings.factor);
  const wavelength = divideScalar(2 * Math.PI, frequency);
  if (wavelength > toFloat32(originalLength / low)) return frequency / factor;
  if (wavelength < toFloat32(originalLength / high)) return frequency;
  const unscaledWeight = toFloat32(
    toFloat32(divideScalar(originalLength, wavelength) - toFloat32(low)) / toFloat32(high - low),
  );
  return (
    toFloat32(toFloat32(toFloat32(1 - unscaledWeight) * frequency) / factor) +
    toFloat32(unscaledWeight * frequency)
  );
}

function computeYarnRope(settings: YarnSettings, headDim: number, maxPositions: number) {
  const { rope_theta: theta, original_max_position_embeddings: originalLength } = settings;
  const factor = settings.factor ?? maxPositions / originalLength;

  const findCorrectionDim = (rotationCount: number): number =>
    (headDim * Math.log(originalLength / (rotationCount * 2 * Math.PI))) / (2 * Math.log(theta));
  const fastDim = findCorrectionDim(settings.beta_fast || YARN_BETA_FAST);
  const slowDim = findCorrectionDim(settings.beta_slow || YARN_BETA_SLOW);
  const low = Math.max(settings.truncate ? Math.floor(fastDim) : fastDim, 0);
  const high = Math.min(settings.truncate ? Math.ceil(slowDim) : slowDim, headDim - 1);
  const rampWidth = toFloat32(high - low || YARN_MIN_RAMP);
  const frequencies = computePeriods(theta, headDim).map((period, pairIndex) => {
    const ramp = toFloat32(toFloat32(pairIndex - toFloat32(low)) / rampWidth);
    const unscaledWeight = toFloat32(1 - Math.min(Math.max(ramp, 0), 1));
    const scaledFrequency = divideScalar(1, toFloat32(toFloat32(factor) * period));
    return (
      toFloat32(scaledFrequency * toFloat32(1 - unscaledWeight)) +
      toFloat32(divideScalar(1, period) * unscaledWeight)
    );
  });

  const computeMscale = (weight: number): number =>
    factor <= 1 ? 1 : YARN_SCALE_SLOPE * weight * Math.log(factor) + 1;
  const { mscale, mscale_all_dim: mscaleAll } = settings;
  const defaultScale =
    mscale && mscaleAll ? computeMscale(mscale) / computeMscale(mscaleAll) : computeMscale(1);
  return {
    frequencies,
    scale: settings.attention_factor ?? defaultScale,
    // Qwen's documentation enables YaRN without increasing max_position_embeddings.
    contextLength: Math.max(maxPositions, Math.floor(originalLength * factor)),
  };
}

/** Normalizes the config's RoPE settings to the `rope_parameters` format. */
function getRopeParameters(config: JsonObject): JsonObject {
  const parameters =
    [config.rope_scaling, config.rope_parameters]
      .filter(isObject)
      .find((settings) => Object.keys(settings).length > 0) ?? {};
  return {
    ...parameters,
    rope_type: parameters.rope_type ?? parameters.type ?? "default",
    rope_theta: parameters.rope_theta ?? config.rope_theta ?? DEFAULT_THETA,
  };
}

/** Adds the RoPE settings in the formats of both Transformers 4 and 5. */
export function addBothRopeFormats(config: JsonObject): JsonObject {
  const parameters = getRopeParameters(config);
  const { rope_theta, ...scaling } = parameters;
  return {
    ...config,
    rope_theta,
    rope_scaling: scaling.rope_type === "default" ? null : scaling,
    rope_parameters: parameters,
  };
}

export function parseRope(
  config: JsonObject,
  headDim: number,
  maxPositions: number,
  sourceLocation: string,
) {
  const parameters = getRopeParameters(config);
  const settings = {
    ...parameters,
    original_max_position_embeddings:
      config.original_max_position_embeddings ??
      parameters.original_max_position_embeddings ??
      maxPositions,
  };
  if ((parameters.partial_rotary_factor ?? config.partial_rotary_factor ?? 1) !== 1) {
    throw new CerlError(`${sourceLocation} sets partial_rotary_factor. Only 1 is supported.`);
  }
  if (Object.values(parameters).some(isObject)) {
    throw new CerlError(
      `${sourceLocation} sets rope_parameters per layer type, which is not supported.`,
    );
  }

  const parseSettings = <Value>(schema: z.ZodType<Value>) =>
    parseWithSchema(schema, settings, sourceLocation);
  const periods = computePeriods(parseSettings(baseSchema).rope_theta, headDim);
  const frequencies = periods.map((period) => divideScalar(1, period));
  const unscaledRope = { frequencies, scale: 1, contextLength: maxPositions };
  switch (parameters.rope_type) {
    case "default":
      return unscaledRope;
    case "linear": {
      const factor = toFloat32(parseSettings(linearSchema).factor);
      return { ...unscaledRope, frequencies: frequencies.map((frequency) => frequency / factor) };
    }
    case "llama3": {
      const llama3 = parseSettings(llama3Schema);
      const scaleFrequency = (frequency: number) => computeLlama3Frequency(frequency, llama3);
      return { ...unscaledRope, frequencies: frequencies.map(scaleFrequency) };
    }
    case "yarn":
      return computeYarnRope(parseSettings(yarnSchema), headDim, maxPositions);
    default:
      throw new CerlError(
        `${sourceLocation} has the RoPE type ${JSON.stringify(parameters.rope_type)}. ` +
          "The supported types are default, linear, yarn and llama3.",
      );
  }
}
