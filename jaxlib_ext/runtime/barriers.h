// Barrier semaphores, whose counts outlive a call.
//
// While a call runs, the count is in a cell of its own arena. So two calls that
// share a collective_id and happen to overlap cannot take each other's signals.

#ifndef JAXLIB_EXT_RUNTIME_BARRIERS_H_
#define JAXLIB_EXT_RUNTIME_BARRIERS_H_

#include <cstdint>
#include <map>
#include <tuple>

namespace smalti::runtime {

// The collective_id, the device's ordinal in the process, and the core.
using BarrierId = std::tuple<int64_t, int64_t, int64_t>;

// The barrier semaphores that one call uses.
class BoundBarriers {
 public:
  // Returns the count that earlier calls left, which is now this call's.
  int64_t Bind(const BarrierId& id, const int64_t* cell);

  // Leaves the cells' counts to later calls. Without it they start from zero,
  // as they must after an error.
  void Keep() const;

 private:
  std::map<const int64_t*, BarrierId> cells_;
};

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_BARRIERS_H_
