#include "jaxlib_ext/runtime/context.h"

#include <algorithm>
#include <utility>

#include "jaxlib_ext/runtime/host.h"
#include "jaxlib_ext/runtime/sanitizer/state.h"

namespace smalti::runtime {
namespace {

std::string DescribeDeadlock(const std::string& kernel,
                             const std::vector<std::string>& blocked_waits) {
  constexpr size_t kMaxListed = 64;
  std::string text = "deadlock in kernel " + kernel + ": ";
  if (blocked_waits.empty())
    return text + "some devices ended while others wait";
  text += "nothing is left running that could end these waits:";
  for (size_t i = 0; i < std::min(blocked_waits.size(), kMaxListed); ++i) {
    text += "\n  " + blocked_waits[i];
  }
  if (blocked_waits.size() > kMaxListed) {
    text += "\n  and " + std::to_string(blocked_waits.size() - kMaxListed) +
            " more";
  }
  return text;
}

}  // namespace

void Call::Fail(int64_t task, Failure failure) {
  std::lock_guard lock(mutex_);
  if (outcome_ && task >= failed_task_) return;
  outcome_ = std::move(failure);
  failed_task_ = task;
}

sanitizer::CallState& Call::sanitizer() {
  std::lock_guard lock(mutex_);
  if (!sanitizer_) sanitizer_ = std::make_shared<sanitizer::CallState>();
  return *sanitizer_;
}

Outcome Call::TakeOutcome() {
  if (!outcome_ && sanitizer_) {
    if (auto report = sanitizer_->Verdict()) {
      return Failure{Failure::kKernel, *report};
    }
  }
  return std::move(outcome_);
}

void Worker::Finish() {
  const std::string& name = call.kernel().name;
  if (deadlocked_task) {
    call.Fail(*deadlocked_task,
              {Failure::kKernel, DescribeDeadlock(name, blocked_waits)});
  } else if (scheduler.out_of_stacks()) {
    call.Fail(-1, {Failure::kOutOfMemory,
                   "kernel " + name +
                       " has more cores or threads waiting at once than the "
                       "system has stacks for"});
  }
  if (!scheduler.stopped()) barriers.Keep();
}

void Context::Fail(Failure::Kind kind, const std::string& message) {
  worker.call.Fail(task, {kind, DevicePrefix() + message});
  worker.scheduler.Stop();
}

void Context::Finish(Status status) {
  if (!printed.empty()) {
    printed += '\n';
    FlushLines();
  }
  if (status == 0 || worker.scheduler.stopped()) return;
  Fail(Failure::kKernel, "kernel " + worker.call.kernel().name +
                             " stopped with status " + std::to_string(status) +
                             " and gave no reason");
}

Outcome Context::CallHost(int64_t index, std::string& data) {
  Outcome outcome;
  worker.scheduler.OnThreadStack([&] {
    outcome = runtime::CallHost(device.operands->callbacks, index, data);
  });
  return outcome;
}

void Context::FlushLines() {
  const size_t end = printed.rfind('\n') + 1;  // Zero if there is none.
  if (end == 0) return;
  std::string lines = printed.substr(0, end);
  if (const Outcome failure = CallHost(kPrintCallback, lines)) {
    Fail(failure->kind, "kernel " + worker.call.kernel().name +
                            " could not print:\n" + failure->message);
  }
  printed.erase(0, end);
}

std::string Context::DevicePrefix() const {
  if (worker.device_count == 1) return "";
  return "device " + std::to_string(device.id) + ": ";
}

}  // namespace smalti::runtime
