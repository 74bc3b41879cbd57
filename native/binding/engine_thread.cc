#include "binding/engine_thread.h"

namespace cerl {

constexpr const char* kClosedMessage = "the engine was closed";

struct EngineThread::Task {
  Job job;
  Napi::Promise::Deferred promise;
  Napi::ObjectReference owner;
  Reply reply = nullptr;
  std::string error = {};  // If this is empty and `reply` is null, the task never ran.
};

struct EngineThread::Delivery {
  Channel channel;
  int64_t pendingCount = 0;  // The event loop stays alive while this is above 0.
};

EngineThread::EngineThread(Napi::Env env, std::function<void()> onStop)
    : env_(env), onStop_(std::move(onStop)), delivery_(new Delivery) {
  const auto finalize = [](Napi::Env, void*, Delivery* delivery) { delete delivery; };
  delivery_->channel =
      Channel::New(env, "cerl", 0, 1, delivery_, finalize, static_cast<void*>(nullptr));
  delivery_->channel.Unref(env);
  try {
    thread_ = std::thread(&EngineThread::runJobs, this);
  } catch (...) {
    delivery_->channel.Release();
    throw;
  }
  // Cleanup hooks run in LIFO order, so the thread exits before Node destroys the channel.
  napi_add_env_cleanup_hook(env, stopAtTeardown, this);
}

void EngineThread::stop() {
  if (!thread_.joinable()) return;
  napi_remove_env_cleanup_hook(env_, stopAtTeardown, this);
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  condition_.notify_one();
  thread_.join();
  for (Task* task : queue_) delivery_->channel.NonBlockingCall(task);
  delivery_->channel.Release();
}

Napi::Promise EngineThread::submit(Napi::Object owner, Job job) {
  if (!thread_.joinable()) throw Napi::Error::New(env_, kClosedMessage);
  const auto promise = Napi::Promise::Deferred::New(env_);
  auto task = std::make_unique<Task>(Task{std::move(job), promise, Napi::Persistent(owner)});
  {
    const std::lock_guard lock(mutex_);
    queue_.push_back(task.get());
    task.release();
  }
  // After the allocations above: if one threw later, the event loop would stay referenced forever.
  if (delivery_->pendingCount++ == 0) delivery_->channel.Ref(env_);
  condition_.notify_one();
  return promise.Promise();
}

void EngineThread::runJobs() {
  while (true) {
    std::unique_lock lock(mutex_);
    condition_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (stopping_) break;
    Task* task = queue_.front();
    queue_.pop_front();
    lock.unlock();

    try {
      task->reply = task->job();
    } catch (const std::bad_alloc&) {
      task->error = kOutOfMemory;
    } catch (const std::exception& error) {
      task->error = error.what();
    }
    task->job = nullptr;
    delivery_->channel.NonBlockingCall(task);
  }
  onStop_();
}

void EngineThread::deliverResult(Napi::Env env, Napi::Function, Delivery* delivery,
                                 Task* finished) {
  const std::unique_ptr<Task> task(finished);
  if (env == nullptr) return task->owner.SuppressDestruct();
  try {
    if (--delivery->pendingCount == 0) delivery->channel.Unref(env);
    if (task->reply) return task->promise.Resolve(task->reply(env));
    const char* message = task->error.empty() ? kClosedMessage : task->error.c_str();
    task->promise.Reject(Napi::Error::New(env, message).Value());
  } catch (const Napi::Error&) {
    // These calls fail only in a terminating worker, where no caller awaits the promise.
  }
}

}  // namespace cerl
