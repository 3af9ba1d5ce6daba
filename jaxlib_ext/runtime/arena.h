// Workers' scratch memory, pooled so that a call maps no pages.

#ifndef JAXLIB_EXT_RUNTIME_ARENA_H_
#define JAXLIB_EXT_RUNTIME_ARENA_H_

#include <cstddef>
#include <utility>
#include <vector>

namespace smalti::runtime {

// The most memory that the pool holds for later calls.
inline constexpr size_t kMaxPooledArenaBytes = size_t{256} << 20;

// The first and the end byte of each.
using ArenaRanges = std::vector<std::pair<size_t, size_t>>;

// A page-aligned block, borrowed from the pool for the object's lifetime.
class Arena {
 public:
  explicit Arena(size_t bytes, const ArenaRanges& zeroed = {});
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // Null if the system had no memory.
  char* data() const { return data_; }

 private:
  char* data_ = nullptr;
  size_t capacity_ = 0;
};

size_t PooledArenaBytes();

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_ARENA_H_
