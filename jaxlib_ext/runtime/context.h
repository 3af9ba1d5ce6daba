// The state of a running kernel, from the outside in: a call, its devices, its
// workers, and a context for each worker and member.

#ifndef JAXLIB_EXT_RUNTIME_CONTEXT_H_
#define JAXLIB_EXT_RUNTIME_CONTEXT_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "jaxlib_ext/runtime/abi.h"
#include "jaxlib_ext/runtime/barriers.h"
#include "jaxlib_ext/runtime/deferred_fills.h"
#include "jaxlib_ext/runtime/interrupt.h"
#include "jaxlib_ext/runtime/kernel.h"
#include "jaxlib_ext/runtime/launch.h"
#include "jaxlib_ext/runtime/origin_log.h"
#include "jaxlib_ext/runtime/scheduler.h"
#include "jaxlib_ext/runtime/work_ranges.h"
#include "jaxlib_ext/runtime/write_log.h"

namespace smalti::runtime {

namespace sanitizer {
class CallState;
struct WorkerState;
}  // namespace sanitizer

inline constexpr Status kStop = 1;

// What the workers of one call share. Thread-safe.
class Call {
 public:
  Call(const Kernel& kernel, Cancellation cancellation)
      : kernel_(kernel), cancellation_(cancellation) {}

  const Kernel& kernel() const { return kernel_; }

  // Of several failures, that of the lowest task is kept.
  void Fail(int64_t task, Failure failure);

  bool cancelled() const { return cancellation_.requested(); }
  bool signalled() const { return cancellation_.signalled(); }

  // Whether `task` should give up. One below a task that has failed goes on,
  // since its error would come first. It cannot be waiting for the other: tasks
  // are proved independent.
  bool Stops(int64_t task) const {
    const int64_t failed = failed_task_.load(std::memory_order_relaxed);
    return (failed != kNone && task >= failed) || cancelled();
  }

  // Made on demand, so that other kernels pay nothing for it.
  sanitizer::CallState& sanitizer();

  WriteLogs& write_logs() { return write_logs_; }

  // Once the workers are done.
  Outcome TakeOutcome();

 private:
  static constexpr int64_t kNone = INT64_MAX;

  const Kernel& kernel_;
  const Cancellation cancellation_;
  std::atomic<int64_t> failed_task_{kNone};
  std::mutex mutex_;
  Outcome outcome_;
  std::shared_ptr<sanitizer::CallState> sanitizer_;
  WriteLogs write_logs_;
};

// One device's part in a call.
struct Device {
  const Operands* operands = nullptr;  // Null if it never reached the call.
  int64_t id = 0;
  int64_t barriers_passed = 0;
  char* arena = nullptr;  // Set in a collective call only.
  int64_t workers = 1;
  std::once_flag counted = {};  // By the first worker to ask for a task.
  std::optional<WorkRanges> tasks = {};
};

// One thread's part in a call. It runs all of `devices`.
struct Worker {
  Worker(Call& call, Device* devices, int64_t device_count)
      : call(call), devices(devices), device_count(device_count) {}

  // Records why the scheduler stopped, if it did so of its own accord, and
  // keeps the barrier semaphores of a call that went well.
  void Finish();

  Call& call;
  Device* const devices;
  const int64_t device_count;
  size_t seat = 0;  // Among its device's workers.
  Scheduler scheduler;
  std::function<void()> before_task;  // Optional.
  HelperThreads* helpers = nullptr;   // Optional.
  DeferredFills fills;
  WriteLog write_log;
  BoundBarriers barriers;
  int64_t barrier_arrivals = 0;  // The semaphore behind smalti_device_barrier.
  // Set by a deadlock: its task, and a line for each wait on a semaphore.
  std::optional<int64_t> deadlocked_task;
  std::vector<std::string> blocked_waits;
  OriginLog origins;
  sanitizer::WorkerState* sanitizer = nullptr;  // In a sanitized kernel.
};

struct Context {
  // Records an error, and stops the worker's other members.
  void Fail(Failure::Kind kind, const std::string& message);

  // To be called with what the worker's or member's function returned.
  void Finish(Status status);

  // Runs a callback of host.h.
  Outcome CallHost(int64_t index, std::string& data);

  // Writes out the complete lines of `printed`.
  void FlushLines();

  // "device 3: " where there are several.
  std::string DevicePrefix() const;

  Worker& worker;
  Device& device;
  int64_t task = -1;  // Before the first task.
  std::string printed = {};
  // The arguments of the next callback, and what is left of the last's results.
  std::string to_host = {}, from_host = {};
  int32_t actor = 0;  // Its number with the sanitizer.
};

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_CONTEXT_H_
