// How a kernel reaches Python, to print and to run the callbacks in it.

#ifndef JAXLIB_EXT_RUNTIME_HOST_H_
#define JAXLIB_EXT_RUNTIME_HOST_H_

#include <cstdint>
#include <string>

#include "jaxlib_ext/runtime/launch.h"

namespace smalti::runtime {

// In any table, the callback that prints its argument.
inline constexpr int64_t kPrintCallback = -1;

// Runs callback `index` of `table`. `data` has the bytes of its arguments, and
// gets those of its results.
using HostFunction = Outcome (*)(int64_t table, int64_t index,
                                 std::string& data);
void SetHostFunction(HostFunction function);

// With no host function, text goes to the C library's stdout and other
// callbacks fail.
Outcome CallHost(int64_t table, int64_t index, std::string& data);

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_HOST_H_
