// The addon's exports. lib/addon/types.ts declares and documents them.
#include <napi.h>

#include <ranges>

#include "binding/arguments.h"
#include "binding/engine_thread.h"
#include "binding/model_spec.h"
#include "binding/ranks.h"
#include "model/check.h"
#include "model/kernel_probes.h"
#include "model/parameter_buffers.h"
#include "model/rollout.h"
#include "model/training.h"

namespace cerl {
namespace {

constexpr int64_t kMaxBytes = int64_t{1} << 48;
constexpr int64_t kMaxRows = 1 << 24;
constexpr int64_t kMaxThreads = 4096;

struct MemorySettings {
  BufferRequirements buffers;
  RolloutLimits rollout;
  int64_t poolBytes;
};

// The allocated state of an open model.
struct Engine {
  const Model& model;
  const MemorySettings settings;
  Pool pool{model, settings.poolBytes};
  Rollout rollout{model, pool, settings.rollout};
  Training training{model, pool};
  // Declared last, so that its transfers end before memory is freed.
  ParameterBuffers buffers{model, pool, settings.buffers};
};

template <typename T>
Reply createBufferReply(std::vector<T> records) {
  return [records = std::move(records)](Napi::Env env) {
    auto buffer = Napi::ArrayBuffer::New(env, records.size() * sizeof(T));
    if (!records.empty()) memcpy(buffer.Data(), records.data(), buffer.ByteLength());
    return buffer;
  };
}

template <typename List, typename Convert = std::identity>
Napi::Array createArray(Napi::Env env, const List& items, Convert convert = {}) {
  Napi::Array array = Napi::Array::New(env);
  for (const auto& item : items) array.Set(array.Length(), convert(item));
  return array;
}

Reply createLayoutReply(std::vector<NamedTensor> tensors) {
  return [tensors = std::move(tensors)](Napi::Env env) {
    return createArray(env, tensors, [&](const NamedTensor& tensor) {
      Napi::Object entry = Napi::Object::New(env);
      entry.Set("name", tensor.name);
      entry.Set("offset", tensor.offset);
      entry.Set("shape", createArray(env, tensor.shape));
      return entry;
    });
  };
}

Reply createProbeReply(std::vector<ProbeOutput> outputs) {
  return [outputs = std::move(outputs)](Napi::Env env) {
    return createArray(env, outputs, [&](const ProbeOutput& output) {
      Napi::Object entry = Napi::Object::New(env);
      entry.Set("name", output.name);
      entry.Set("dtype", output.dtype == Dtype::float32 ? "float32" : "bfloat16");
      entry.Set("values", createBufferReply(output.values)(env));
      return entry;
    });
  };
}

MemorySettings readMemorySettings(const Fields& fields) {
  return {.buffers = {fields.readFlag("optimizer"), fields.readFlag("reference"),
                      fields.readOptionalFlag("hostOptimizer"),
                      fields.readOptionalFlag("hostReference"), fields.readOptionalFlag("sharded")},
          .rollout = {fields.readInteger("maxNumBatchedTokens", 1, kMaxRows),
                      fields.readInteger("maxNumSeqs", 1, kMaxRows)},
          .poolBytes = fields.readInteger("poolBytes", 0, kMaxBytes)};
}

PassSettings readPassSettings(const Fields& fields) {
  return {fields.readInteger("logitRows", 1, kMaxRows), fields.readFlag("gradientCheckpointing")};
}

BufferKind readBufferKind(const Fields& fields) {
  return fields.readEnum<BufferKind>(
      "store", {"weights", "reference", "gradient", "expAvg", "expAvgSq", "base"});
}

RolloutBatch readRolloutBatch(const Fields& fields) {
  return {.tokens = fields.readRecords<int32_t>("tokens"),
          .positions = fields.readRecords<int32_t>("positions"),
          .slots = fields.readRecords<int32_t>("slots"),
          .items = fields.readRecords<AttentionItem>("items"),
          .runs = fields.readRecords<PageRun>("runs"),
          .mergeStarts = fields.readRecords<int32_t>("mergeStarts"),
          .merges = fields.readRecords<int32_t>("merges"),
          .samplePages = fields.readRecords<int32_t>("samplePages"),
          .samples = fields.readRecords<SampleRequest>("samples"),
          .stopTokenIds = fields.readRecords<int32_t>("stopTokenIds"),
          .steps = fields.readCount("steps"),
          .maxMasked = fields.readCount("maxMasked")};
}

PackedBatch readPackedBatch(const Fields& fields) {
  return {.tokens = fields.readRecords<int32_t>("tokens"),
          .positions = fields.readRecords<int32_t>("positions"),
          .ends = fields.readRecords<int32_t>("ends"),
          .targetRows = fields.readRecords<int32_t>("targetRows"),
          .temperatures = fields.readRecords<float>("temperatures"),
          .targetStarts = fields.readRecords<int32_t>("targetStarts"),
          .targets = fields.readRecords<Target>("targets"),
          .lossSpec = {fields.readFloat("epsilonLow"), fields.readFloat("epsilonHigh"),
                       fields.readFloat("beta")}};
}

class NativeEngine : public Napi::ObjectWrap<NativeEngine> {
 public:
  explicit NativeEngine(const Napi::CallbackInfo& call)
      : ObjectWrap(call), thread_(call.Env(), [this] { destroyEngine(); }) {}

