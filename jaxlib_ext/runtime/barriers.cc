#include "jaxlib_ext/runtime/barriers.h"

#include <mutex>

namespace smalti::runtime {
namespace {

struct SavedCounts {
  std::mutex mutex;
  std::map<BarrierId, int64_t> counts;
};

SavedCounts& TheSavedCounts() {
  static SavedCounts& saved = *new SavedCounts;
  return saved;
}

}  // namespace

int64_t BoundBarriers::Bind(const BarrierId& id, const int64_t* cell) {
  if (!cells_.emplace(cell, id).second) return 0;
  std::lock_guard lock(TheSavedCounts().mutex);
  const auto left = TheSavedCounts().counts.extract(id);
  return left ? left.mapped() : 0;
}

void BoundBarriers::Keep() const {
  for (const auto& [cell, id] : cells_) {
    if (*cell == 0) continue;
    std::lock_guard lock(TheSavedCounts().mutex);
    TheSavedCounts().counts[id] += *cell;
  }
}

}  // namespace smalti::runtime
