#include "cpu/thread_pool.h"

#include <chrono>

namespace cerl::cpu {
namespace {

constexpr uint64_t kJoinableBit = uint64_t{1} << 20;
constexpr uint64_t kWorkerCountMask = kJoinableBit - 1;
constexpr uint64_t kJobIdUnit = kJoinableBit * 2;

// Longer than the gaps within a step, and short enough to release the core between steps.
constexpr std::chrono::microseconds kSpinTime{100};
constexpr int kSpinsPerClockRead = 32;

// Returns whether `condition` became true within kSpinTime.
template <typename Condition>
bool spinUntil(const Condition& condition) {
  if (condition()) return true;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < kSpinsPerClockRead; ++spin) {
      if (condition()) return true;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : ranges_(std::max(threads, 1)) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { runWorker(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  stop();
}

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wakeCondition_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::runJob(int64_t taskCount, const void* closure, TaskFunction invoke) {
  for (int thread = 0; thread < threadCount(); ++thread) {
    const int64_t firstTask = divideUp(taskCount * thread, threadCount());
    ranges_[thread].next.store(firstTask, std::memory_order_relaxed);
    ranges_[thread].end = divideUp(taskCount * (thread + 1), threadCount());
  }
  closure_ = closure;
  invoke_ = invoke;
  state_ += kJobIdUnit + kJoinableBit;
  if (sleepingCount_ > 0) {
    const std::lock_guard lock(mutex_);
    sleepingCount_ = 0;
    wakeCondition_.notify_all();
  }
  drainTasks(0);
  state_ -= kJoinableBit;
  const auto isDone = [this] { return (state_ & kWorkerCountMask) == 0; };
  if (spinUntil(isDone)) return;
  while (!isDone()) std::this_thread::yield();
}

void ThreadPool::drainTasks(int thread) {
  for (int offset = 0; offset < threadCount(); ++offset) {
    TaskRange& range = ranges_[(thread + offset) % threadCount()];
    while (range.next.load(std::memory_order_relaxed) < range.end) {
      const int64_t task = range.next.fetch_add(1, std::memory_order_relaxed);
      if (task < range.end) invoke_(closure_, task, thread);
    }
  }
}

void ThreadPool::waitForJob(uint64_t lastJobId) {
  const auto hasNewJob = [&] { return state_ / kJobIdUnit != lastJobId || stopping_; };
  if (spinUntil(hasNewJob)) return;
  std::unique_lock lock(mutex_);
  // Increment before the check, so either this thread observes the job or `runJob` notifies it.
  for (++sleepingCount_; !hasNewJob(); ++sleepingCount_) wakeCondition_.wait(lock);
}

void ThreadPool::runWorker(int thread) {
  for (uint64_t lastJobId = 0; !stopping_;) {
    waitForJob(lastJobId);
    const uint64_t state = state_++;
    if (state & kJoinableBit) drainTasks(thread);
    --state_;
    lastJobId = state / kJobIdUnit;
  }
}

}  // namespace cerl::cpu
