// Converts the argument of NativeEngine.open. lib/addon/model-spec.ts declares it.
#pragma once

#include "binding/arguments.h"
#include "model/spec.h"

namespace cerl {

inline ParameterSpec readParameter(const Fields& fields) {
  const std::vector<int32_t> shape = fields.readArray("shape", &Fields::readCount);
  return {fields.readString("name"), {shape.begin(), shape.end()}};
}

inline NormSpec readNorm(const Fields& fields) {
  return {fields.readCount("weight"), fields.readFloat("epsilon")};
}

inline LinearSpec readLinear(const Fields& fields) {
  return {fields.readArray("weights", &Fields::readCount),
          fields.readArray("biases", &Fields::readCount)};
}

inline QkNormSpec readQkNorm(const Fields& fields) {
  return {fields.readCount("query"), fields.readCount("key"), fields.readFloat("epsilon")};
}

inline AttentionSpec readAttention(const Fields& fields) {
  fields.readEnum<size_t>("kind", {"attention"});  // The only alternative of LayerSpec::mixer.
  return {.heads = {fields.readCount("numAttentionHeads"), fields.readCount("numKeyValueHeads"),
                    fields.readCount("headDim")},
          .qkv = readLinear(fields.readObject("qkv")),
          .output = readLinear(fields.readObject("output")),
          .qkNorm = fields.readOptionalObject("qkNorm").transform(readQkNorm)};
}

inline GatedMlpSpec readGatedMlp(const Fields& fields) {
  fields.readEnum<size_t>("kind", {"gated"});  // The only alternative of LayerSpec::mlp.
  return {fields.readCount("intermediateSize"), readLinear(fields.readObject("gateUp")),
          readLinear(fields.readObject("down"))};
}

inline LayerSpec readLayer(const Fields& fields) {
  const NormSpec inputNorm = readNorm(fields.readObject("inputNorm"));
  const NormSpec postAttentionNorm = readNorm(fields.readObject("postAttentionNorm"));
  return {inputNorm, readAttention(fields.readObject("mixer")), postAttentionNorm,
          readGatedMlp(fields.readObject("mlp"))};
}

inline LoraTarget readLoraTarget(const Fields& fields) {
  return {fields.readCount("weight"), fields.readString("aName"), fields.readString("bName")};
}

inline TrainableRows readTrainableRows(const Fields& fields) {
  return {fields.readString("name"), fields.readArray("tokens", &Fields::readCount)};
}

inline AdapterSpec readAdapter(const Fields& fields) {
  return {.rank = fields.readCount("rank"),
          .scale = fields.readFloat("scale"),
          .targets = fields.readObjects("targets", readLoraTarget),
          .embeddingRows = readTrainableRows(fields.readObject("embeddingRows")),
          .lmHeadRows = readTrainableRows(fields.readObject("lmHeadRows"))};
}

inline ModelSpec readModelSpec(const Fields& fields) {
  return {.parameters = fields.readObjects("parameters", readParameter),
          .layers = fields.readObjects("layers", readLayer),
          .embedding = fields.readCount("embedding"),
          .finalNorm = readNorm(fields.readObject("finalNorm")),
          .lmHead = fields.readCount("lmHead"),
          .ropeFrequencies = fields.readRecords<float>("ropeFrequencies"),
          .ropeScale = fields.readFloat("ropeScale"),
          .tokenizerSize = fields.readCount("tokenizerSize"),
          .adapter = fields.readOptionalObject("adapter").transform(readAdapter),
          .sizedUnpacked = fields.readOptionalFlag("sizedUnpacked")};
}

}  // namespace cerl
