#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "model/numbers.h"

namespace cerl::cpu {

// Work-stealing pool: each thread runs its task range, then steals from the others. The caller
// participates and waits only for started tasks, so a descheduled worker does not block it.
//
// Scheduling is nondeterministic, so a result may depend only on the task index. Tasks must not
// throw. Costs are estimated nanoseconds on one core.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threadCount() const { return static_cast<int>(ranges_.size()); }

  // Calls body(task, thread) for each task. `cost` is the total over all tasks.
  template <typename Body>
  void runTasks(int64_t taskCount, double cost, const Body& body) {
    if (taskCount < 2 || cost < kMinParallelCost || workers_.empty()) {
      for (int64_t task = 0; task < taskCount; ++task) body(task, 0);
      return;
    }
    runJob(taskCount, &body, [](const void* closure, int64_t task, int thread) {
      (*static_cast<const Body*>(closure))(task, thread);
    });
  }

  // Returns the number of items per task.
  static int64_t getGrainSize(double itemCost) {
    return static_cast<int64_t>(kTaskCost / itemCost) + 1;
  }

  // Calls body(item, thread) for each item.
  template <typename Body>
  void forEach(int64_t count, double itemCost, const Body& body) {
    const int64_t grainSize = getGrainSize(itemCost);
    runTasks(divideUp(count, grainSize), count * itemCost, [&](int64_t task, int thread) {
      const int64_t end = std::min(count, (task + 1) * grainSize);
      for (int64_t item = task * grainSize; item < end; ++item) body(item, thread);
    });
  }

 private:
  using TaskFunction = void (*)(const void* closure, int64_t task, int thread);

  static constexpr double kMinParallelCost = 12000;
  static constexpr double kTaskCost = 3000;
  static constexpr int kAlignment = 128;  // Prevents false sharing.

  struct alignas(kAlignment) TaskRange {
    std::atomic<int64_t> next = 0;
    int64_t end = 0;
  };

  void runJob(int64_t taskCount, const void* closure, TaskFunction invoke);
  void drainTasks(int thread);
  void runWorker(int thread);
  void waitForJob(uint64_t lastJobId);
  void stop();

  // From high to low bits: job id, joinable flag, number of joined workers.
  alignas(kAlignment) std::atomic<uint64_t> state_ = 0;
  const void* closure_ = nullptr;
  TaskFunction invoke_ = nullptr;

  alignas(kAlignment) std::vector<TaskRange> ranges_;
  std::vector<std::thread> workers_;
  std::atomic<bool> stopping_ = false;
  std::atomic<int> sleepingCount_ = 0;
  std::mutex mutex_;
  std::condition_variable wakeCondition_;
};

}  // namespace cerl::cpu
