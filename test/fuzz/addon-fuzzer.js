import { MASKED } from "../../dist/lib/addon/types.js";
import { Random } from "../../dist/lib/common/random.js";
import { CALLS, drawMemoryCall, drawModelCall, POOL_BYTES } from "./addon-calls.js";

const CALLS_PER_ENGINE = 30;
const MAX_BYTES = 2 ** 25;
const MAX_THREADS = 8;
const BOUNDARY_VALUES = [0, 1, -1, -2, 15, 16, 17, 1024, 2 ** 20, 2 ** 24, 2 ** 31 - 1, -(2 ** 31)];
const FLOAT_BITS = [0x7fc00000, 0x7f800000, 0xff800000];
const METHODS = [
  ...Object.keys(CALLS),
  "executeModel",
  "executeModel",
  "executeModel",
  "forwardBackward",
  "forwardBackward",
  "forwardBackward",
];

function createDetachedArray() {
  const array = new Int32Array(8);
  structuredClone(array.buffer, { transfer: [array.buffer] });
  return array;
}

function createOutOfBoundsArray() {
  const buffer = new ArrayBuffer(64, { maxByteLength: 64 });
  const array = new Int32Array(buffer, 16, 8);
  buffer.resize(8);
  return array;
}

function createRevokedProxy() {
  const { proxy, revoke } = Proxy.revocable({}, {});
  revoke();
  return proxy;
}

function drawInvalidValue(random) {
  const nonNumbers = [
    undefined,
    null,
    true,
    "",
    "weights\0",
    1n,
    Symbol.iterator,
    [],
    [1],
    {},
    () => 1,
  ];
  const numbers = [Number.NaN, Infinity, -0, 0.5, 2 ** 32, 2 ** 48, 2 ** 63, 1e300];
  const factories = [
    () => random.pick(nonNumbers),
    () => random.pick(numbers),
    () => random.pick(BOUNDARY_VALUES),
    () =>
      new (random.pick([Uint8Array, Int16Array, Float64Array, BigInt64Array]))(random.nextInt(9)),
    () => new Uint8Array(new SharedArrayBuffer(25), 1),
    () => new DataView(new ArrayBuffer(8)),
    random.pick([createDetachedArray, createOutOfBoundsArray, createRevokedProxy]),
  ];
  return random.pick(factories)();
}

function mutateArray(random, array) {
  const index = random.nextInt(array.length);
  const adjacentValue = array[index] + random.pick([-1, 1, 16]);
  const sliceLength = random.pick([1, 3, 5, 6]);
  if (random.nextInt(6) === 0) return array.subarray(sliceLength);
  if (random.nextInt(6) === 0)
    return array.constructor.of(...array, ...array.subarray(0, sliceLength));
  const copy = array.slice();
  copy[index] = random.pick([
    adjacentValue,
    adjacentValue,
    random.pick(BOUNDARY_VALUES),
    random.pick(FLOAT_BITS),
  ]);
  return copy;
}

/** Copies `call` with one mutation, usually a small one, which may be in a nested object. */
function mutateCall(random, call) {
  const key = random.pick(Object.keys(call));
  const value = call[key];
  const kind = random.nextInt(16);
  if (kind === 0 || key === undefined) return drawInvalidValue(random);
  const copy = Array.isArray(call) ? [...call] : { ...call };
  if (kind === 1) {
    const get = () => {
      throw new RangeError("a getter threw");
    };
    return Object.defineProperty(copy, key, { get });
  }
  let mutatedValue = drawInvalidValue(random);
  if (kind > 5 && ArrayBuffer.isView(value)) mutatedValue = mutateArray(random, value);
  if (kind > 5 && typeof value === "number")
    mutatedValue = random.pick([value + 1, value - 1, ...BOUNDARY_VALUES]);
  const isNested = Array.isArray(value) || value?.constructor === Object;
  if (kind > 5 && isNested) mutatedValue = mutateCall(random, value);
  // Thousands of threads are valid, but would slow the fuzzer.
  const hasTooManyThreads =
    key === "threads" && typeof mutatedValue === "number" && mutatedValue > MAX_THREADS;
  return hasTooManyThreads ? call : Object.assign(copy, { [key]: mutatedValue });
}

