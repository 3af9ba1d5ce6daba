#include "jaxlib_ext/runtime/barriers.h"

#include <mutex>

namespace smalti::runtime {
namespace {

struct Leftovers {
  std::mutex mutex;
  std::map<BarrierId, int64_t> counts;
};

Leftovers& TheLeftovers() {
  static Leftovers& leftovers = *new Leftovers;
  return leftovers;
}

}  // namespace

int64_t BoundBarriers::Bind(const BarrierId& id, const int64_t* cell) {
  if (!cells_.emplace(cell, id).second) return 0;
  std::lock_guard lock(TheLeftovers().mutex);
  const auto left = TheLeftovers().counts.extract(id);
  return left ? left.mapped() : 0;
}

void BoundBarriers::Keep() const {
  for (const auto& [cell, id] : cells_) {
    if (*cell == 0) continue;
    std::lock_guard lock(TheLeftovers().mutex);
    TheLeftovers().counts[id] += *cell;
  }
}

}  // namespace smalti::runtime
