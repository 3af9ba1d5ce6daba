#include "jaxlib_ext/runtime/execution.h"

#include <algorithm>
#include <string>

#include "jaxlib_ext/runtime/spare_threads.h"

namespace smalti::runtime {
namespace {

struct Registry {
  std::mutex mutex;
  // By `run` and `only`.
  std::map<std::pair<int64_t, int64_t>, std::shared_ptr<Execution>> executions;
};

Registry& TheRegistry() {
  static Registry& registry = *new Registry;
  return registry;
}

}  // namespace

std::shared_ptr<Execution> Execution::Get(const Id& id) {
  Registry& registry = TheRegistry();
  std::lock_guard lock(registry.mutex);
  auto& execution = registry.executions[{id.run, id.only}];
  if (!execution) execution = std::make_shared<Execution>(id);
  return execution;
}

size_t Execution::LiveCount() {
  std::lock_guard lock(TheRegistry().mutex);
  return TheRegistry().executions.size();
}

void Execution::Fail(int64_t ordinal, Failure failure) {
  std::lock_guard lock(mutex_);
  // An error that was only heard of has no message yet.
  if (outcome_ && outcome_->message.empty()) outcome_ = failure;
  if (ordinal >= first_stopped_) return;
  outcome_ = std::move(failure);
  first_stopped_ = ordinal;
}

bool Execution::Stops(int64_t ordinal) {
  if (interrupt_.fired()) {
    FailAll({Failure::kInterrupted, "the program was interrupted"});
  }
  return ordinal >= first_stopped_;
}

Outcome Execution::outcome() {
  std::lock_guard lock(mutex_);
  return outcome_;
}

void Execution::Barrier(const Site& site, int64_t ordinal, Done done) {
  Arrivals all = Arrive(site, {ordinal, std::move(done)});
  if (!all.empty()) Release(std::move(all), CommitOutcome());
}

void Execution::RunCollective(const Site& site, const Kernel& kernel,
                              int64_t device, Operands operands, Done done,
                              HelperThreads* helpers) {
  const int64_t ordinal = operands.ordinal;
  Arrivals all = Arrive(
      site, {ordinal, std::move(done), nullptr, device, std::move(operands)});
  if (all.empty()) return;
  if (!Stops(ordinal) && !outcome()) {
    std::vector<const Operands*> devices(id_.devices);
    for (const Arrival& arrival : all) {
      devices[arrival.device] = &arrival.operands;
    }
    if (Outcome failure = LaunchCollective(kernel, devices, helpers)) {
      for (size_t id = 0; id < devices.size(); ++id) {
        if (devices[id]) continue;
        failure->message += "\n  device " + std::to_string(id) +
                            " is absent: it took another way through a "
                            "conditional or loop around the call";
      }
      FailAll(std::move(*failure));
    }
  }
  Release(std::move(all), CommitOutcome());
}

void Execution::RunOnce(const Site& site, Operands operands, size_t results,
                        const std::function<Outcome(const Operands&)>& run,
                        Done done) {
  const int64_t ordinal = operands.ordinal;
  Arrivals all =
      Arrive(site, {ordinal, std::move(done), nullptr, 0, std::move(operands)});
  if (all.empty()) return;
  if (!Stops(ordinal) && !outcome()) {
    const Operands& mine = all.back().operands;
    if (Outcome failure = run(mine)) FailAll(std::move(*failure));
    for (size_t device = 0; device + 1 < all.size(); ++device) {
      for (size_t i = mine.sizes.size() - results; i < mine.sizes.size(); ++i) {
        std::copy_n(static_cast<const char*>(mine.buffers[i]), mine.sizes[i],
                    static_cast<char*>(all[device].operands.buffers[i]));
      }
    }
  }
  Release(std::move(all), CommitOutcome());
}

void Execution::Branch(const Site& site, Control control, int64_t ordinal,
                       int32_t* choice, Done done) {
  const int64_t scope = site.scopes.back();
  if (control == Control::kConditional) {
    // A loop's next decision is among those that stayed, but not this one's.
    std::lock_guard lock(mutex_);
    active_.erase({ordinal, scope});
  }
  Arrivals all = Arrive(site, {ordinal, std::move(done), choice});
  if (all.empty()) return;
  Stops(ordinal);
  const Outcome outcome = CommitOutcome();
  std::map<int32_t, size_t> takers;
  for (const Arrival& arrival : all) {
    if (outcome) *arrival.choice = 0;
    ++takers[*arrival.choice];
  }
  std::unique_lock lock(mutex_);
  for (const Arrival& arrival : all) {
    if (control == Control::kLoop && *arrival.choice == 0) {
      active_.erase({arrival.ordinal, scope});
    } else {
      active_[{arrival.ordinal, scope}] = takers[*arrival.choice];
    }
  }
  lock.unlock();
  Release(std::move(all), outcome);
}

void Execution::Finish(const Site& site, int64_t ordinal, Done done) {
  Arrivals all = Arrive(site, {ordinal, std::move(done)});
  if (all.empty()) return;
  {
    std::lock_guard lock(TheRegistry().mutex);
    TheRegistry().executions.erase({id_.run, id_.only});
  }
  Release(std::move(all), CommitOutcome());
}

Execution::Arrivals Execution::Arrive(const Site& site, Arrival arrival) {
  std::lock_guard lock(mutex_);
  size_t expected = id_.devices;
  for (const int64_t scope : site.scopes) {
    const auto active = active_.find({arrival.ordinal, scope});
    if (active != active_.end()) expected = active->second;
  }
  const auto open = waiting_.try_emplace({&site, expected}).first;
  open->second.push_back(std::move(arrival));
  if (open->second.size() < expected) return {};
  return std::move(waiting_.extract(open).mapped());
}

// Poison may reach any device from here on, so the error must stay as it is.
Outcome Execution::CommitOutcome() {
  std::lock_guard lock(mutex_);
  if (outcome_) first_stopped_ = -1;
  return outcome_;
}

// Each device gets a thread, because its callback goes on with its program, and
// may block in one of XLA's collectives until the others get there.
void Execution::Release(Arrivals arrivals, const Outcome& outcome) {
  const Done mine = std::move(arrivals.back().done);
  arrivals.pop_back();
  for (Arrival& arrival : arrivals) {
    RunOnSpareThread(
        [done = std::move(arrival.done), outcome] { done(outcome); });
  }
  mine(outcome);
}

}  // namespace smalti::runtime
