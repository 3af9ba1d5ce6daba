// Counts Ctrl-C, without taking it away from Python.

#ifndef JAXLIB_EXT_RUNTIME_INTERRUPT_H_
#define JAXLIB_EXT_RUNTIME_INTERRUPT_H_

#include <atomic>
#include <cstdint>

namespace smalti::runtime {

// Tells whether SIGINT has arrived since its construction.
class InterruptWatch {
 public:
  // Chains a handler in front of the process's, anew if `signal.signal` has
  // displaced it. A signal that is ignored or fatal is left so.
  InterruptWatch();

  bool fired() const {
    return count_.load(std::memory_order_relaxed) != count_at_start_;
  }

 private:
  static inline std::atomic<uint32_t> count_{0};

  uint32_t count_at_start_;
};

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_INTERRUPT_H_
