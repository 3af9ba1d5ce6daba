#include "jaxlib_ext/runtime/handlers.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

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
struct Site {
  static inline ffi::TypeId id = {};

  std::shared_ptr<const Kernel> kernel;
  int64_t devices;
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
  for (size_t i = 0; i < rets.size(); ++i) add(**rets.get<ffi::AnyBuffer>(i));
  return operands;
}

ffi::ErrorOr<std::unique_ptr<Site>> Instantiate(ffi::Dictionary attributes) {
  const auto key = attributes.get<std::string_view>("key");
  if (!key) return ffi::Unexpected(key.error());
  const auto devices = attributes.get<int64_t>("devices");
  if (!devices) return ffi::Unexpected(devices.error());
  std::shared_ptr<Kernel> kernel = FindKernel(std::string(*key));
  if (!kernel) {
    return ffi::Unexpected(ffi::Error(
        ffi::ErrorCode::kNotFound,
        "Smalti's kernel " + std::string(*key) +
            " is not loaded in this process. Lower the function that calls it "
            "here, and keep the result, before loading a serialized program."));
  }
  return std::make_unique<Site>(Site{std::move(kernel), *devices});
}

ffi::Error Execute(Site* site, ffi::ThreadPool pool, ffi::RunId run,
                   int32_t ordinal, ffi::RemainingArgs args,
                   ffi::RemainingRets rets) {
  const Kernel& kernel = *site->kernel;
  int64_t workers = std::min(kernel.max_workers, max_threads.load());
  if (workers > 1) workers = std::min(workers, pool.num_threads());
  const Outcome outcome = Launch(
      kernel, Collect(args, args.size(), rets, ordinal, /*with_sizes=*/false),
      workers,
      [&](std::function<void()> work) { pool.Schedule(std::move(work)); });
  if (!outcome) return ffi::Error::Success();
  if (site->devices > 1) AbandonRun(run.run_id, *outcome);
  return ToError(*outcome);
}

ffi::Future ExecuteCollective(Site* site, ffi::RunId run, int32_t ordinal,
                              ffi::RemainingArgs args,
                              ffi::RemainingRets rets) {
  ffi::Promise promise;
  ffi::Future future(promise);
  const size_t arg_count = args.size() - 1;
  const auto device = args.get<ffi::BufferR0<ffi::U32>>(arg_count);
  if (!device || *device->typed_data() >= site->devices) {
    promise.SetError(ffi::Error::InvalidArgument(
        "kernel " + site->kernel->name + " got no valid device id"));
    return future;
  }
  Arrive(*site->kernel,
         {run.run_id, site, *device->typed_data(), site->devices,
          Collect(args, arg_count, rets, ordinal, /*with_sizes=*/true),
          [promise](const Outcome& outcome) mutable {
            outcome ? promise.SetError(ToError(*outcome))
                    : promise.SetAvailable();
          }});
  return future;
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, Instantiate,
                       ffi::Ffi::BindInstantiate().Attrs());

XLA_FFI_DEFINE_HANDLER(kExecute, Execute,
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
  return {&Site::id, &site_type_info, reinterpret_cast<void*>(kInstantiate),
          reinterpret_cast<void*>(kExecute),
          reinterpret_cast<void*>(kExecuteCollective)};
}

void SetMaxThreads(int64_t threads) { max_threads = threads; }

}  // namespace smalti::runtime
