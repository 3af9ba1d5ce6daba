// The floating-point mode that XLA's CPU code runs in.

#ifndef JAXLIB_EXT_RUNTIME_DENORMALS_H_
#define JAXLIB_EXT_RUNTIME_DENORMALS_H_

#include <cstdint>

namespace smalti::runtime {

// Flushes denormal operands and results to zero, on this thread, in its scope.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(Get()) {
    if (~saved_ & kFlush) Set(saved_ | kFlush);
  }
  ~FlushDenormals() {
    if (~saved_ & kFlush) Set(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;  // MXCSR.FTZ and MXCSR.DAZ.
  static uint64_t Get() { return __builtin_ia32_stmxcsr(); }
  static void Set(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#else
  static constexpr uint64_t kFlush = 1 << 24;  // FPCR.FZ.
  static uint64_t Get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Set(uint64_t mode) { asm volatile("msr fpcr, %0" ::"r"(mode)); }
#endif

  const uint64_t saved_;
};

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_DENORMALS_H_
