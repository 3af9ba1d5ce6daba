// Fills of results that are put off until their bytes are about to be used, so
// that those which a copy overwrites first are never done.

#ifndef JAXLIB_EXT_RUNTIME_DEFERRED_FILLS_H_
#define JAXLIB_EXT_RUNTIME_DEFERRED_FILLS_H_

#include <cstdint>
#include <map>
#include <vector>

#include "jaxlib_ext/runtime/byte_range.h"
#include "jaxlib_ext/runtime/helper_threads.h"

namespace smalti::runtime {

// The bytes of `word`, repeated through `range` from its start.
struct Fill {
  ByteRange range;
  uint64_t word;
};

// One thread's. No byte that is still to be filled has been touched, so no
// queued copy has to be waited for.
class DeferredFills {
 public:
  // Long fills are shared with `helpers`, which may be null.
  void Add(const std::vector<Fill>& fills, HelperThreads* helpers);

  // Takes the arguments of smalti_copy.
  void BeforeCopy(char* dst, const char* src, int64_t rank, int64_t itemsize,
                  const int64_t* geometry);

  // Does what is left to do in `range`.
  void FillNow(ByteRange range);
  void FillAll() { FillNow({0, UINTPTR_MAX}); }

 private:
  struct Gap {
    uintptr_t lo;
    uint64_t word;  // As it lies at a multiple of 8.
  };

  template <typename Visit>
  void Remove(ByteRange range, Visit visit);
  void DropRuns(uintptr_t start, int64_t run, int64_t rank,
                const int64_t* shape, const int64_t* strides);

  std::map<uintptr_t, Gap> gaps_;  // By their ends.
  HelperThreads* helpers_ = nullptr;
};

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_DEFERRED_FILLS_H_
