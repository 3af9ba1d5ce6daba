#include "jaxlib_ext/runtime/handlers.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "jaxlib_ext/runtime/arena.h"
#include "jaxlib_ext/runtime/kernel.h"
#include "jaxlib_ext/runtime/launch.h"
#include "jaxlib_ext/runtime/rendezvous.h"
#include "xla/ffi/api/ffi.h"

namespace smalti::runtime {
namespace {

namespace ffi = xla::ffi;

std::atomic<int64_t> max_threads{INT64_MAX};

// One call in one executable, which owns it and shares it between its devices.
// This is what keeps code loaded for exactly as long as it can run.
class Site {
 public:
  static inline ffi::TypeId id = {};

  Site(std::string_view key, int64_t devices) : key_(key), devices_(devices) {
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

  int64_t devices() const { return devices_; }
  History& history() { return history_; }
  Attendance& attendance() { return attendance_; }

 private:
  const std::string key_;
  const int64_t devices_;
  History history_;
  Attendance attendance_;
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

Operands Collect(const ffi::RemainingArgs& args, size_t arg_count,
                 const ffi::RemainingRets& rets, int32_t ordinal,
                 bool with_sizes) {
  Operands operands;
  operands.ordinal = ordinal;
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

ffi::ErrorOr<std::unique_ptr<Site>> Instantiate(ffi::Dictionary attributes) {
  const auto key = attributes.get<std::string_view>("key");
  if (!key) return ffi::Unexpected(key.error());
  const auto devices = attributes.get<int64_t>("devices");
  if (!devices) return ffi::Unexpected(devices.error());
  return std::make_unique<Site>(*key, *devices);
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

Outcome RunAlone(const Kernel& kernel, Site& site, ffi::ThreadPool& pool,
                 const Operands& operands) {
  const int64_t threads = std::min(max_threads.load(), pool.num_threads());
  const Schedule schedule = [&](std::function<void()> work) {
    pool.Schedule(Handoff(std::move(work)));
  };
  // A crew spins between loops, so it gets no core that another device needs.
  const int64_t spare = threads / site.devices() - 1;
  Crew crew(spare, schedule);
  return Launch(kernel, operands, std::min(kernel.max_workers, threads),
                schedule, site.history(), spare > 0 ? &crew : nullptr);
}

ffi::Future Failed(ffi::Error error) {
  ffi::Promise promise;
  ffi::Future future(promise);
  promise.SetError(std::move(error));
  return future;
}

std::function<void(const Outcome&)> Fulfil(ffi::Promise promise) {
  return [promise](const Outcome& outcome) mutable {
    outcome ? promise.SetError(ToError(*outcome)) : promise.SetAvailable();
  };
}

ffi::Error Execute(Site* site, ffi::ThreadPool pool, int32_t ordinal,
                   ffi::RemainingArgs args, ffi::RemainingRets rets) {
  const Kernel* kernel = site->kernel();
  if (!kernel) return site->NotLoaded();
  const Outcome outcome =
      RunAlone(*kernel, *site, pool,
               Collect(args, args.size(), rets, ordinal, /*with_sizes=*/false));
  return outcome ? ToError(*outcome) : ffi::Error::Success();
}

ffi::Future ExecuteSharded(Site* site, ffi::ThreadPool pool, ffi::RunId run,
                           int32_t ordinal, ffi::RemainingArgs args,
                           ffi::RemainingRets rets) {
  const Kernel* kernel = site->kernel();
  if (!kernel) return Failed(site->NotLoaded());
  ++site->attendance().running;
  Outcome outcome =
      RunAlone(*kernel, *site, pool,
               Collect(args, args.size(), rets, ordinal, /*with_sizes=*/false));
  --site->attendance().running;
  if (outcome) {
    outcome->message.insert(0, "device " + std::to_string(ordinal) + ": ");
    AbandonRun(run.run_id, *outcome);
    return Failed(ToError(*outcome));
  }
  ffi::Promise promise;
  ffi::Future future(promise);
  AwaitOthers(*kernel, site->attendance(),
              {run.run_id, site, 0, site->devices(), {}, Fulfil(promise)});
  return future;
}

ffi::Future ExecuteCollective(Site* site, ffi::RunId run, int32_t ordinal,
                              ffi::RemainingArgs args,
                              ffi::RemainingRets rets) {
  const Kernel* kernel = site->kernel();
  if (!kernel) return Failed(site->NotLoaded());
  const size_t arg_count = args.size() - 1;
  const auto device = args.get<ffi::BufferR0<ffi::U32>>(arg_count);
  if (!device || *device->typed_data() >= site->devices()) {
    return Failed(ffi::Error::InvalidArgument("kernel " + kernel->name +
                                              " got no valid device id"));
  }
  ffi::Promise promise;
  ffi::Future future(promise);
  Arrive(*kernel, {run.run_id, site, *device->typed_data(), site->devices(),
                   Collect(args, arg_count, rets, ordinal, /*with_sizes=*/true),
                   Fulfil(promise)});
  return future;
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, Instantiate,
                       ffi::Ffi::BindInstantiate().Attrs());

XLA_FFI_DEFINE_HANDLER(kExecute, Execute,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::State<Site>>()
                           .Ctx<ffi::ThreadPool>()
                           .Ctx<ffi::DeviceOrdinal>()
                           .RemainingArgs()
                           .RemainingRets());

XLA_FFI_DEFINE_HANDLER(kExecuteSharded, ExecuteSharded,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::State<Site>>()
                           .Ctx<ffi::ThreadPool>()
                           .Ctx<ffi::RunId>()
                           .Ctx<ffi::DeviceOrdinal>()
                           .RemainingArgs()
                           .RemainingRets());

XLA_FFI_DEFINE_HANDLER(kExecuteCollective, ExecuteCollective,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::State<Site>>()
                           .Ctx<ffi::RunId>()
                           .Ctx<ffi::DeviceOrdinal>()
                           .RemainingArgs()
                           .RemainingRets());

}  // namespace

Handlers GetHandlers() {
  static ffi::TypeInfo site_type_info = ffi::MakeTypeInfo<Site>();
  return {&Site::id,
          &site_type_info,
          reinterpret_cast<void*>(kInstantiate),
          reinterpret_cast<void*>(kExecute),
          reinterpret_cast<void*>(kExecuteSharded),
          reinterpret_cast<void*>(kExecuteCollective)};
}

void SetMaxThreads(int64_t threads) { max_threads = threads; }

}  // namespace smalti::runtime
