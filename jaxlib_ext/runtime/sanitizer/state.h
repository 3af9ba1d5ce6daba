// The sanitizer's state during one call, and its verdict at the end.
//
// Members and copies never leave their worker, so each worker looks for races
// among them alone, and takes no lock to do so.

#ifndef JAXLIB_EXT_RUNTIME_SANITIZER_STATE_H_
#define JAXLIB_EXT_RUNTIME_SANITIZER_STATE_H_

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "jaxlib_ext/runtime/sanitizer/history.h"
#include "jaxlib_ext/runtime/sanitizer/ordering.h"
#include "jaxlib_ext/runtime/sanitizer/provenance_log.h"
#include "jaxlib_ext/runtime/sanitizer/site.h"

namespace smalti::runtime::sanitizer {

// An address, and the compiler's number for what is there: buffers share
// addresses over time, and a block may start where its array does.
using BufferId = std::pair<int64_t, int64_t>;

struct WorkerState {
  struct Buffer {
    History history;
    Clock atomics;
  };

  const char* origins = nullptr;
  bool races_only_warn = false;
  std::set<std::pair<const char*, const char*>> warned;  // Pairs of sites.
  Ordering ordering;
  std::map<Actor, std::shared_ptr<Copy>> issuing;
  std::map<BufferId, Buffer> buffers;
  // The accesses of each parallel loop, by who runs it and its number.
  std::map<std::pair<Actor, int64_t>, std::map<BufferId, History>> loops;
  ProvenanceLog provenance;
  std::map<BufferId, Integers> shard_origins;

  // `index` as reports give it: in the whole array, if `buffer` is a shard.
  std::string ElementText(BufferId buffer, Integers index) const;
};

// Thread-safe until `Verdict`.
class CallState {
 public:
  struct Shadow {
    Integers shape;
    int64_t itemsize = 1;  // An element's origin is the first of its bytes.
    uint8_t initial = 0;
    std::optional<Site> output;  // Set if it must end up all zeros.
  };

  // The accesses of grid steps that a chip may run at once.
  struct Steps {
    std::mutex mutex;
    std::map<BufferId, History> histories;
  } steps;

  std::once_flag started;

  WorkerState& AddWorker();

  // The same bytes for the same buffer. Null if there is no memory for them.
  uint8_t* ShadowOf(BufferId buffer, Shadow shadow);

  // What is wrong with the semaphores and outputs that the kernel has left.
  std::optional<std::string> Verdict() const;

 private:
  struct Allocated : Shadow {
    BufferId buffer;
    int64_t size;  // In bytes.
    std::unique_ptr<uint8_t[]> bytes;
  };

  std::string DescribeOutput(const Allocated& shadow, int64_t flat) const;

  std::mutex mutex_;
  std::deque<WorkerState> workers_;
  std::deque<Allocated> shadows_;  // In an order that does not vary by run.
  std::map<BufferId, Allocated*> by_buffer_;
};

}  // namespace smalti::runtime::sanitizer

#endif  // JAXLIB_EXT_RUNTIME_SANITIZER_STATE_H_
