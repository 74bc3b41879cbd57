import { Random } from "../../dist/lib/common/random.js";
import { encodeRecords, range, readTensors } from "./native-model.js";

/**
 * A segment is [length, ...children]. In spans of 64 rows, this forest has unmasked, partially
 * masked and skipped spans, a second root, and a partial last span.
 */
const FOREST = [
  [70, [3, [1], [5]], [118], [2], [40, [17], [9]]],
  [4, [7]],
];

const ADAM = {
  gradientScale: 0.5,
  beta1: 0.9,
  beta2: 0.99,
  stepSize: 0.1,
  rootCorrection2: 10,
  // Large, so that the update is a smooth function of the gradient.
  epsilon: 0.01,
  decay: 0.01,
};

function packForest(forest) {
  const positions = [];
  const ends = [];
  const addSegment = ([length, ...children], start) => {
    const first = positions.length;
    positions.push(...range(length, start));
    for (const child of children) addSegment(child, start + length);
    for (const row of range(length, first)) ends[row] = positions.length;
  };
  for (const root of forest) addSegment(root, 0);
  return { positions: Int32Array.from(positions), ends: Int32Array.from(ends) };
}

/** Most rows have one target. Some have none, and some have many, which repeat tokens. */
function createBatch({ tokenizerSize }, { forest = FOREST, trainedRows }) {
  const random = new Random(3, "batch");
  const { positions, ends } = packForest(forest);
  const targetRows = trainedRows ?? range(positions.length).filter((row) => row % 7 !== 3);
  const targetStarts = [0];
  const targets = [];
  const uniformLogprob = -Math.log(tokenizerSize);
  for (const row of targetRows) {
    const count = row % 50 === 1 ? 40 : 1;
    for (const index of range(count)) {
      const token = index % 3 === 2 ? tokenizerSize - 1 : random.nextInt(tokenizerSize);
      const weight = 1 / (count * targetRows.length);
      const logprobs = [
        uniformLogprob + random.nextGaussian(),
        uniformLogprob + random.nextGaussian(),
      ];
      targets.push([
        [token, random.nextInt(2)],
        [weight, random.nextGaussian(), ...logprobs],
      ]);
    }
    targetStarts.push(targets.length);
  }
  return {
    tokens: positions.map(() => random.nextInt(tokenizerSize)),
    positions,
    ends,
    targetRows: Int32Array.from(targetRows),
    temperatures: Float32Array.from(targetRows, (row) => (row % 2 ? 1 : 0.8)),
    targetStarts: Int32Array.from(targetStarts),
    targets: encodeRecords(targets),
  };
}

/**
 * Runs one backward pass and one AdamW step. Clipping makes the gradient discontinuous, and
 * rounding can cross the threshold, so the default `epsilon` disables it.
 */
export async function runUpdate(model, settings = {}) {
  const { epsilon = 1e6, gradientCheckpointing = false } = settings;
  const lossSpec = { epsilonLow: epsilon, epsilonHigh: epsilon, beta: 0.05 };
  const call = { ...lossSpec, kind: "gradient", logitRows: 100, gradientCheckpointing };
  const batch = createBatch(model, settings);
  const results = new Float32Array(await model.native.forwardBackward({ ...batch, ...call }));
  const gradients = await readTensors(model, "gradient");
  const norm = await model.native.gradientNorm();
  await model.native.stepOptimizer(ADAM);
  return { results, gradients, norm, weights: await readTensors(model, "weights") };
}
