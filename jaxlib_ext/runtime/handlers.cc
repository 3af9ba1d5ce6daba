#include "jaxlib_ext/runtime/handlers.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#include "jaxlib_ext/runtime/arena.h"
#include "jaxlib_ext/runtime/execution.h"
#include "jaxlib_ext/runtime/fill.h"
#include "jaxlib_ext/runtime/kernel.h"
#include "jaxlib_ext/runtime/launch.h"
#include "jaxlib_ext/runtime/system.h"
#include "xla/ffi/api/ffi.h"

namespace smalti::runtime {
namespace {

namespace ffi = xla::ffi;

std::atomic<int64_t> max_threads{INT64_MAX};

// One call in one executable, which owns it and shares it between its devices.
// This is what keeps code loaded for exactly as long as it can run.
class CallSite : public Site {
 public:
  static inline ffi::TypeId id = {};

  explicit CallSite(const ffi::Dictionary& attributes)
      : key_(Attribute<std::string_view>(attributes, "key", "")),
        devices_(Attribute<int64_t>(attributes, "devices", 1)),
        callbacks_(Attribute<int64_t>(attributes, "callbacks", 0)),
        one_process_(Attribute<bool>(attributes, "one_process", true)),
        in_lockstep_(attributes.contains("scopes")),
        per_device_(Attribute<bool>(attributes, "per_device", false)) {
    const auto ids =
        Attribute<ffi::Span<const int64_t>>(attributes, "scopes", {});
    scopes.assign(ids.begin(), ids.end());
    const auto fills =
        Attribute<ffi::Span<const int64_t>>(attributes, "fills", {});
    for (size_t i = 0; i + 1 < fills.size(); i += 2) {
      fills_.emplace_back(fills[i], fills[i + 1]);
    }
    kernel();
  }

  // Null while it is not loaded. An executable that is being unpickled comes
  // into being before its kernels do.
  const Kernel* kernel() {
    std::lock_guard lock(mutex_);
    if (!kernel_) kernel_ = FindKernel(key_);
    return kernel_.get();
  }

  ffi::Error NotLoaded() const {
    return {ffi::ErrorCode::kNotFound,
            "Smalti's kernel " + key_ +
                " is not loaded in this process. "
                "Lower and compile the function that calls it here."};
  }

  // A process cannot tell how many of a program's devices are its own, unless
  // all are. So where they are not, each is on its own.
  Execution::Id ExecutionId(ffi::RunId run, int64_t ordinal) const {
    if (one_process_) return {run.run_id, devices_, -1};
    return {run.run_id, 1, ordinal};
  }

  // Watches from the site's first call in this run, or Ctrl-C between two calls
  // would not end a loop of them.
  InterruptWatch WatchRun(ffi::RunId run) {
    const InterruptWatch from_now;
    const uint64_t run_bits = static_cast<uint64_t>(run.run_id) << 32;
    const uint64_t last = run_and_start_.load(std::memory_order_relaxed);
    if (last >> 32 == run_bits >> 32) return InterruptWatch(last);
    run_and_start_.store(run_bits | from_now.start(),
                         std::memory_order_relaxed);
    return from_now;
  }

  int64_t devices() const { return devices_; }
  int64_t callbacks() const { return callbacks_; }
  bool in_lockstep() const { return in_lockstep_; }
  bool per_device() const { return per_device_; }
  const auto& fills() const { return fills_; }
  CallProfile& profile() { return profile_; }

 private:
  template <typename T>
  static T Attribute(const ffi::Dictionary& all, const char* name, T absent) {
    const auto value = all.get<T>(name);
    return value ? *value : absent;
  }

