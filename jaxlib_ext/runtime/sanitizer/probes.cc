#include "jaxlib_ext/runtime/sanitizer/probes.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <functional>
#include <mutex>
#include <new>
#include <type_traits>
#include <utility>

#include "jaxlib_ext/runtime/context.h"
#include "jaxlib_ext/runtime/sanitizer/state.h"

namespace smalti::runtime::sanitizer {
namespace {

std::atomic<bool> race_found{false};

Integers ListAt(const int64_t* list) {
  return Integers(list + 1, list + 1 + *list);
}

// One call of a probe. Arguments are taken in order.
struct Probe {
  int64_t Take() { return *arguments++; }
  BufferId TakeBuffer() { return BufferId{Take(), Take()}; }
  AccessKind TakeKind() { return {Take() != 0, Take() != 0, Take() != 0}; }
  Integers TakeList() { return ListAt(SkipList()); }
  const int64_t* SkipList() {
    return std::exchange(arguments, arguments + 1 + *arguments);
  }

  Site site() const {
    return {format, Integers(values, values + value_count),
            context.worker.device_count > 1 ? context.device.id : -1};
  }
  WorkerState& state() const { return *context.worker.sanitizer; }
  Status Fail(const std::string& report) const {
    context.Fail(Failure::kKernel, report);
    return kStop;
  }

