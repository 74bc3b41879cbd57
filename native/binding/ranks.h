// The NativeRanks class, which exposes MPI. lib/addon/types.ts declares and documents it.
#pragma once

#include "binding/arguments.h"
#include "binding/engine_thread.h"
#include "model/mpi.h"

namespace cerl {

class NativeRanks : public Napi::ObjectWrap<NativeRanks> {
 public:
  explicit NativeRanks(const Napi::CallbackInfo& call)
      : ObjectWrap(call), thread_(call.Env(), [] {}) {}

  static Napi::Function defineClass(Napi::Env env) {
    return DefineClass(env, "NativeRanks",
                       {InstanceMethod<&NativeRanks::start>("start"),
                        InstanceMethod<&NativeRanks::gather>("gather"),
                        InstanceMethod<&NativeRanks::finish>("finish"),
                        InstanceMethod<&NativeRanks::abort>("abort")});
  }

 private:
  Napi::Value start(const Napi::CallbackInfo&) {
    return thread_.submit(Value(), []() -> Reply {
      mpi::start();
      return [rank = mpi::rank()](Napi::Env env) { return Napi::Number::New(env, rank); };
    });
  }

  Napi::Value gather(const Napi::CallbackInfo& call) {
    const Fields fields(call[0], "message");
    return thread_.submit(Value(), [bytes = fields.readRecords<uint8_t>("bytes")]() -> Reply {
      return [messages = mpi::allGather(bytes)](Napi::Env env) {
        Napi::Array list = Napi::Array::New(env);
        for (const std::vector<uint8_t>& message : messages) {
          list.Set(list.Length(), Napi::Buffer<uint8_t>::Copy(env, message.data(), message.size()));
        }
        return list;
      };
    });
  }

  Napi::Value finish(const Napi::CallbackInfo&) {
    return thread_.submit(Value(), []() -> Reply {
      mpi::finish();
      return [](Napi::Env env) { return env.Undefined(); };
    });
  }

  void abort(const Napi::CallbackInfo& call) {
    mpi::abort(Fields(call[0], "exit").readCount("code"));
  }

  EngineThread thread_;
};

}  // namespace cerl
