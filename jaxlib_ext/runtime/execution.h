// One execution of a program on several devices: where they wait for each
// other, and the error that they will all raise at its end.
//
// XLA aborts the process if one device fails while another waits in a
// collective. So no operation fails but the last, `Finish`. An error is
// recorded, later kernels are skipped, and the devices leave their loops
// together. jaxlib_ext/lockstep/ puts these operations into a program.
//
// No thread waits here. A device that comes early leaves a callback, and XLA
// goes on with whatever else that device can do. So independent operations may
// be reached in different orders on different devices.

#ifndef JAXLIB_EXT_RUNTIME_EXECUTION_H_
#define JAXLIB_EXT_RUNTIME_EXECUTION_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "jaxlib_ext/runtime/interrupt.h"
#include "jaxlib_ext/runtime/kernel.h"
#include "jaxlib_ext/runtime/launch.h"

namespace smalti::runtime {

// An operation's place in its program.
struct Site {
  // The ids of the conditionals and loops around it, outermost first. The
  // devices that reach it are those that took the same way through these.
  std::vector<int64_t> scopes;
};

// Thread-safe.
class Execution {
 public:
  struct Id {
    int64_t run;      // XLA's, the same on all devices.
    int64_t devices;  // How many share this object.
    int64_t only;     // The ordinal of a device that has one to itself, or -1.
  };

  // Called once, on any thread, with the execution's error so far. All the
  // devices of a rendezvous get the same. It may block.
  using Done = std::function<void(const Outcome&)>;

  // The first device to ask makes it, and `Finish` ends it.
  static std::shared_ptr<Execution> Get(const Id& id);
  static size_t LiveCount();

  explicit Execution(const Id& id) : id_(id) {}

  // Records an error of the device `ordinal`. Until the next rendezvous is
  // complete, that of a lower device replaces it, so that timing does not
  // decide. Later errors may come from poison, and are dropped.
  void Fail(int64_t ordinal, Failure failure);

  // Records an error that stops every device at once.
  void FailAll(Failure failure) { Fail(-1, std::move(failure)); }

  // Kernels on devices from this ordinal up should stop.
  const std::atomic<int64_t>& first_stopped() const { return first_stopped_; }

  // Whether the device should skip its work, after an error or Ctrl-C.
  bool Stops(int64_t ordinal);

  Outcome outcome();

  // Waits for the devices that reach `site`.
  void Barrier(const Site& site, int64_t ordinal, Done done);

  // Runs `kernel` once, for all the devices that reach `site`. `device` is the
  // logical id. The kernel fails if it needs a device that took another way.
  void RunCollective(const Site& site, const Kernel& kernel, int64_t device,
                     Operands operands, Done done,
                     HelperThreads* helpers = nullptr);

  // Has the last device to reach `site` call `run` with its operands, and
  // copies its last `results` buffers to the others. All must bring the same.
  void RunOnce(const Site& site, Operands operands, size_t results,
               const std::function<Outcome(const Operands&)>& run, Done done);

  // The decision of the conditional or loop that is the last of `site.scopes`.
  // `*choice` is the index of a branch, or whether the loop goes on. After an
  // error it becomes 0 on all the devices.
  enum class Control { kConditional, kLoop };
  void Branch(const Site& site, Control control, int64_t ordinal,
              int32_t* choice, Done done);

  // A device's last operation.
  void Finish(const Site& site, int64_t ordinal, Done done);

 private:
  struct Arrival {
    int64_t ordinal;
    Done done;
    int32_t* choice = nullptr;
    int64_t device = 0;
    Operands operands = {};
  };
  using Arrivals = std::vector<Arrival>;

  // Returns all the arrivals to the last device, and none to the others.
  Arrivals Arrive(const Site& site, Arrival arrival);
  Outcome CommitOutcome();
  static void Release(Arrivals arrivals, const Outcome& outcome);

  const Id id_;
  const InterruptWatch interrupt_;
  std::atomic<int64_t> first_stopped_{INT64_MAX};

  std::mutex mutex_;
  Outcome outcome_;
  // By ordinal and scope: how many devices have entered it together.
  std::map<std::pair<int64_t, int64_t>, size_t> active_;
  // By site and number expected. A device that has left an inner loop may come
  // back to its site while fewer are still going round it.
  std::map<std::pair<const Site*, size_t>, Arrivals> waiting_;
};

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_EXECUTION_H_
