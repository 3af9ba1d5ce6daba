// The XLA FFI handlers through which executables call the runtime.

#ifndef JAXLIB_EXT_RUNTIME_HANDLERS_H_
#define JAXLIB_EXT_RUNTIME_HANDLERS_H_

#include <cstdint>
#include <map>
#include <string>

namespace smalti::runtime {

// Pointers to FFI types and functions, untyped to keep XLA's headers out.
//
// Every call has the attribute `devices`, the number that run the program, and
// a kernel's has `key`, and `callbacks` if it has a table in host.h. On several
// devices each also has `scopes` (see execution.h) and `one_process`. The
// targets:
//
// smalti_kernel: a kernel, of the kind that the attribute `smalti` names. Its
//   `fills` are pairs of a result's index and the word that it starts full of.
//   kernel: in a program on one device.
//   sharded_kernel: each of several devices runs it by itself. The attribute
//     `per_device` says that their operands may differ. Without it, one with
//     `callbacks` runs once for all.
//   collective_kernel: they run it together. Its last operand, which the kernel
//     does not see, is the logical device id.
// smalti_conditional, smalti_loop (s32 choice) -> s32: Execution::Branch.
// smalti_execution_id () -> u8[]: the bytes of the Execution::Id.
// smalti_status (anything) -> u8[]: zeros, or else a byte for the kind of the
//   device's error and then as much of its message as fits.
// smalti_merge_status (u8[n, m]) -> pred: records the errors in n statuses, and
//   returns whether there is one.
// smalti_finish (anything): Execution::Finish, which raises the error.
struct Handlers {
  void* site_type_id;
  void* site_type_info;
  void* instantiate;
  std::map<std::string, void*> execute;  // By target.
};

Handlers GetHandlers();

// Caps the workers of each later call.
void SetMaxThreads(int64_t threads);

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_HANDLERS_H_