  const std::string key_;
  const int64_t devices_, callbacks_;
  const bool one_process_, in_lockstep_, per_device_;
  std::vector<std::pair<size_t, uint64_t>> fills_;  // Results and their words.
  CallProfile profile_;
  std::atomic<uint64_t> run_and_start_{UINT64_MAX};
  std::mutex mutex_;
  std::shared_ptr<const Kernel> kernel_;
};

ffi::Error ToError(const Failure& failure) {
  switch (failure.kind) {
    case Failure::kInterrupted:
      return {ffi::ErrorCode::kCancelled, failure.message};
    case Failure::kOutOfMemory:
      return {ffi::ErrorCode::kResourceExhausted, failure.message};
    default:
      return {ffi::ErrorCode::kFailedPrecondition, failure.message};
  }
}

Operands Collect(const CallSite& site, const ffi::RemainingArgs& args,
                 size_t arg_count, const ffi::RemainingRets& rets,
                 int32_t ordinal, bool with_sizes) {
  Operands operands;
  operands.ordinal = ordinal;
  operands.callbacks = site.callbacks();
  operands.buffers.reserve(arg_count + rets.size());
  const auto add = [&](const ffi::AnyBuffer& buffer) {
    operands.buffers.push_back(buffer.untyped_data());
    if (with_sizes) operands.sizes.push_back(buffer.size_bytes());
  };
  for (size_t i = 0; i < arg_count; ++i) add(*args.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < rets.size(); ++i) {
    const ffi::AnyBuffer result = **rets.get<ffi::AnyBuffer>(i);
    PreferHugePages(result.untyped_data(), result.size_bytes());
    add(result);
  }
  return operands;
}

// The results of a call that has failed, for the operations that still read
// them: NaN, -1 or false.
std::function<void()> Poisoner(const ffi::RemainingRets& rets) {
  std::vector<std::tuple<void*, int, size_t>> fills;
  for (size_t i = 0; i < rets.size(); ++i) {
    const ffi::AnyBuffer result = **rets.get<ffi::AnyBuffer>(i);
    const int byte = result.element_type() == ffi::PRED ? 0 : 0xff;
    fills.emplace_back(result.untyped_data(), byte, result.size_bytes());
  }
  return [fills = std::move(fills)] {
    for (const auto& [data, byte, size] : fills) {
      std::fill_n(static_cast<char*>(data), size, byte);
    }
  };
}

ffi::ErrorOr<std::unique_ptr<CallSite>> Instantiate(
    ffi::Dictionary attributes) {
  return std::make_unique<CallSite>(attributes);
}

// Work on its way to another thread. XLA's pool orders the two sides, but XLA
// is not built with ThreadSanitizer, so this says so again where it can see.
class Handoff {
 public:
  explicit Handoff(std::function<void()> work) : work_(std::move(work)) {}
  Handoff(Handoff&& other) noexcept : work_(std::move(other.work_)) {
    ready_.store(true, std::memory_order_release);
  }

  void operator()() const {
    ready_.load(std::memory_order_acquire);
    work_();
  }

