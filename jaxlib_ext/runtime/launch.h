// Runs one call of a kernel to its end, on threads or on devices.

#ifndef JAXLIB_EXT_RUNTIME_LAUNCH_H_
#define JAXLIB_EXT_RUNTIME_LAUNCH_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "jaxlib_ext/runtime/deferred_fills.h"
#include "jaxlib_ext/runtime/helper_threads.h"
#include "jaxlib_ext/runtime/interrupt.h"
#include "jaxlib_ext/runtime/kernel.h"

namespace smalti::runtime {

struct Failure {
  enum Kind { kKernel, kInterrupted, kOutOfMemory };
  Kind kind;
  std::string message;
};

// Empty if the call went well.
using Outcome = std::optional<Failure>;

Failure Interrupted(const Kernel& kernel);

// What may end a call from outside: Ctrl-C, or an error on another device.
struct Cancellation {
  // Whether `requested` may run Python code.
  bool signalled() const { return interrupt.signalled(); }

  bool requested() const {
    return interrupt.fired() ||
           (first_stopped &&
            ordinal >= first_stopped->load(std::memory_order_relaxed));
  }

  InterruptWatch interrupt;
  const std::atomic<int64_t>* first_stopped = nullptr;  // See execution.h.
  int64_t ordinal = 0;
};

// What one device brings to a call.
struct Operands {
  std::vector<void*> buffers;  // The operands, then the results.
  std::vector<int64_t> sizes;  // In bytes. Only where devices share them.
  int64_t ordinal = 0;         // Names the device within the process.
  int64_t callbacks = 0;       // The table of host.h that the kernel calls.
  std::vector<Fill> deferred = {};  // Of the kernel's `awaited` buffers.
};

// What a call site's last call showed.
struct CallProfile {
  // If so, the next call starts alone, and gets help only once it proves long.
  std::atomic<bool> was_short{false};
};

// Runs on the calling thread and on up to `workers - 1` others. It never waits
// for one that has not started, so a busy or nested pool cannot stall it. A
// lone worker may have `helpers` for its loops and copies.
Outcome Launch(const Kernel& kernel, const Operands& operands, int64_t workers,
               const Schedule& schedule, CallProfile& profile,
               HelperThreads* helpers = nullptr,
               Cancellation cancellation = {});

// Runs every device as a member on the calling thread. `devices` is indexed by
// logical id, and is null for a device that takes no part. Their loops and
// copies may be shared with `helpers`, which changes neither the order of the
// devices nor any result.
Outcome LaunchCollective(const Kernel& kernel,
                         const std::vector<const Operands*>& devices,
                         HelperThreads* helpers = nullptr);

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_LAUNCH_H_
