// The functions that generated code calls, but for the copies.

#include "jaxlib_ext/runtime/abi.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "jaxlib_ext/runtime/context.h"
#include "jaxlib_ext/runtime/format.h"
#include "jaxlib_ext/runtime/sanitizer/probes.h"
#include "jaxlib_ext/runtime/sanitizer/state.h"

namespace smalti::runtime {
namespace {

// Whether `task` should give up. After a SIGINT, Python has a say in that.
bool Stops(Worker& worker, int64_t task) {
  if (!worker.call.signalled()) return worker.call.Stops(task);
  bool stops;
  worker.scheduler.OnThreadStack([&] { stops = worker.call.Stops(task); });
  return stops;
}

// For a call that is stopping. The reason is on record when this returns.
Status StopWorker(Context& context) {
  Call& call = context.worker.call;
  if (call.cancelled()) call.Fail(INT64_MIN, Interrupted(call.kernel()));
  context.worker.scheduler.Stop();
  return kStop;
}

// A null `format` keeps the wait out of a deadlock's report.
[[gnu::noinline]] Status Block(Context& context, int64_t* cell,
                               int64_t at_least, int64_t decrement,
                               const char* format, const int64_t* values) {
  if (const Status status = smalti_poll(&context)) return status;
  Worker& worker = context.worker;
  const auto wake = worker.scheduler.Wait(cell, at_least, decrement);
  if (wake == Scheduler::Wake::kAcquired) return 0;
  if (wake == Scheduler::Wake::kDeadlocked) {
    worker.deadlocked_task =
        std::min(worker.deadlocked_task.value_or(INT64_MAX), context.task);
    if (format) {
      worker.blocked_waits.push_back(
          context.DevicePrefix() + Format(format, values) + " (holds " +
          std::to_string(*cell) + ", needs " + std::to_string(at_least) + ")");
    }
  }
  return kStop;
}

// Null if `address` is in neither the arena nor a buffer of `from`.
char* Translate(const char* address, const Device& from, const Device& to,
                int64_t arena_bytes) {
  // The nearest start wins, since one buffer's end may be the next one's start,
  // and an empty buffer may start anywhere.
  char* result = nullptr;
  uintptr_t nearest = UINTPTR_MAX;
  const auto consider = [&](const void* mine, void* theirs, uintptr_t size) {
    const uintptr_t offset = reinterpret_cast<uintptr_t>(address) -
                             reinterpret_cast<uintptr_t>(mine);
    if (offset > size || offset > nearest) return;
    if (offset == nearest && size == 0) return;
    nearest = offset;
    result = static_cast<char*>(theirs) + offset;
  };
  consider(from.arena, to.arena, arena_bytes);
  for (size_t i = 0; i < from.operands->buffers.size(); ++i) {
    consider(from.operands->buffers[i], to.operands->buffers[i],
             from.operands->sizes[i]);
  }
  return result;
}

}  // namespace

int64_t smalti_next_task(Context* context, int64_t count) {
  Worker& worker = context->worker;
  Device& device = context->device;
  if (worker.before_task) worker.before_task();
  std::call_once(device.counted,
                 [&] { device.tasks.emplace(count, device.workers); });
  const int64_t task = device.tasks->Take(worker.seat).value_or(INT64_MAX);
  if (task < context->task) worker.call.write_logs().Add(worker.write_log);
  if (!Stops(worker, task)) return context->task = task;
  StopWorker(*context);
  return INT64_MAX;
}

void smalti_share(Context* context, Piece piece, void* env, int64_t count,
                  char* frame, int64_t frame_bytes) {
  if (HelperThreads* helpers = context->worker.helpers)
    return helpers->Run(piece, env, count, frame, frame_bytes);
  for (int64_t i = 0; i < count; ++i) piece(env, i, i - 1, frame);
}

void smalti_queue_copy(Context* context, char* dst, const char* src,
                       int64_t rank, int64_t itemsize,
                       const int64_t* geometry) {
  context->worker.fills.BeforeCopy(dst, src, rank, itemsize, geometry);
  HelperThreads* helpers = context->worker.helpers;
  if (!helpers) return smalti_copy(dst, src, rank, itemsize, geometry);
  if (helpers->copies().Add(dst, src, rank, itemsize, geometry))
    helpers->WakeForCopies();
}

void smalti_log_write(Context* context, char* address, int64_t length,
                      int64_t count, int64_t stride) {
  context->worker.write_log.Add(address, length, count, stride);
}

void smalti_fill_unlogged(Context* context, char* array, int64_t bytes,
                          const char* element, int64_t itemsize) {
  context->worker.write_log.FillLater({array, bytes, element, itemsize});
}

void smalti_await_copies(Context* context, const char* address, int64_t first,
                         int64_t end) {
  const auto base = reinterpret_cast<uintptr_t>(address);
  context->worker.fills.FillNow({base + first, base + end});
  if (HelperThreads* helpers = context->worker.helpers)
    helpers->copies().WaitForOverlapping(base + first, base + end);
}

void smalti_fail(Context* context, const char* format, const int64_t* values) {
  context->Fail(Failure::kKernel, Format(format, values));
}

void smalti_print(Context* context, const char* format, const int64_t* values) {
  context->printed += Format(format, values);
  context->FlushLines();
}

void smalti_send_to_host(Context* context, const char* data, int64_t bytes) {
  context->to_host.append(data, bytes);
}

Status smalti_call_host(Context* context, int64_t index, const char* format,
                        const int64_t* values) {
  if (const Status status = smalti_poll(context)) return status;
  context->from_host = std::exchange(context->to_host, {});
  const Outcome failure = context->CallHost(index, context->from_host);
  if (!failure) return 0;
  context->Fail(failure->kind,
                Format(format, values) + ":\n" + failure->message);
  return kStop;
}

void smalti_receive_from_host(Context* context, char* data, int64_t bytes) {
  context->from_host.erase(0, context->from_host.copy(data, bytes));
}

int64_t smalti_note_origin(Context* context, const int64_t* shape, int64_t rank,
                           const char* format, const int64_t* values) {
  return context->worker.origins.Add(
      context->DevicePrefix() + Format(format, values), {shape, shape + rank});
}

Status smalti_report_origin(Context* context, int64_t number,
                            const char* format, const int64_t* values) {
  context->Fail(Failure::kKernel, Format(format, values) + "\n" +
                                      context->worker.origins.Describe(number));
  return kStop;
}

Status smalti_poll(Context* context) {
  Worker& worker = context->worker;
  if (worker.scheduler.stopped()) return kStop;
  if (Stops(worker, context->task)) {
    return StopWorker(*context);
  }
  return 0;
}

Status smalti_yield(Context* context) {
  context->worker.scheduler.Yield();
  return smalti_poll(context);
}

Status smalti_fork(Context* context, Member member, void* env, int64_t count,
                   char* arena, int64_t arena_stride) {
  sanitizer::WorkerState* const sanitizer = context->worker.sanitizer;
  std::vector<sanitizer::Actor> actors;
  const auto run = [&](int64_t index) {
    Context child{context->worker, context->device, context->task};
    if (sanitizer) {
      child.actor = sanitizer->ordering.Start(context->actor);
      actors.push_back(child.actor);
    }
    child.Finish(member(&child, env, arena + index * arena_stride, index));
  };
  context->worker.scheduler.Fork(count, std::cref(run));
  if (sanitizer) sanitizer->ordering.Join(context->actor, actors);
  return smalti_poll(context);
}

void smalti_signal(Context* context, int64_t* cell, int64_t amount) {
  context->worker.scheduler.Signal(cell, amount);
}

Status smalti_wait(Context* context, int64_t* cell, int64_t at_least,
                   int64_t decrement, const char* format,
                   const int64_t* values) {
  if (*cell < at_least) {
    return Block(*context, cell, at_least, decrement, format, values);
  }
  *cell -= decrement;
  return 0;
}

int64_t smalti_read(Context*, const int64_t* cell) { return *cell; }

int64_t smalti_device(Context* context) { return context->device.id; }

int64_t smalti_device_count(Context* context) {
  return context->worker.device_count;
}

char* smalti_peer(Context* context, const char* address, int64_t device,
                  const char* format, const int64_t* values) {
  if (device == context->device.id) return const_cast<char*>(address);
  const Worker& worker = context->worker;
  const auto fail = [&](const std::string& problem) {
    context->Fail(Failure::kKernel, Format(format, values) + ": " + problem);
    return nullptr;
  };
  if (device < 0 || device >= worker.device_count) {
    return fail("device id " + std::to_string(device) +
                " is out of bounds for a mesh of size " +
                std::to_string(worker.device_count));
  }
  const Device& peer = worker.devices[device];
  if (!peer.operands) {
    return fail("deadlock: device " + std::to_string(device) +
                " never reached this kernel");
  }
  char* result = Translate(address, context->device, peer,
                           worker.call.kernel().arena_bytes);
  return result ? result : fail("the remote address is out of bounds");
}

Status smalti_device_barrier(Context* context) {
  Worker& worker = context->worker;
  const int64_t present =
      std::count_if(worker.devices, worker.devices + worker.device_count,
                    [](const Device& device) { return device.operands; });
  if (present == 1) return 0;
  smalti_signal(context, &worker.barrier_arrivals, 1);
  return smalti_wait(context, &worker.barrier_arrivals,
                     ++context->device.barriers_passed * present, 0, nullptr,
                     nullptr);
}

Status smalti_lockstep(Context* context) {
  context->worker.scheduler.YieldUntilIdle();
  return smalti_poll(context);
}

void smalti_bind_barrier(Context* context, int64_t* cell, int64_t collective_id,
                         int64_t core) {
  const BarrierId id{collective_id, context->device.operands->ordinal, core};
  smalti_signal(context, cell, context->worker.barriers.Bind(id, cell));
}

std::map<std::string, uintptr_t> AbiSymbols() {
#define SMALTI_SYMBOL(name) {#name, reinterpret_cast<uintptr_t>(&name)}
  std::map<std::string, uintptr_t> symbols = {
      SMALTI_SYMBOL(smalti_next_task),
      SMALTI_SYMBOL(smalti_log_write),
      SMALTI_SYMBOL(smalti_fill_unlogged),
      SMALTI_SYMBOL(smalti_fail),
      SMALTI_SYMBOL(smalti_print),
      SMALTI_SYMBOL(smalti_poll),
      SMALTI_SYMBOL(smalti_yield),
      SMALTI_SYMBOL(smalti_copy),
      SMALTI_SYMBOL(smalti_fork),
      SMALTI_SYMBOL(smalti_signal),
      SMALTI_SYMBOL(smalti_wait),
      SMALTI_SYMBOL(smalti_read),
      SMALTI_SYMBOL(smalti_device),
      SMALTI_SYMBOL(smalti_device_count),
      SMALTI_SYMBOL(smalti_peer),
      SMALTI_SYMBOL(smalti_device_barrier),
      SMALTI_SYMBOL(smalti_bind_barrier),
      SMALTI_SYMBOL(smalti_share),
      SMALTI_SYMBOL(smalti_queue_copy),
      SMALTI_SYMBOL(smalti_await_copies),
      SMALTI_SYMBOL(smalti_lockstep),
      SMALTI_SYMBOL(smalti_send_to_host),
      SMALTI_SYMBOL(smalti_call_host),
      SMALTI_SYMBOL(smalti_receive_from_host),
      SMALTI_SYMBOL(smalti_note_origin),
      SMALTI_SYMBOL(smalti_report_origin),
  };
#undef SMALTI_SYMBOL
  symbols.merge(sanitizer::ProbeSymbols());
  return symbols;
}

}  // namespace smalti::runtime
