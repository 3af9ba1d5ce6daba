#include "jaxlib_ext/runtime/fiber.h"

#include <sys/mman.h>

#include <atomic>

#include "jaxlib_ext/runtime/system.h"

#ifndef __has_feature
#define __has_feature(feature) 0
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#define SMALTI_ASAN
#include <sanitizer/asan_interface.h>
#endif
#if defined(__SANITIZE_THREAD__) || __has_feature(thread_sanitizer)
#define SMALTI_TSAN
#include <sanitizer/tsan_interface.h>
#endif

// Pushes the callee-saved registers, stores the stack pointer in `*save`, pops
// the registers of the stack at `resume` and returns there, with `argument` as
// the first argument in case that return enters a function. swapcontext would
// add a system call.
extern "C" void SmaltiSwitchStack(void* argument, void** save, void* resume);

// kFrameWords is the size of a new fiber's first frame, and kReturnWord the
// place in it of the address to return to.
#if defined(__x86_64__)
// The last word stands for the return address that a call would have pushed.
constexpr int kFrameWords = 8, kReturnWord = 6;
asm(SMALTI_ASM_FUNCTION(SmaltiSwitchStack) R"(
  pushq %rbp
  pushq %rbx
  pushq %r12
  pushq %r13
  pushq %r14
  pushq %r15
  movq %rsp, (%rsi)
  movq %rdx, %rsp
  popq %r15
  popq %r14
  popq %r13
  popq %r12
  popq %rbx
  popq %rbp
  ret
)");
#elif defined(__aarch64__)
constexpr int kFrameWords = 20, kReturnWord = 11;
asm(SMALTI_ASM_FUNCTION(SmaltiSwitchStack) R"(
  sub sp, sp, #160
  stp x19, x20, [sp, #0]
  stp x21, x22, [sp, #16]
  stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48]
  stp x27, x28, [sp, #64]
  stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96]
  stp d10, d11, [sp, #112]
  stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x9, sp
  str x9, [x1]
  mov sp, x2
  ldp x19, x20, [sp, #0]
  ldp x21, x22, [sp, #16]
  ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48]
  ldp x27, x28, [sp, #64]
  ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96]
  ldp d10, d11, [sp, #112]
  ldp d12, d13, [sp, #128]
  ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
)");
#else
#error "Smalti's runtime supports x86-64 and AArch64."
#endif

namespace smalti::runtime {
namespace {

constexpr size_t kGuardBytes = size_t{64} << 10;

// Stacks that all began at a page boundary would share a few cache sets.
size_t NextStagger() {
  static std::atomic<size_t> count{0};
  return count.fetch_add(1, std::memory_order_relaxed) % 16 * 256;
}

}  // namespace

bool Fiber::Allocate(void (*entry)(Fiber*)) {
  void* mapping = mmap(nullptr, kGuardBytes + kStackBytes, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return false;
  char* bottom = static_cast<char*>(mapping) + kGuardBytes;
  if (mprotect(bottom, kStackBytes, PROT_READ | PROT_WRITE) != 0) {
    munmap(mapping, kGuardBytes + kStackBytes);
    return false;
  }
  mapping_ = static_cast<char*>(mapping);
  entry_ = entry;
  stack_bottom_ = bottom;
  stack_bytes_ = kStackBytes;
  void** frame =
      reinterpret_cast<void**>(bottom + kStackBytes - NextStagger()) -
      kFrameWords;
  frame[kReturnWord] = reinterpret_cast<void*>(&Start);
  stack_pointer_ = frame;
#ifdef SMALTI_TSAN
  tsan_fiber_ = __tsan_create_fiber(0);
#endif
  return true;
}

Fiber::~Fiber() {
  if (!mapping_) return;
#ifdef SMALTI_ASAN
  __asan_unpoison_memory_region(stack_bottom_, stack_bytes_);
#endif
#ifdef SMALTI_TSAN
  __tsan_destroy_fiber(tsan_fiber_);
#endif
  munmap(mapping_, kGuardBytes + kStackBytes);
}

void Fiber::SwitchTo(Fiber& next) {
  void* fake_stack = nullptr;
  void* resume = next.stack_pointer_;
#ifdef SMALTI_ASAN
  next.resumed_by_ = this;
  __sanitizer_start_switch_fiber(&fake_stack, next.stack_bottom_,
                                 next.stack_bytes_);
#endif
#ifdef SMALTI_TSAN
  tsan_fiber_ = __tsan_get_current_fiber();
  __tsan_switch_to_fiber(next.tsan_fiber_, 0);
#endif
  SmaltiSwitchStack(&next, &stack_pointer_, resume);
  Arrive(fake_stack);
}

void Fiber::Start(Fiber* self) {
  self->Arrive(nullptr);
  self->entry_(self);
}

void Fiber::Arrive([[maybe_unused]] void* fake_stack) {
#ifdef SMALTI_ASAN
  // This is also how the bounds of a thread's own stack become known.
  __sanitizer_finish_switch_fiber(fake_stack, &resumed_by_->stack_bottom_,
                                  &resumed_by_->stack_bytes_);
#endif
}

}  // namespace smalti::runtime
