#include "jaxlib_ext/runtime/launch.h"

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>

#include "jaxlib_ext/runtime/arena.h"
#include "jaxlib_ext/runtime/context.h"
#include "jaxlib_ext/runtime/denormals.h"

namespace smalti::runtime {
namespace {

using Clock = std::chrono::steady_clock;

// Less work than this is done before another thread has woken up.
constexpr std::chrono::microseconds kShortCall{25};

Failure NoArena(const Kernel& kernel) {
  return {Failure::kOutOfMemory,
          "out of memory: kernel " + kernel.name + " needs " +
              std::to_string(kernel.arena_bytes) + " bytes of scratch"};
}

void RunMain(Worker& worker, Device& device, char* arena) {
  const FlushDenormals flush;
  Context context{worker, device};
  void** buffers = const_cast<void**>(device.operands->buffers.data());
  context.Finish(worker.call.kernel().main(&context, buffers, arena));
}

void RunWorker(Call& call, Device& device, size_t seat, const Arena& arena,
               HelperThreads* helpers,
               std::function<void()> before_task = nullptr) {
  Worker worker(call, &device, 1);
  worker.seat = seat;
  worker.helpers = helpers;
  worker.before_task = std::move(before_task);
  worker.fills.Add(device.operands->deferred, helpers);
  RunMain(worker, device, arena.data());
  worker.fills.FillAll();
  if (helpers) helpers->FinishCopies();
  call.write_logs().Add(worker.write_log);
  worker.Finish();
}

// Lets helpers into a call until it closes. It outlives the call, for the sake
// of those that start too late.
class JoinCounter {
 public:
  bool Enter() {
    std::lock_guard lock(mutex_);
    if (!closed_) ++inside_;
    return !closed_;
  }

  void Leave() {
    std::lock_guard lock(mutex_);
    if (--inside_ == 0) empty_.notify_one();
  }

  void CloseAndWait(const Call& call) {
    std::unique_lock lock(mutex_);
    closed_ = true;
    lock.unlock();
    // Helpers are on their last task: often done sooner than a sleeper wakes.
    const auto end = Clock::now() + std::chrono::microseconds(50);
    while (inside_ > 0 && Clock::now() < end) continue;
    lock.lock();
    while (!empty_.wait_for(lock, std::chrono::milliseconds(50),
                            [&] { return inside_ == 0; })) {
      // Python's main thread, which this may be, runs the handler of Ctrl-C.
      lock.unlock();
      call.cancelled();
      lock.lock();
    }
  }

 private:
  std::mutex mutex_;
  std::condition_variable empty_;
  std::atomic<int64_t> inside_{0};
  bool closed_ = false;
};

}  // namespace

Failure Interrupted(const Kernel& kernel) {
  return {Failure::kInterrupted, "kernel " + kernel.name + " was interrupted"};
}

Outcome Launch(const Kernel& kernel, const Operands& operands, int64_t workers,
               const Schedule& schedule, CallProfile& profile,
               HelperThreads* helpers, Cancellation cancellation) {
  const Arena arena(kernel.arena_bytes, kernel.zeroed);
  if (!arena.data()) return NoArena(kernel);
  Call call(kernel, cancellation);
  Device device{&operands};
  if (workers <= 1) {
    RunWorker(call, device, 0, arena, helpers);
    call.write_logs().Finish();
    return call.TakeOutcome();
  }

  device.workers = workers;
  std::shared_ptr<JoinCounter> join;
  std::atomic<Clock::rep> work{0};
  const auto help = [&](size_t seat) {
    // A helper that gets no memory leaves its share to the others.
    const Arena own(kernel.arena_bytes, kernel.zeroed);
    const auto start = Clock::now();
    if (own.data()) RunWorker(call, device, seat, own, nullptr);
    work += (Clock::now() - start).count();
  };
  const auto start_helpers = [&] {
    join = std::make_shared<JoinCounter>();
    for (int64_t i = 1; i < workers; ++i) {
      schedule([join, &help, i] {
        if (!join->Enter()) return;
        help(i);
        join->Leave();
      });
    }
  };
  if (!profile.was_short) start_helpers();
  const auto start = Clock::now();
  const auto start_helpers_if_long = [&] {
    if (!join && Clock::now() - start > kShortCall) start_helpers();
  };
  RunWorker(call, device, 0, arena, nullptr, std::cref(start_helpers_if_long));
  work += (Clock::now() - start).count();
  if (join) join->CloseAndWait(call);
  profile.was_short = Clock::duration(work) < kShortCall;
  Outcome outcome = call.TakeOutcome();
  if (outcome || call.write_logs().Finish()) return outcome;
  return Launch(kernel, operands, 1, schedule, profile, nullptr, cancellation);
}

Outcome LaunchCollective(const Kernel& kernel,
                         const std::vector<const Operands*>& operands,
                         HelperThreads* helpers) {
  std::vector<Device> devices(operands.size());
  std::deque<Arena> arenas;
  for (size_t id = 0; id < devices.size(); ++id) {
    devices[id].id = id;
    devices[id].operands = operands[id];
    if (!operands[id]) continue;
    devices[id].arena =
        arenas.emplace_back(kernel.arena_bytes, kernel.zeroed).data();
    if (!devices[id].arena) return NoArena(kernel);
  }
  Call call(kernel, {});
  Worker worker(call, devices.data(), devices.size());
  worker.helpers = helpers;
  for (const Operands* one : operands) {
    if (one) worker.fills.Add(one->deferred, helpers);
  }
  worker.scheduler.Fork(devices.size(), [&](int64_t id) {
    if (operands[id]) RunMain(worker, devices[id], devices[id].arena);
  });
  worker.fills.FillAll();
  if (helpers) helpers->FinishCopies();
  worker.Finish();
  return call.TakeOutcome();
}

}  // namespace smalti::runtime