async function fillWeights(random, native, layout, { reference }) {
  const isAdapter = ({ name }) => name.startsWith("base_model.");
  const trainableBuffers = reference ? ["weights", "reference"] : ["weights"];
  const hasAdapter = layout.some(isAdapter);
  for (const tensor of layout) {
    const length = tensor.shape.reduce((product, size) => product * size);
    const bytes = new Uint8Array(
      Float32Array.from({ length }, () => random.nextFloat() - 0.5).buffer,
    );
    for (const store of hasAdapter && !isAdapter(tensor) ? ["base"] : trainableBuffers) {
      await native.write({ store, offset: tensor.offset, dtype: "float32", bytes });
    }
  }
}

/**
 * A sampled token indexes the embedding in the next step, so it must be in range for any logits.
 */
function checkTokens(result, { tokenizerSize }) {
  const invalidToken = new Int32Array(result).find(
    (word, index) => index % 2 === 0 && (word < MASKED || word >= tokenizerSize),
  );
  if (invalidToken !== undefined)
    throw new Error(`sampled token ${invalidToken}, expected < ${tokenizerSize}`);
}

async function fuzzEngine(random, { addon, info }, counts) {
  const native = new addon.NativeEngine();
  /** Returns undefined if the call throws an Error with a message. Rethrows any other value. */
  const tryCall = async (method, call) => {
    counts[method] ??= { accepted: 0, rejected: 0 };
    try {
      const result = await native[method](call);
      counts[method].accepted++;
      return result ?? true;
    } catch (error) {
      if (!(error instanceof Error && error.message)) throw error;
      counts[method].rejected++;
    }
  };
  const maybeMutate = (call, inverseProbability) =>
    random.nextInt(inverseProbability) ? call : mutateCall(random, call);
  try {
    const model = maybeMutate(drawModelCall(random), 3);
    const layout = await tryCall("open", model);
    const memory = maybeMutate(drawMemoryCall(random), 5);
    const sizes = await tryCall("measure", memory);
    if (!sizes) return;
    const { storeBytes, hostBytes, workspaceBytes } = sizes;
    if (storeBytes + hostBytes + workspaceBytes + memory.poolBytes > MAX_BYTES) return;
    await tryCall("allocate", memory);
    await fillWeights(random, native, layout, memory);

    const { numAttentionHeads, numKeyValueHeads } = model.layers[0].mixer;
    const [vocabSize] = model.parameters[model.embedding].shape;
    const groupSize = numAttentionHeads / numKeyValueHeads;
    const maxItemRows = Math.max(1, Math.floor(info.attentionTile / groupSize));
    const engine = {
      model,
      vocabSize,
      layout,
      maxItemRows,
      pageCount: Math.floor(POOL_BYTES / sizes.pageBytes),
    };
    for (let index = 0; index < CALLS_PER_ENGINE; index++) {
      const method = random.pick(METHODS);
      const result = await tryCall(method, maybeMutate(CALLS[method](random, engine), 2));
      if (method === "executeModel" && result) checkTokens(result, model);
    }

    // Concurrent calls in any order must all settle.
    const pending = Array.from({ length: 6 }, () => {
      const method = random.pick([...METHODS, "open", "allocate", "release", "release", "stop"]);
      return tryCall(
        method,
        CALLS[method]?.(random, engine) ?? { ...drawModelCall(random), ...drawMemoryCall(random) },
      );
    });
    await Promise.all(pending);
  } finally {
    native.stop();
  }
}

/** Fuzzes one engine per seed. Returns each method's counts of accepted and rejected calls. */
export async function fuzzAddon(device, firstSeed, seedCount, onSeed) {
  const counts = {};
  for (let seed = firstSeed; seed < firstSeed + seedCount; seed++) {
    onSeed?.(seed);
    await fuzzEngine(new Random(seed, "addon"), device, counts).catch((cause) => {
      throw new Error(`Fuzzing failed at seed ${seed}.`, { cause });
    });
  }
  return counts;
}