 private:
  std::function<void()> work_;
  std::atomic<bool> ready_;
};

int64_t UsableThreads(const ffi::ThreadPool& pool) {
  return std::min(max_threads.load(), pool.num_threads());
}

Schedule ScheduleOn(ffi::ThreadPool& pool) {
  return [&pool](std::function<void()> work) {
    pool.Schedule(Handoff(std::move(work)));
  };
}

// Fills them, or leaves that to the launch where the kernel allows. Without a
// `pool`, on this thread alone.
void FillResults(const CallSite& site, const Kernel& kernel,
                 const ffi::RemainingRets& rets, ffi::ThreadPool* pool,
                 Operands& operands) {
  const size_t first = operands.buffers.size() - rets.size();
  const std::vector<size_t>& awaited = kernel.awaited;
  for (const auto& [index, word] : site.fills()) {
    void* const data = operands.buffers[first + index];
    const size_t size = (*rets.get<ffi::AnyBuffer>(index))->size_bytes();
    if (std::count(awaited.begin(), awaited.end(), first + index)) {
      const auto lo = reinterpret_cast<uintptr_t>(data);
      operands.deferred.push_back({{lo, lo + size}, word});
    } else {
      FillWithWord(data, size, word, pool ? UsableThreads(*pool) : 1,
                   pool ? ScheduleOn(*pool) : nullptr);
    }
  }
}

Outcome RunAlone(const Kernel& kernel, CallSite& site, ffi::ThreadPool& pool,
                 const Operands& operands, Cancellation cancellation) {
  const int64_t threads = UsableThreads(pool);
  const Schedule schedule = ScheduleOn(pool);
  // Helpers spin between loops, so they get no core that another device needs.
  const int64_t spare = threads / site.devices() - 1;
  HelperThreads helpers(spare, schedule);
  return Launch(kernel, operands, std::min(kernel.max_workers, threads),
                schedule, site.profile(), spare > 0 ? &helpers : nullptr,
                cancellation);
}

ffi::Future Failed(ffi::Error error) {
  ffi::Promise promise;
  ffi::Future future(promise);
  promise.SetError(std::move(error));
  return future;
}

// Nothing would raise the kernel's errors.
ffi::Error NotInLockstep() {
  return {ffi::ErrorCode::kFailedPrecondition,
          "Smalti was switched on while this function was being lowered. Call "
          "`jax.clear_caches()`, and then the function again."};
}

// Calls `start` with the callback that lets the device go on, error or not.
template <typename Start>
ffi::Future Await(Start start) {
  ffi::Promise promise;
  ffi::Future future(promise);
  start([promise](const Outcome&) mutable { promise.SetAvailable(); });
  return future;
}

Execution::Done PoisonOnError(const ffi::RemainingRets& rets,
                              Execution::Done done) {
  return [done, poison = Poisoner(rets)](const Outcome& outcome) {
    if (outcome) poison();
    done(outcome);
  };
}

ffi::Error RunKernel(CallSite* site, ffi::RunId run, int32_t ordinal,
                     ffi::RemainingArgs args, ffi::RemainingRets rets,
                     ffi::ThreadPool pool) {
  const Kernel* kernel = site->kernel();
  if (!kernel) return site->NotLoaded();
  const InterruptWatch interrupt = site->WatchRun(run);
  if (interrupt.fired()) return ToError(Interrupted(*kernel));
  Operands operands =
      Collect(*site, args, args.size(), rets, ordinal, /*with_sizes=*/false);
  FillResults(*site, *kernel, rets, &pool, operands);
  const Outcome outcome = RunAlone(*kernel, *site, pool, operands, {interrupt});
  return outcome ? ToError(*outcome) : ffi::Error::Success();
}

// The devices leave together, so that a slow kernel keeps none waiting in one
// of XLA's collectives, which give up after 40 s.
ffi::Future RunSharded(CallSite* site, ffi::RunId run, int32_t ordinal,
                       ffi::RemainingArgs args, ffi::RemainingRets rets,
                       ffi::ThreadPool pool) {
  const Kernel* kernel = site->kernel();
  if (!kernel) return Failed(site->NotLoaded());
  if (!site->in_lockstep()) return Failed(NotInLockstep());
  // Outside `shard_map` a callback runs once, however many devices there are.
  const bool once = site->callbacks() && !site->per_device();
  Operands operands =
      Collect(*site, args, args.size(), rets, ordinal, /*with_sizes=*/once);
  FillResults(*site, *kernel, rets, nullptr, operands);
  const auto execution = Execution::Get(site->ExecutionId(run, ordinal));
  if (once) {
    const auto run_kernel = [&](const Operands& chosen) {
      return RunAlone(*kernel, *site, pool, chosen, {});
    };
    return Await([&](auto done) {
      execution->RunOnce(*site, std::move(operands), rets.size(), run_kernel,
                         PoisonOnError(rets, done));
    });
  }
  if (execution->Stops(ordinal)) {
    Poisoner(rets)();
  } else if (Outcome failure =
                 RunAlone(*kernel, *site, pool, operands,
                          {{}, &execution->first_stopped(), ordinal})) {
    if (site->per_device()) {
      failure->message.insert(0, "device " + std::to_string(ordinal) + ": ");
    }
    execution->Fail(ordinal, std::move(*failure));
    Poisoner(rets)();
  }
  return Await([&](auto done) { execution->Barrier(*site, ordinal, done); });
}

ffi::Future RunCollective(CallSite* site, ffi::RunId run, int32_t ordinal,
                          ffi::RemainingArgs args, ffi::RemainingRets rets,
                          ffi::ThreadPool pool) {
  const Kernel* kernel = site->kernel();
  if (!kernel) return Failed(site->NotLoaded());
  if (!site->in_lockstep()) return Failed(NotInLockstep());
  const size_t arg_count = args.size() - 1;
  const auto device = args.get<ffi::BufferR0<ffi::U32>>(arg_count);
  if (!device || *device->typed_data() >= site->devices()) {
    return Failed(ffi::Error::InvalidArgument("kernel " + kernel->name +
                                              " got no valid device id"));
  }
  Operands operands =
      Collect(*site, args, arg_count, rets, ordinal, /*with_sizes=*/true);
  FillResults(*site, *kernel, rets, nullptr, operands);
  // The last device to arrive runs them all, while the others hold no thread.
  const int64_t spare = UsableThreads(pool) - 1;
  const Schedule schedule = ScheduleOn(pool);
  HelperThreads helpers(spare, schedule);
  return Await([&](auto done) {
    Execution::Get(site->ExecutionId(run, ordinal))
        ->RunCollective(*site, *kernel, *device->typed_data(),
                        std::move(operands), PoisonOnError(rets, done),
                        spare > 0 ? &helpers : nullptr);
  });
}

template <Execution::Control kControl>
ffi::Future Branch(CallSite* site, ffi::RunId run, int32_t ordinal,
                   ffi::RemainingArgs args, ffi::RemainingRets rets) {
  int32_t* choice = (*rets.get<ffi::BufferR0<ffi::S32>>(0))->typed_data();
  *choice = *args.get<ffi::BufferR0<ffi::S32>>(0)->typed_data();
  return Await([&](auto done) {
    Execution::Get(site->ExecutionId(run, ordinal))
        ->Branch(*site, kControl, ordinal, choice, done);
  });
}

ffi::Error WriteExecutionId(CallSite* site, ffi::RunId run, int32_t ordinal,
                            ffi::RemainingArgs, ffi::RemainingRets rets) {
  const ffi::AnyBuffer result = **rets.get<ffi::AnyBuffer>(0);
  const Execution::Id id = site->ExecutionId(run, ordinal);
  if (result.size_bytes() != sizeof(id)) {
    return ffi::Error::InvalidArgument("no room for the execution's id");
  }
  std::memcpy(result.untyped_data(), &id, sizeof(id));
  return ffi::Error::Success();
}

ffi::Error WriteStatus(CallSite* site, ffi::RunId run, int32_t ordinal,
                       ffi::RemainingArgs, ffi::RemainingRets rets) {
  const ffi::AnyBuffer result = **rets.get<ffi::AnyBuffer>(0);
  const auto execution = Execution::Get(site->ExecutionId(run, ordinal));
  std::string status;
  if (execution->Stops(ordinal)) {
    const Failure failure = *execution->outcome();
    status = static_cast<char>(1 + failure.kind) + failure.message;
  }
  if (status.size() > result.size_bytes()) {  // Cut between two characters.
    size_t end = result.size_bytes();
    while (end > 1 && (status[end] & 0xc0) == 0x80) --end;
    status.resize(end);
  }
  status.resize(result.size_bytes());
  status.copy(static_cast<char*>(result.untyped_data()), status.size());
  return ffi::Error::Success();
}

ffi::Error MergeStatus(CallSite* site, ffi::RunId run, int32_t ordinal,
                       ffi::RemainingArgs args, ffi::RemainingRets rets) {
  const auto statuses = *args.get<ffi::BufferR2<ffi::U8>>(0);
  const size_t width = statuses.dimensions()[1];
  Outcome merged;
  for (int64_t i = 0; i < statuses.dimensions()[0]; ++i) {
    const char* status =
        static_cast<const char*>(statuses.untyped_data()) + i * width;
    if (status[0] == 0) continue;
    if (!merged) merged = Failure{static_cast<Failure::Kind>(status[0] - 1)};
    const std::string line(status + 1, strnlen(status + 1, width - 1));
    if (merged->message.find(line) != std::string::npos) continue;
    merged->message += (merged->message.empty() ? "" : "\n") + line;
  }
  *(*rets.get<ffi::BufferR0<ffi::PRED>>(0))->typed_data() = merged.has_value();
  if (merged) {
    Execution::Get(site->ExecutionId(run, ordinal))->FailAll(*merged);
  }
  return ffi::Error::Success();
}

ffi::Future Finish(CallSite* site, ffi::RunId run, int32_t ordinal,
                   ffi::RemainingArgs, ffi::RemainingRets) {
  ffi::Promise promise;
  ffi::Future future(promise);
  Execution::Get(site->ExecutionId(run, ordinal))
      ->Finish(*site, ordinal, [promise](const Outcome& outcome) mutable {
        outcome ? promise.SetError(ToError(*outcome)) : promise.SetAvailable();
      });
  return future;
}

auto Binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::State<CallSite>>()
      .Ctx<ffi::RunId>()
      .Ctx<ffi::DeviceOrdinal>()
      .RemainingArgs()
      .RemainingRets();
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, Instantiate,
                       ffi::Ffi::BindInstantiate().Attrs());
XLA_FFI_DEFINE_HANDLER(kKernel, RunKernel, Binding().Ctx<ffi::ThreadPool>());
XLA_FFI_DEFINE_HANDLER(kSharded, RunSharded, Binding().Ctx<ffi::ThreadPool>());
XLA_FFI_DEFINE_HANDLER(kCollective, RunCollective,
                       Binding().Ctx<ffi::ThreadPool>());
XLA_FFI_DEFINE_HANDLER(kConditional, Branch<Execution::Control::kConditional>,
                       Binding());
XLA_FFI_DEFINE_HANDLER(kLoop, Branch<Execution::Control::kLoop>, Binding());
XLA_FFI_DEFINE_HANDLER(kExecutionId, WriteExecutionId, Binding());
XLA_FFI_DEFINE_HANDLER(kStatus, WriteStatus, Binding());
XLA_FFI_DEFINE_HANDLER(kMergeStatus, MergeStatus, Binding());
XLA_FFI_DEFINE_HANDLER(kFinish, Finish, Binding());

// A chip has one target for all its kernels, so an attribute tells their kinds
// apart. XLA's query for a handler's metadata has no attributes.
XLA_FFI_Error* AnyKernel(XLA_FFI_CallFrame* frame) {
  const auto kind =
      ffi::Dictionary(&frame->attrs).get<std::string_view>("smalti");
  if (!kind || *kind == "kernel") return kKernel(frame);
  return *kind == "sharded_kernel" ? kSharded(frame) : kCollective(frame);
}

}  // namespace

Handlers GetHandlers() {
  static ffi::TypeInfo site_type_info = ffi::MakeTypeInfo<CallSite>();
  const auto untyped = [](XLA_FFI_Handler* handler) {
    return reinterpret_cast<void*>(handler);
  };
  return {&CallSite::id,
          &site_type_info,
          untyped(kInstantiate),
          {{"smalti_kernel", untyped(AnyKernel)},
           {"smalti_conditional", untyped(kConditional)},
           {"smalti_loop", untyped(kLoop)},
           {"smalti_execution_id", untyped(kExecutionId)},
           {"smalti_status", untyped(kStatus)},
           {"smalti_merge_status", untyped(kMergeStatus)},
           {"smalti_finish", untyped(kFinish)}}};
}

void SetMaxThreads(int64_t threads) { max_threads = threads; }

}  // namespace smalti::runtime
