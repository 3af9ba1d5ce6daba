// Gathers the devices of one process for a collective call.
//
// No thread waits here. A device that comes early leaves its operands and a
// callback, and XLA goes on with whatever else that device can do; the last to
// come runs the call for all. So two independent calls, or a call and one of
// XLA's collectives, may be reached in different orders on different devices.

#ifndef JAXLIB_EXT_RUNTIME_RENDEZVOUS_H_
#define JAXLIB_EXT_RUNTIME_RENDEZVOUS_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>

#include "jaxlib_ext/runtime/kernel.h"
#include "jaxlib_ext/runtime/launch.h"

namespace smalti::runtime {

struct Arrival {
  int64_t run;       // The execution of a program, the same on all its devices.
  const void* site;  // The call within the program.
  int64_t device;    // The logical id, in [0, device_count).
  int64_t device_count;
  Operands operands;
  // Called once, on any thread, when no device uses `operands` any more. It may
  // block.
  std::function<void(const Outcome&)> done;
};

// `kernel` must live until `arrival.done` is called.
void Arrive(const Kernel& kernel, Arrival arrival);

// A call that each device runs alone still ends on all of them together. Were
// one to fail by itself, the rest would go on to XLA's next collective and wait
// there until XLA aborted the process.
struct Attendance {
  std::atomic<int64_t> running{0};  // Devices now inside the call.
  // Set once the others have briefly waited in vain for a device, as they do in
  // a branch that only some take. From then on none waits at this site.
  std::atomic<bool> irregular{false};
};

// For a device that has run its call without error: `arrival.done` is called
// when all have, or one has failed. It needs no device id or operands.
void AwaitOthers(const Kernel& kernel, Attendance& attendance, Arrival arrival);

// Says that a device has dropped out of `run`: the others' collective calls,
// now and later, fail in the same way.
void AbandonRun(int64_t run, const Failure& failure);

// Nothing tells that a device has skipped a call, in a branch of its own, or
// has failed outside a kernel. So once the whole process has been idle for this
// long, a call goes ahead with the devices it has, and fails if it needs more.
void SetRendezvousPatience(std::chrono::milliseconds patience);

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_RENDEZVOUS_H_
