#include "jaxlib_ext/runtime/work_ranges.h"

#include <utility>

namespace smalti::runtime {

WorkRanges::WorkRanges(int64_t count, size_t seats, int64_t worth_stealing)
    : worth_stealing_(worth_stealing), seats_(seats) {
  int64_t first = 0;
  for (Seat& seat : seats_) {
    const int64_t left = count - first, sharers = seats--;
    seat.range = {first, first + left / sharers + (left % sharers > 0)};
    first = seat.range.end;
  }
  seats_[0].occupied = true;
}

std::optional<int64_t> WorkRanges::Take(size_t seat) {
  Seat& mine = seats_[seat];
  std::unique_lock lock(mine.mutex);
  mine.occupied = true;
  if (mine.range.size() == 0) {
    lock.unlock();
    const Range stolen = Steal();
    if (stolen.size() == 0) return std::nullopt;
    lock.lock();
    mine.range = stolen;
  }
  return mine.range.first++;
}

WorkRanges::Range WorkRanges::Steal() {
  while (true) {
    Seat* victim = nullptr;
    int64_t longest = worth_stealing_ - 1;
    for (Seat& seat : seats_) {
      std::lock_guard lock(seat.mutex);
      if (!seat.occupied && seat.range.size() > 0) {
        return std::exchange(seat.range, {});
      }
      if (seat.range.size() > longest) {
        victim = &seat;
        longest = seat.range.size();
      }
    }
    if (!victim) return {};
    std::lock_guard lock(victim->mutex);
    if (Range& range = victim->range; range.size() > 0) {
      const int64_t middle = range.first + range.size() / 2;
      return {middle, std::exchange(range.end, middle)};
    }
  }
}

}  // namespace smalti::runtime
