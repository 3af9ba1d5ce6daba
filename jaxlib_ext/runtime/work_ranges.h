// Hands out numbered items of work so that each thread gets neighbouring ones,
// which tend to share data and pages.

#ifndef JAXLIB_EXT_RUNTIME_WORK_RANGES_H_
#define JAXLIB_EXT_RUNTIME_WORK_RANGES_H_

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

namespace smalti::runtime {

// Each seat starts with an equal range of the items, and takes them in order.
// When it has none left, it steals the range of the first seat whose thread has
// not come, or else the back half of the longest range.
//
// So the thread in seat 0 never passes over an item that no thread has: if it
// stops at some item, all lower ones are still sure to be taken.
class WorkRanges {
 public:
  // A range shorter than `worth_stealing` is left to the thread that has it.
  WorkRanges(int64_t count, size_t seats, int64_t worth_stealing = 1);

  size_t seats() const { return seats_.size(); }

  // No two threads may use one seat at once.
  std::optional<int64_t> Take(size_t seat);

 private:
  struct Range {
    int64_t size() const { return end - first; }

    int64_t first = 0, end = 0;
  };

  struct alignas(64) Seat {
    std::mutex mutex;
    Range range;
    bool occupied = false;
  };

  Range Steal();

  const int64_t worth_stealing_;
  std::vector<Seat> seats_;
};

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_WORK_RANGES_H_
