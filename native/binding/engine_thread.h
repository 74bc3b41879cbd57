// The native thread of an engine. Jobs run in FIFO order, and each settles a promise.
#pragma once

#include <napi.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace cerl {

constexpr const char* kOutOfMemory = "out of memory";

// A Job runs on the engine thread. Its Reply creates the result on the JavaScript thread.
using Reply = std::function<Napi::Value(Napi::Env)>;
using Job = std::function<Reply()>;

class EngineThread {
 public:
  // The thread calls `onStop` just before it exits.
  EngineThread(Napi::Env env, std::function<void()> onStop);
  ~EngineThread() { stop(); }

  // Holds a strong reference to `owner` until the job's promise settles.
  Napi::Promise submit(Napi::Object owner, Job job);
  // Waits for the running job and rejects the queued ones.
  void stop();

 private:
  struct Task;
  // Outlives this object, since a task may be delivered after its destruction.
  struct Delivery;
  static void deliverResult(Napi::Env env, Napi::Function, Delivery* delivery, Task* task);
  using Channel = Napi::TypedThreadSafeFunction<Delivery, Task, deliverResult>;

  static void stopAtTeardown(void* thread) { static_cast<EngineThread*>(thread)->stop(); }
  void runJobs();

  Napi::Env env_;
  std::function<void()> onStop_;
  Delivery* delivery_;
  std::mutex mutex_;
  std::condition_variable condition_;
  std::deque<Task*> queue_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace cerl
