// The XLA FFI handlers through which executables call kernels.

#ifndef JAXLIB_EXT_RUNTIME_HANDLERS_H_
#define JAXLIB_EXT_RUNTIME_HANDLERS_H_

#include <cstdint>

namespace smalti::runtime {

// Pointers to FFI types and functions, untyped to keep XLA's headers in one
// file. All kinds of call have the attributes `key` and `devices`, the number
// of devices that run the program.
struct Handlers {
  void* site_type_id;
  void* site_type_info;
  void* instantiate;
  void* execute;
  // For a call that each of several devices runs on data of its own.
  void* execute_sharded;
  // Its last operand, which the kernel does not see, is the logical device id.
  void* execute_collective;
};

Handlers GetHandlers();

// Caps the workers of each later call.
void SetMaxThreads(int64_t threads);

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_HANDLERS_H_
