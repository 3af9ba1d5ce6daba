// Loaded kernels, found by key for as long as something can still run them.

#ifndef JAXLIB_EXT_RUNTIME_KERNEL_H_
#define JAXLIB_EXT_RUNTIME_KERNEL_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "jaxlib_ext/runtime/abi.h"
#include "jaxlib_ext/runtime/arena.h"

namespace smalti::runtime {

struct Kernel {
  std::string key;
  std::string name;
  Main main = nullptr;
  int64_t arena_bytes = 0;
  ArenaRanges zeroed = {};
  int64_t max_workers = 1;
  bool collective = false;
  // Buffers that it touches only by smalti_queue_copy or after
  // smalti_await_copies, so that their fills can be deferred.
  std::vector<size_t> awaited = {};
};

// Python's lowerings and XLA's executables share the result.
std::shared_ptr<Kernel> RegisterKernel(Kernel kernel);

// Null if no such kernel is alive.
std::shared_ptr<Kernel> FindKernel(const std::string& key);

// The entries of the kernels that have died since the last call. A kernel may
// die on any thread, so its code is unloaded later, by whoever loaded it.
std::vector<uintptr_t> TakeDeadEntries();

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_KERNEL_H_