  static Napi::Function defineClass(Napi::Env env) {
    return DefineClass(
        env, "NativeEngine",
        {defineMethod<&NativeEngine::open>("open"), defineMethod<&NativeEngine::measure>("measure"),
         defineMethod<&NativeEngine::allocate>("allocate"),
         defineMethod<&NativeEngine::write>("write"), defineMethod<&NativeEngine::read>("read"),
         defineMethod<&NativeEngine::executeModel>("executeModel"),
         defineMethod<&NativeEngine::forwardBackward>("forwardBackward"),
         defineMethod<&NativeEngine::gradientNorm>("gradientNorm"),
         defineMethod<&NativeEngine::clearGradients>("clearGradients"),
         defineMethod<&NativeEngine::stepOptimizer>("stepOptimizer"),
         defineMethod<&NativeEngine::release>("release"),
         defineMethod<&NativeEngine::selectVariants>("selectVariants"),
         defineMethod<&NativeEngine::runProbe>("runProbe"),
         InstanceMethod<&NativeEngine::interrupt>("interrupt"),
         InstanceMethod<&NativeEngine::stop>("stop")});
  }

 private:
  using Method = Napi::Value (NativeEngine::*)(const Napi::CallbackInfo&);

  template <Method kBody>
  static PropertyDescriptor defineMethod(const char* name) {
    return InstanceMethod<&NativeEngine::invoke<kBody>>(name);
  }

  // An allocation failure while copying the arguments rejects the promise, as it does in a job.
  template <Method kBody>
  Napi::Value invoke(const Napi::CallbackInfo& call) {
    try {
      return (this->*kBody)(call);
    } catch (const std::bad_alloc&) {
      const auto promise = Napi::Promise::Deferred::New(call.Env());
      promise.Reject(Napi::Error::New(call.Env(), kOutOfMemory).Value());
      return promise.Promise();
    }
  }

  enum class PassKind { score, reference, gradient };

  Napi::Value open(const Napi::CallbackInfo& call) {
    const Fields fields(call[0], "model");
    const ModelSpec spec = readModelSpec(fields);
    const auto dtype = fields.readEnum<Dtype>("dtype", {"float32", "bfloat16"});
    const auto threadCount = static_cast<int32_t>(fields.readInteger("threads", 1, kMaxThreads));
    return submit([=, this] {
      check(!model_, "open: the engine is already open");
      model_ = std::make_unique<Model>(spec, dtype, threadCount);
      std::vector<NamedTensor> tensors = model_->layout.compute.tensors;
      std::ranges::copy(model_->layout.adapter.tensors, std::back_inserter(tensors));
      return createLayoutReply(std::move(tensors));
    });
  }

  Napi::Value selectVariants(const Napi::CallbackInfo& call) {
    return submitVoid([this, values = Fields(call[0], "variants").readRecords<int32_t>("values")] {
      const std::vector<KernelVariant> variants = describeDevice().variants;
      check(values.size() == variants.size(),
            "selectVariants: values must have one entry per variant");
      for (const auto& [variant, value] : std::views::zip(variants, values)) {
        check(std::ranges::contains(variant.values, value),
              "selectVariants: values[i] must be one of variants[i].values");
      }
      getModel().backend->selectVariants(values);
    });
  }

