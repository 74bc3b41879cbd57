// A one-layer Qwen3 reference implementation in float64, for shapes that no fixture covers.
import { computeLogSoftmax } from "../support/numbers.js";

export function dot(left, right, offset = 0) {
  let sum = 0;
  for (let index = 0; index < left.length; index++) sum += left[index] * right[offset + index];
  return sum;
}

function applyLinear(weight, input) {
  const outputs = weight.length / input.length;
  return Array.from({ length: outputs }, (_, row) => dot(input, weight, row * input.length));
}

const add = (left, right) => left.map((value, index) => value + right[index]);

/**
 * Returns the next-token log-probabilities at each position. `weights` maps names to flat arrays.
 */
export function computeReferenceLogprobs(architecture, weights, ids) {
  const { hiddenSize, headDim, numAttentionHeads, numKeyValueHeads, normEpsilon } = architecture;
  const getLayerWeight = (name) => weights.get(`model.layers.0.${name}.weight`);
  const normalize = (weight, input) => {
    const scale = 1 / Math.sqrt(dot(input, input) / input.length + normEpsilon);
    return input.map((value, index) => value * scale * weight[index]);
  };
  const splitHeads = (row) =>
    Array.from({ length: row.length / headDim }, (_, head) =>
      row.slice(head * headDim, (head + 1) * headDim),
    );
  const half = headDim / 2;
  const applyRope = (head, position) =>
    head.map((value, index) => {
      const angle = position * architecture.ropeFrequencies[index % half];
      const partner = index < half ? -head[index + half] : head[index - half];
      return value * Math.cos(angle) + partner * Math.sin(angle);
    });

  const keys = [];
  const values = [];
  return ids.map((id, position) => {
    const embeddings = weights.get("model.embed_tokens.weight");
    let residual = Array.from(embeddings.subarray(id * hiddenSize, (id + 1) * hiddenSize));
    const input = normalize(getLayerWeight("input_layernorm"), residual);
    const project = (name) =>
      splitHeads(applyLinear(getLayerWeight(`self_attn.${name}_proj`), input));
    const projectWithRope = (name) =>
      project(name).map((head) =>
        applyRope(normalize(getLayerWeight(`self_attn.${name}_norm`), head), position),
      );
    keys.push(projectWithRope("k"));
    values.push(project("v"));
    const attended = projectWithRope("q").flatMap((query, head) => {
      const kvHead = Math.floor((head * numKeyValueHeads) / numAttentionHeads);
      const scores = keys.map((key) => dot(query, key[kvHead]) / Math.sqrt(headDim));
      const probabilities = computeLogSoftmax(scores).map(Math.exp);
      return query.map((_, index) =>
        values.reduce((sum, value, token) => sum + probabilities[token] * value[kvHead][index], 0),
      );
    });
    residual = add(residual, applyLinear(getLayerWeight("self_attn.o_proj"), attended));

    const hidden = normalize(getLayerWeight("post_attention_layernorm"), residual);
    const upValues = applyLinear(getLayerWeight("mlp.up_proj"), hidden);
    const gated = applyLinear(getLayerWeight("mlp.gate_proj"), hidden).map(
      (gate, index) => (gate / (1 + Math.exp(-gate))) * upValues[index],
    );
    residual = add(residual, applyLinear(getLayerWeight("mlp.down_proj"), gated));
    const finalHidden = normalize(weights.get("model.norm.weight"), residual);
    return computeLogSoftmax(applyLinear(weights.get("lm_head.weight"), finalHidden));
  });
}
