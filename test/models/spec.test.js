import test from "ava";
import { openNativeEngine } from "../../dist/lib/addon/lifetime.js";
import { loadDevice } from "../../dist/lib/addon/load.js";
import { createModelSpec } from "../../dist/lib/models/families/registry.js";
import { TINY } from "./directories.js";

const CONFIG = { ...TINY, model_type: "qwen3", num_hidden_layers: 2, num_key_value_heads: 1 };

/** Opens a two-layer model after `edit` has modified its spec. Returns the offsets by name. */
async function readOffsets(edit) {
  const spec = createModelSpec({ ...CONFIG, vocab_size: 20, head_dim: 8 });
  edit?.(spec, spec.layers[1]);
  const model = { ...spec, dtype: "float32", threads: 1, tokenizerSize: 20 };
  await using opened = await openNativeEngine(loadDevice("cpu").addon, model);
  return Object.fromEntries(opened.layout.map(({ name, offset }) => [name, offset]));
}

test("fused weights are contiguous, and matrices precede vectors", async (t) => {
  t.like(await readOffsets(), {
    "model.embed_tokens.weight": 0,
    "model.layers.0.self_attn.q_proj.weight": 512,
    "model.layers.0.self_attn.k_proj.weight": 768,
    "model.layers.0.self_attn.v_proj.weight": 896,
    "lm_head.weight": 5120,
    "model.layers.0.input_layernorm.weight": 5632,
    "model.norm.weight": 6656,
  });
});

test("a bias in only one layer is allocated", async (t) => {
  const offsets = await readOffsets(({ parameters }, { mlp }) => {
    mlp.down.biases = [parameters.push({ name: "bias", shape: [TINY.hidden_size] }) - 1];
  });
  t.is(offsets.bias, 5632);
});

test("an invalid spec throws an error that names the field", async (t) => {
  const cases = [
    [(_, { mixer }) => Object.assign(mixer, { kind: "linear" }), /kind must be one of attention/],
    [(_, { mixer }) => Object.assign(mixer, { headDim: 16 }), /headDim must be in \[8, 8\]/],
    [(_, { mixer }) => mixer.qkv.weights.pop(), /k_proj.weight.shape\[0\]/],
    [(_, { mlp }) => mlp.down.biases.push(1000), /parameter index.*got 1000/],
    [(spec, layer) => Object.assign(spec, { finalNorm: layer.inputNorm }), /used only once/],
    [(spec) => spec.parameters.push({ name: "unused", shape: [1] }), /must be used/],
  ];
  for (const [edit, message] of cases) await t.throwsAsync(readOffsets(edit), { message });
});