  Napi::Value runProbe(const Napi::CallbackInfo& call) {
    return submit([this, name = Fields(call[0], "probe").readString("name")] {
      return createProbeReply(runKernelProbe(getModel(), name));
    });
  }

  Napi::Value measure(const Napi::CallbackInfo& call) {
    const Fields fields(call[0], "settings");
    const MemorySettings settings = readMemorySettings(fields);
    const PassSettings passSettings = readPassSettings(fields);
    const int64_t rowCount = fields.readInteger("passRows", 1, kMaxRows);
    return submit([=, this]() -> Reply {
      const Model& model = getModel();
      const BufferSpecs buffers(model, settings.buffers);
      const int64_t workspaceBytes = Rollout::getWorkspaceBytes(model, settings.rollout);
      const int64_t pageBytes = Pool::getPageBytes(model);
      const auto getPassBytes =
          std::bind_front(Training::getPoolBytes, std::cref(model), passSettings, rowCount);
      const int64_t passBytes =
          std::max(getPassBytes(settings.buffers.optimizer),
                   buffers.referencePoolBytes + getPassBytes(/*saveForBackward=*/false));
      return [=](Napi::Env env) {
        Napi::Object sizes = Napi::Object::New(env);
        sizes.Set("storeBytes", buffers.deviceBytes);
        sizes.Set("hostBytes", buffers.hostBytes);
        sizes.Set("stateBytes", buffers.stateBytes);
        sizes.Set("workspaceBytes", workspaceBytes);
        sizes.Set("pageBytes", pageBytes);
        sizes.Set("passBytes", passBytes);
        return sizes;
      };
    });
  }

  Napi::Value allocate(const Napi::CallbackInfo& call) {
    return submitVoid([this, settings = readMemorySettings(Fields(call[0], "settings"))] {
      check(!engine_, "allocate: the engine is already allocated");
      check(!getModel().spec.sizedUnpacked, "allocate: the model was opened with sizedUnpacked");
      engine_ = std::make_unique<Engine>(getModel(), settings);
    });
  }

  Napi::Value write(const Napi::CallbackInfo& call) {
    const Fields fields(call[0], "values");
    const BufferKind kind = readBufferKind(fields);
    const int64_t offset = fields.readInteger("offset", 0, kMaxBytes);
    const auto type = fields.readEnum<StoredType>("dtype", {"float32", "bfloat16", "float16"});
    return submitVoid([=, this, bytes = fields.readRecords<uint8_t>("bytes")] {
      getEngine().buffers.write(kind, offset, type, bytes);
    });
  }

  Napi::Value read(const Napi::CallbackInfo& call) {
    const Fields fields(call[0], "range");
    const BufferKind kind = readBufferKind(fields);
    const int64_t offset = fields.readInteger("offset", 0, kMaxBytes);
    const int64_t count = fields.readCount("count");
    return submit(
        [=, this] { return createBufferReply(getEngine().buffers.read(kind, offset, count)); });
  }

  Napi::Value executeModel(const Napi::CallbackInfo& call) {
    interrupted_ = false;
    return submit([this, batch = readRolloutBatch(Fields(call[0], "batch"))]() mutable {
      const ParameterBuffer weights = getEngine().buffers.getWeights();
      return createBufferReply(getEngine().rollout.run(weights, std::move(batch), interrupted_));
    });
  }

  void interrupt(const Napi::CallbackInfo&) { interrupted_ = true; }

  Napi::Value forwardBackward(const Napi::CallbackInfo& call) {
    const Fields fields(call[0], "batch");
    const auto kind = fields.readEnum<PassKind>("kind", {"score", "reference", "gradient"});
    const PassSettings settings = readPassSettings(fields);
    const bool isLast = fields.readOptionalFlag("last");
    return submit([this, kind, settings, isLast, batch = readPackedBatch(fields)] {
      ParameterBuffers& buffers = getEngine().buffers;
      const ParameterBuffer weights =
          kind == PassKind::reference ? buffers.getReferenceWeights() : buffers.getWeights();
      const ParameterBuffer gradients =
          kind == PassKind::gradient ? buffers.getGradients() : ParameterBuffer{};
      const auto onLayerDone = [&](int32_t layer) {
        if (isLast) buffers.finishLayer(layer);
      };
      return createBufferReply(
          getEngine().training.run(weights, gradients, batch, settings, onLayerDone));
    });
  }

