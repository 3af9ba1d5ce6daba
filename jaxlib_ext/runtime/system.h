// What differs between Linux and macOS. The Python half is jaxlib_ext/system/.

#ifndef JAXLIB_EXT_RUNTIME_SYSTEM_H_
#define JAXLIB_EXT_RUNTIME_SYSTEM_H_

#include <cstddef>

// Assembler directives that begin the hidden function which C calls `name`.
#ifdef __APPLE__
#define SMALTI_ASM_FUNCTION(name)                                             \
  ".text\n.p2align 4\n.globl _" #name "\n.private_extern _" #name "\n_" #name \
  ":\n"
#else
#define SMALTI_ASM_FUNCTION(name)                                        \
  ".text\n.p2align 4\n.globl " #name "\n.hidden " #name "\n.type " #name \
  ", %function\n" #name ":\n"
#endif

namespace smalti::runtime {

constexpr size_t kHugePage = size_t{2} << 20;

// Asks that a large buffer which is about to be written get huge pages. XLA
// maps its results afresh, and faulting them in 4 KiB at a time takes longer
// than most kernels take to fill them. macOS has none to give.
void PreferHugePages(void* data, size_t bytes);

// Calls `run` on a detached thread with a stack of 8 MiB. That is Linux's
// default; macOS's is 512 KiB, too little for XLA's programs and Python.
void StartThread(void* (*run)(void*), void* argument);

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_SYSTEM_H_
