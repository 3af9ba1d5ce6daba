// A stack, and the switch from one stack to another.

#ifndef JAXLIB_EXT_RUNTIME_FIBER_H_
#define JAXLIB_EXT_RUNTIME_FIBER_H_

#include <cstddef>

namespace smalti::runtime {

class Fiber {
 public:
  static constexpr size_t kStackBytes = size_t{512} << 10;

  // Stands for the stack that first switches away from it.
  Fiber() = default;
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Gives the fiber a guarded stack of its own, on which the first switch to it
  // calls `entry`, which never returns. False if the system had no memory.
  bool Allocate(void (*entry)(Fiber*));

  // Suspends this fiber, which is the running one, and resumes `next`.
  void SwitchTo(Fiber& next);

 private:
  static void Start(Fiber* self);
  void Arrive(void* fake_stack);

  void* stack_pointer_ = nullptr;
  char* mapping_ = nullptr;
  void (*entry_)(Fiber*) = nullptr;

  // What the sanitizers must be told.
  [[maybe_unused]] Fiber* resumed_by_ = nullptr;
  [[maybe_unused]] const void* stack_bottom_ = nullptr;
  [[maybe_unused]] size_t stack_bytes_ = 0;
  [[maybe_unused]] void* tsan_fiber_ = nullptr;
};

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_FIBER_H_