  Context& context;
  const int64_t* arguments;
  const char* format;
  const int64_t* values;
  int64_t value_count;
};

Status Start(Probe& probe) {
  Worker& worker = probe.context.worker;
  if (!worker.sanitizer) {
    worker.sanitizer = &worker.call.sanitizer().AddWorker();
  }
  worker.sanitizer->origins = reinterpret_cast<const char*>(probe.Take());
  const bool looks_for_races = probe.Take();
  worker.sanitizer->races_only_warn = probe.Take();
  if (looks_for_races) {
    std::call_once(worker.call.sanitizer().started, [] { race_found = false; });
  }
  probe.context.actor = worker.sanitizer->ordering.Start(std::nullopt);
  return 0;
}

Status Shard(Probe& probe) {
  const BufferId buffer = probe.TakeBuffer();
  probe.state().shard_origins[buffer] = probe.TakeList();
  return 0;
}

// Values.

uint8_t* Shadow(Probe& probe) {
  const BufferId buffer = probe.TakeBuffer();
  CallState::Shadow shadow;
  shadow.initial = probe.Take();
  if (probe.Take()) shadow.output = probe.site();
  shadow.itemsize = probe.Take();
  shadow.shape = probe.TakeList();
  CallState& state = probe.context.worker.call.sanitizer();
  if (uint8_t* bytes = state.ShadowOf(buffer, std::move(shadow))) return bytes;
  probe.context.Fail(Failure::kOutOfMemory,
                     "out of memory for the shadow of " + probe.site().Text());
  return nullptr;
}

Status TaintedRead(Probe& probe) {
  probe.state().provenance.LogRead(probe.Take(), probe.site());
  return 0;
}

Status Sink(Probe& probe) {
  const WorkerState& state = probe.state();
  return probe.Fail(DescribeTaint(state.origins, probe.Take(),
                                  state.provenance.tainted_reads(),
                                  probe.site().Text()));
}

Status Write(Probe& probe) {
  const int64_t array = probe.Take();
  probe.state().provenance.LogWrite(array, probe.TakeList(), probe.site());
  return 0;
}

Status Visit(Probe& probe) {
  const BufferId array = probe.TakeBuffer();
  const int64_t step = probe.Take();
  const bool may_revisit = probe.Take();
  ProvenanceLog::Box box = probe.TakeList();
  const auto last =
      probe.state().provenance.LogVisit(array.first, box, step, probe.site());
  if (!last || may_revisit) return 0;
  box.resize(box.size() / 2);
  return probe.Fail(
      "Revisited block at " + probe.state().ElementText(array, box) + ": " +
      probe.site().Text() + ", was left and written back after being " +
      last->Text() +
      ". A chip does not fetch it again, so it comes back uninitialized, and "
      "its two write-backs race. Make the grid axes that its index map ignores "
      "the last ones.");
}

// Races.

// Calls `visit` with each region of a footprint, until one gives a Status.
template <typename Visitor>
Status ForEachRegion(Probe& probe, Visitor visit) {
  const bool scattered = probe.Take();
  const int64_t offset = probe.Take(), width = probe.Take();
  if (!scattered) {
    std::vector<Region::Dimension> dimensions(probe.Take() / 2 + 1, {width, 1});
    for (size_t d = 1; d < dimensions.size(); ++d) {
      dimensions[d] = {probe.Take(), probe.Take()};
      if (dimensions[d].size <= 0) return 0;
    }
    return visit(Region(offset, std::move(dimensions)));
  }
  const auto* first = reinterpret_cast<const int64_t*>(offset);
  Integers offsets(first, first + probe.TakeList()[0]);
  if (!std::is_sorted(offsets.begin(), offsets.end())) {
    std::sort(offsets.begin(), offsets.end());
  }
  auto next = std::lower_bound(offsets.begin(), offsets.end(), 0);
  while (next != offsets.end()) {
    const int64_t begin = *next;
    int64_t end = begin;
    while (next != offsets.end() && *next <= end) end = *next++ + width;
    if (const Status status = visit(Region(begin, {{end - begin, 1}}))) {
      return status;
    }
  }
  return 0;
}

// Enters the access that the rest of the arguments describe. `advise` gives
// the end of a report from the earlier access.
template <typename Adviser>
Status Record(Probe& probe, BufferId id, History& history, AccessKind kind,
              Epoch epoch, const std::shared_ptr<Copy>& copy,
              const History::Precedes& precedes, Adviser advise) {
  WorkerState& state = probe.state();
  const int64_t itemsize = probe.Take();
  const int64_t* shape = probe.SkipList();  // Only a report needs it.
  return ForEachRegion(probe, [&](Region region) {
    const auto conflict = history.Add(
        {std::move(region), kind, epoch, copy, probe.site()}, precedes);
    if (!conflict) return 0;
    race_found = true;
    const Access& earlier = conflict->earlier;
    if (!state.warned.emplace(probe.format, earlier.site.format).second) {
      return 0;
    }
    const std::string report =
        "race at element " +
        state.ElementText(id,
                          Unravel(conflict->byte / itemsize, ListAt(shape))) +
        " between " + probe.site().Text() + ", and " + earlier.site.Text() +
        ". " + advise(earlier);
    if (!state.races_only_warn) return probe.Fail(report);
    std::fprintf(stderr, "smalti: warning: %s\n", report.c_str());
    return 0;
  });
}

Status CheckAccess(Probe& probe) {
  WorkerState& state = probe.state();
  Ordering& ordering = state.ordering;
  const Actor actor = probe.context.actor;
  const BufferId id = probe.TakeBuffer();
  WorkerState::Buffer& buffer = state.buffers[id];
  const AccessKind kind = probe.TakeKind();
  const std::shared_ptr<Copy>& copy = state.issuing[actor];
  // A lock may be made of atomics, so they order those who use them.
  if (kind.atomic && !copy) ordering.PassThrough(actor, buffer.atomics);

  const auto is_over = [&](const Access& earlier) {
    if (!earlier.copy) return ordering.IsAfter(actor, earlier.epoch);
    return ordering.IsAfterAny(actor, earlier.copy->written) ||
           (!earlier.kind.write &&
            ordering.IsAfterAny(actor, earlier.copy->read));
  };
  const auto precedes = [&](const Access& earlier) {
    const bool in_one_queue = copy && earlier.copy && copy->queue &&
                              copy->queue == earlier.copy->queue;
    return (copy && earlier.copy == copy) || in_one_queue || is_over(earlier);
  };
  if (ordering.live_actors() == 1 && probe.context.worker.device_count == 1) {
    buffer.history.Prune(std::cref(is_over));
  }
  const auto advise = [&](const Access& earlier) {
    if (earlier.copy && earlier.copy->written.empty() &&
        (earlier.kind.write || earlier.copy->read.empty())) {
      return "The latter is still in flight: wait for it first.";
    }
    return "Nothing orders the two: signal a semaphore or barrier after the "
           "one and wait for it before the other, or give each its own memory.";
  };
  return Record(probe, id, buffer.history, kind, ordering.Now(actor), copy,
                std::cref(precedes), advise);
}

Status CheckStepAccess(Probe& probe) {
  const int64_t key = probe.Take();
  CallState::Steps& steps = probe.context.worker.call.sanitizer().steps;
  std::lock_guard lock(steps.mutex);
  const BufferId id = probe.TakeBuffer();
  History& history = steps.histories[id];
  const AccessKind kind = probe.TakeKind();
  const auto precedes = [&](const Access& earlier) {
    return earlier.epoch.time == key;
  };
  const auto advise = [](const Access&) {
    return "These steps differ along a parallel grid axis, so a chip may run "
           "them at once. Give each its own part of the array; or mark the "
           "axis 'arbitrary' on a TPU, and use atomics on a GPU.";
  };
  return Record(probe, id, history, kind, {0, key}, nullptr, precedes, advise);
}

Status StartLoop(Probe& probe) {
  probe.state().loops.erase({probe.context.actor, probe.Take()});
  return 0;
}

Status CheckLoopAccess(Probe& probe) {
  auto& histories = probe.state().loops[{probe.context.actor, probe.Take()}];
  const int64_t step = probe.Take();
  const BufferId id = probe.TakeBuffer();
  History& history = histories[id];
  const AccessKind kind = probe.TakeKind();
  const auto precedes = [&](const Access& earlier) {
    return earlier.epoch.time == step;
  };
  const auto advise = [](const Access&) {
    return "A chip may run the steps of a `parallel_loop` in any order. Give "
           "each its own elements, pass values on in `carry`, or use "
           "`pl.loop`.";
  };
  return Record(probe, id, history, kind, {0, step}, nullptr, precedes, advise);
}

Status Forget(Probe& probe) {
  probe.state().buffers.erase(probe.TakeBuffer());
  return 0;
}

Status Issue(Probe& probe) {
  const auto copy = std::make_shared<Copy>();
  copy->queue = probe.Take();
  if (copy->queue) probe.state().ordering.Enqueue(probe.context.actor, copy);
  probe.state().issuing[probe.context.actor] = copy;
  return 0;
}

Status Issued(Probe& probe) {
  probe.state().issuing[probe.context.actor] = nullptr;
  return 0;
}

Status Send(Probe& probe) {
  const int64_t cell = probe.Take(), amount = probe.Take();
  const Actor actor = probe.context.actor;
  Signal signal{amount, probe.site(), probe.Take() != 0};
  const bool source_read = probe.Take();
  signal.written = probe.Take();
  if (source_read || signal.written) signal.copy = probe.state().issuing[actor];
  Ordering& ordering = probe.state().ordering;
  ordering.Send(actor, cell, std::move(signal));
  const int64_t period = probe.Take();
  const Site* missed = period ? ordering.MissedPhase(cell, period) : nullptr;
  if (!missed) return 0;
  return probe.Fail(
      "a barrier completes twice with no wait in between: first by " +
      missed->Text() + ", then by " + probe.site().Text() +
      ". A wait tells only odd phases from even ones, so it could miss both "
      "and hang. Wait for each phase before the next can end, or count both "
      "in `num_arrivals`.");
}

Status Waited(Probe& probe) {
  const int64_t cell = probe.Take(), at_least = probe.Take();
  probe.state().ordering.Receive(probe.context.actor, cell, at_least,
                                 probe.Take());
  return 0;
}

Status Drained(Probe& probe) {
  const int64_t queue = probe.Take();
  probe.state().ordering.Drain(probe.context.actor, queue, probe.Take());
  return 0;
}

Status Reset(Probe& probe) {
  const int64_t first = probe.Take();
  probe.state().ordering.Reset(first, first + probe.Take() * sizeof(int64_t));
  return 0;
}

// No exception may reach generated code.
template <auto kBody>
auto Entry(Context* context, const int64_t* arguments, const char* format,
           const int64_t* values, int64_t value_count) {
  Probe probe{*context, arguments, format, values, value_count};
  using Result = decltype(kBody(probe));
  try {
    return kBody(probe);
  } catch (const std::bad_alloc&) {
    context->Fail(Failure::kOutOfMemory, "the sanitizer is out of memory");
    if constexpr (std::is_pointer_v<Result>) {
      return Result{nullptr};
    } else {
      return kStop;
    }
  }
}

template <auto kBody>
std::pair<const std::string, uintptr_t> Symbol(const std::string& name) {
  return {"smalti_probe_" + name, reinterpret_cast<uintptr_t>(&Entry<kBody>)};
}

}  // namespace

std::map<std::string, uintptr_t> ProbeSymbols() {
  return {
      Symbol<Start>("start"),
      Symbol<Shard>("shard"),
      Symbol<Shadow>("shadow"),
      Symbol<TaintedRead>("tainted_read"),
      Symbol<Sink>("sink"),
      Symbol<Write>("write"),
      Symbol<Visit>("visit"),
      Symbol<CheckAccess>("access"),
      Symbol<CheckStepAccess>("step_access"),
      Symbol<StartLoop>("loop"),
      Symbol<CheckLoopAccess>("loop_access"),
      Symbol<Forget>("forget"),
      Symbol<Issue>("issue"),
      Symbol<Issued>("issued"),
      Symbol<Send>("signal"),
      Symbol<Waited>("waited"),
      Symbol<Drained>("drained"),
      Symbol<Reset>("reset"),
  };
}

bool RaceFound() { return race_found; }

}  // namespace smalti::runtime::sanitizer
