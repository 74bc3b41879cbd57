import { join } from "node:path";
import test from "ava";
import { parseArchitecture } from "../../dist/lib/models/architecture.js";
import { readLines } from "../support/cli.js";
import { expectedError, REFERENCE } from "./directories.js";

const parseConfig = (config) =>
  parseArchitecture({ model_type: "llama", ...config }, "config.json");

// PyTorch's vectorized pow is occasionally off by one ULP, depending on the processor.
test("RoPE frequencies match PyTorch within one ULP, and the scales are equal", async (t) => {
  for (const { config, frequencies, scale } of await readLines(join(REFERENCE, "rope.jsonl"))) {
    const { ropeFrequencies, ropeScale } = parseConfig(config);
    const errors = frequencies.map((value, pair) => Math.abs(ropeFrequencies[pair] / value - 1));
    t.true(Math.max(...errors) <= 2 ** -22, JSON.stringify(config));
    t.true(errors.filter((error) => error > 0).length <= 2, JSON.stringify(config));
    t.true(Math.abs(ropeScale - scale) < 1e-12);
  }
});

test("all formats of the RoPE settings yield the same architecture", (t) => {
  const yarn = { factor: 4, original_max_position_embeddings: 1024 };
  const llama3 = { ...yarn, low_freq_factor: 1, high_freq_factor: 4 };
  for (const [kind, settings] of Object.entries({ default: {}, yarn, llama3 })) {
    const expected = parseConfig({
      rope_parameters: { ...settings, rope_type: kind, rope_theta: 500 },
    });
    for (const key of ["type", "rope_type"]) {
      const scaling = { ...settings, [key]: kind };
      t.deepEqual(parseConfig({ rope_theta: 500, rope_scaling: scaling }), expected);
      t.deepEqual(parseConfig({ rope_theta: 500, rope_parameters: scaling }), expected);
    }
    t.notDeepEqual(parseConfig({}).ropeFrequencies, expected.ropeFrequencies);
  }
});

test("YaRN extends the context", (t) => {
  const scaling = { type: "yarn", factor: 4, original_max_position_embeddings: 32768 };
  t.is(
    parseConfig({ max_position_embeddings: 40960, rope_scaling: scaling }).contextLength,
    131072,
  );
});

test("missing keys take each family's defaults", (t) => {
  const sizes = { hidden_size: 2048, num_attention_heads: 64 };
  t.like(parseConfig(sizes), { headDim: 32, numKeyValueHeads: 64, tiedEmbeddings: false });
  t.like(parseConfig({ ...sizes, model_type: "qwen3" }), { headDim: 128, numKeyValueHeads: 32 });
  t.like(parseConfig({ ...sizes, model_type: "qwen2", num_key_value_heads: null }), {
    numKeyValueHeads: 64,
  });
});

test("attention_bias and mlp_bias apply only in the families that support them", (t) => {
  const getBiasFlags = (type, enabled) => {
    const [{ mixer, mlp }] = parseConfig({
      model_type: type,
      attention_bias: enabled,
      mlp_bias: enabled,
    }).spec.layers;
    return [mixer.qkv, mixer.output, mlp.gateUp].map((linear) => linear.biases.length > 0);
  };
  t.deepEqual(getBiasFlags("llama", true), [true, true, true]);
  t.deepEqual(getBiasFlags("llama", false), [false, false, false]);
  t.deepEqual(getBiasFlags("qwen2", false), [true, false, false]);
  t.deepEqual(getBiasFlags("qwen3", true), [true, true, false]);
});

test("a sliding window that no layer uses is accepted", (t) => {
  const qwen = { model_type: "qwen2", sliding_window: 4096, num_hidden_layers: 28 };
  t.notThrows(() => parseConfig({ ...qwen, use_sliding_window: false, max_window_layers: 0 }));
  t.notThrows(() => parseConfig({ ...qwen, use_sliding_window: true, max_window_layers: 28 }));
});

test("unsupported or invalid settings throw an error that names the key", (t) => {
  const cases = [
    [{ model_type: "gpt2" }, /"gpt2".*qwen3/],
    [{ model_type: "constructor" }, /model_type/],
    [{ model_type: "qwen2", use_sliding_window: true }, /use_sliding_window/],
    [{ layer_types: ["sliding_attention"] }, /sliding_attention/],
    [{ quantization_config: { bits: 4 } }, /quantization_config/],
    [{ hidden_act: "gelu" }, /hidden_act "gelu"/],
    [{ architectures: ["LlamaForSequenceClassification"] }, /SequenceClassification/],
    [{ partial_rotary_factor: 0.5 }, /partial_rotary_factor/],
    [{ rope_scaling: { type: "dynamic", factor: 2 } }, /"dynamic"/],
    [{ rope_scaling: { type: "llama3", factor: 2 } }, /low_freq_factor/],
    [{ rope_parameters: { full_attention: { rope_theta: 5 } } }, /layer type/],
    [{ rope_theta: 1e300 }, /RoPE/],
    [{ num_key_value_heads: 5 }, /num_key_value_heads/],
    [{ head_dim: 15 }, /head_dim of 15/],
    [{ num_hidden_layers: 1e9 }, /num_hidden_layers.*1024/],
    [{ hidden_size: -1 }, /hidden_size/],
    [{ vocab_size: "many" }, /vocab_size/],
  ];
  for (const [config, message] of cases)
    t.throws(() => parseConfig(config), expectedError(message));
});
