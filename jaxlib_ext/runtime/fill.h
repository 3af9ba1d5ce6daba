// Fills the results that a kernel may leave unwritten, before it runs.

#ifndef JAXLIB_EXT_RUNTIME_FILL_H_
#define JAXLIB_EXT_RUNTIME_FILL_H_

#include <cstddef>
#include <cstdint>

#include "jaxlib_ext/runtime/helper_threads.h"

namespace smalti::runtime {

// Repeats the bytes of `word` through `data`. Up to `threads - 1` others may
// help with a large buffer, and it waits only for those that have begun to.
void FillWithWord(void* data, size_t size, uint64_t word, int64_t threads,
                  const Schedule& schedule);

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_FILL_H_
