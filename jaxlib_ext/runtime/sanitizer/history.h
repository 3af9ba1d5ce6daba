// The accesses to one buffer that a later one could still conflict with.

#ifndef JAXLIB_EXT_RUNTIME_SANITIZER_HISTORY_H_
#define JAXLIB_EXT_RUNTIME_SANITIZER_HISTORY_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "jaxlib_ext/runtime/sanitizer/ordering.h"
#include "jaxlib_ext/runtime/sanitizer/region.h"
#include "jaxlib_ext/runtime/sanitizer/site.h"

namespace smalti::runtime::sanitizer {

struct AccessKind {
  bool write = false;
  bool atomic = false;
  // The end of an allocation. It does not race with a tensor core's work: JAX's
  // pipelines leave the last `wgmma` in flight when they free its operands.
  bool frees = false;
};

struct Access {
  Region region;
  AccessKind kind = {};
  Epoch epoch = {};
  std::shared_ptr<Copy> copy = nullptr;  // That it is a part of, if any.
  Site site = {};
};

struct Conflict {
  Access earlier;
  int64_t byte;
};

class History {
 public:
  // Whether an earlier access is sure to be over when the new one starts.
  using Precedes = std::function<bool(const Access&)>;

  // Records `access` unless it conflicts, and drops those that it subsumes.
  std::optional<Conflict> Add(Access access, const Precedes& precedes);

  // Drops the accesses that are over for everyone. It looks only now and then,
  // so that it takes constant time for each one added.
  void Prune(const Precedes& is_over);

 private:
  // By the power of two that bounds a region's span, then by its first byte,
  // so that a few wide accesses do not slow the search among narrow ones.
  using Index = std::map<int64_t, std::multimap<int64_t, Access>>;

  static std::optional<Conflict> Search(Index& index, const Access& access,
                                        const Precedes& precedes);

  Index reads_;
  Index writes_;
  int64_t adds_until_pruning_ = 0;
};

}  // namespace smalti::runtime::sanitizer

#endif  // JAXLIB_EXT_RUNTIME_SANITIZER_HISTORY_H_
