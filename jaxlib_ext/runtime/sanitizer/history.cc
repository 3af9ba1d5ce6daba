#include "jaxlib_ext/runtime/sanitizer/history.h"

#include <utility>

namespace smalti::runtime::sanitizer {
namespace {

// Of one region, by actors or steps that nothing orders. The bound keeps a
// buffer that all of them read from costing quadratic time.
constexpr int kMaxReaders = 64;

// Whether all that would conflict with `earlier` conflicts with `access` too,
// given that `earlier` precedes it.
bool Subsumes(const Access& access, const Access& earlier) {
  return (access.kind.write || !earlier.kind.write) &&
         (earlier.kind.atomic || !access.kind.atomic) &&
         access.region.Covers(earlier.region);
}

// Whether the two may touch the same bytes though nothing orders them.
bool MayOverlap(const Access& access, const Access& earlier) {
  return (access.kind.atomic && earlier.kind.atomic) ||
         (access.kind.frees && earlier.copy && earlier.copy->queue);
}

}  // namespace

std::optional<Conflict> History::Search(Index& index, const Access& access,
                                        const Precedes& precedes) {
  const Region& region = access.region;
  for (auto& [span, accesses] : index) {
    auto next = accesses.upper_bound(region.begin() - span);
    while (next != accesses.end() && next->first < region.end()) {
      const Access& earlier = next->second;
      if (precedes(earlier)) {
        next = Subsumes(access, earlier) ? accesses.erase(next) : ++next;
        continue;
      }
      if (!MayOverlap(access, earlier)) {
        if (const auto byte = region.Meet(earlier.region)) {
          return Conflict{earlier, *byte};
        }
      }
      ++next;
    }
  }
  return std::nullopt;
}

std::optional<Conflict> History::Add(Access access, const Precedes& precedes) {
  if (auto conflict = Search(writes_, access, precedes)) return conflict;
  if (access.kind.write) {
    if (auto conflict = Search(reads_, access, precedes)) return conflict;
  }
  const int64_t begin = access.region.begin();
  int64_t span = 1;
  while (span < access.region.end() - begin) span *= 2;
  auto& accesses = (access.kind.write ? writes_ : reads_)[span];
  int alike = 0;
  for (auto [next, end] = accesses.equal_range(begin); next != end; ++next) {
    Access& earlier = next->second;
    if (Subsumes(access, earlier) &&
        (precedes(earlier) || ++alike == kMaxReaders)) {
      earlier = std::move(access);
      return std::nullopt;
    }
  }
  accesses.emplace(begin, std::move(access));
  return std::nullopt;
}

void History::Prune(const Precedes& is_over) {
  if (adds_until_pruning_-- > 0) return;
  adds_until_pruning_ = 16;
  for (Index* index : {&reads_, &writes_}) {
    for (auto& [span, accesses] : *index) {
      for (auto next = accesses.begin(); next != accesses.end();) {
        next = is_over(next->second) ? accesses.erase(next) : ++next;
      }
      adds_until_pruning_ += accesses.size();
    }
  }
}

}  // namespace smalti::runtime::sanitizer