  Napi::Value gradientNorm(const Napi::CallbackInfo&) {
    return submit([this]() -> Reply {
      const double norm = getEngine().buffers.computeGradientNorm();
      return [norm](Napi::Env env) { return Napi::Number::New(env, norm); };
    });
  }

  Napi::Value clearGradients(const Napi::CallbackInfo&) {
    return submitVoid([this] { getEngine().buffers.clearGradients(); });
  }

  Napi::Value stepOptimizer(const Napi::CallbackInfo& call) {
    const Fields fields(call[0], "step");
    const AdamStep step{.gradientScale = fields.readFloat("gradientScale"),
                        .beta1 = fields.readFloat("beta1"),
                        .beta2 = fields.readFloat("beta2"),
                        .stepSize = fields.readFloat("stepSize"),
                        .rootCorrection2 = fields.readFloat("rootCorrection2"),
                        .epsilon = fields.readFloat("epsilon"),
                        .decay = fields.readFloat("decay")};
    return submitVoid([this, step] { getEngine().buffers.update(step); });
  }

  Napi::Value release(const Napi::CallbackInfo&) {
    return submitVoid([this] { destroyEngine(); });
  }

  void stop(const Napi::CallbackInfo&) { thread_.stop(); }

  Napi::Value submit(Job job) { return thread_.submit(Value(), std::move(job)); }

  Napi::Value submitVoid(std::function<void()> job) {
    return submit([job = std::move(job)]() -> Reply {
      job();
      return [](Napi::Env env) { return env.Undefined(); };
    });
  }

  // Call these only on the engine thread, which has exclusive access to `model_` and `engine_`.
  const Model& getModel() const {
    check(model_ != nullptr, "the engine is not open: call open first");
    return *model_;
  }

  Engine& getEngine() const {
    check(engine_ != nullptr, "the engine is not allocated: call allocate first");
    return *engine_;
  }

  void destroyEngine() {
    engine_.reset();
    model_.reset();
  }

  std::unique_ptr<Model> model_;
  std::unique_ptr<Engine> engine_;
  std::atomic<bool> interrupted_ = false;
  EngineThread thread_;  // Declared last, so that it stops before the rest is destroyed.
};

Napi::Value exportDeviceInfo(const Napi::CallbackInfo& call) {
  const Napi::Env env = call.Env();
  const DeviceInfo device = describeDevice();
  Napi::Object result = Napi::Object::New(env);
  result.Set("name", device.name);
  result.Set("details", device.details);
  result.Set("totalBytes", device.totalBytes);
  result.Set("freeBytes", device.freeBytes);
  result.Set("fastBfloat16", device.fastBfloat16);
  result.Set("attentionTile", device.attentionTile);
  result.Set("attentionWorkers", device.attentionWorkers);
  result.Set("uuid", device.uuid);
  result.Set("variants", createArray(env, device.variants, [&](const KernelVariant& variant) {
               Napi::Object entry = Napi::Object::New(env);
               entry.Set("name", variant.name);
               entry.Set("values", createArray(env, variant.values));
               entry.Set("defaultValue", variant.defaultValue);
               entry.Set("workloads", createArray(env, variant.workloads));
               return entry;
             }));
  return result;
}

Napi::Object initialize(Napi::Env env, Napi::Object exports) {
  exports.Set("describeDevice", Napi::Function::New<exportDeviceInfo>(env));
  exports.Set("probeNames", createArray(env, listKernelProbes()));
  exports.Set("NativeEngine", NativeEngine::defineClass(env));
  exports.Set("NativeRanks", NativeRanks::defineClass(env));
  return exports;
}

}  // namespace

NODE_API_MODULE(cerl, initialize)

}  // namespace cerl
