// Tells running kernels of Ctrl-C, without taking the signal from Python.

#ifndef JAXLIB_EXT_RUNTIME_INTERRUPT_H_
#define JAXLIB_EXT_RUNTIME_INTERRUPT_H_

#include <atomic>
#include <cstdint>

namespace smalti::runtime {

// Says whether the SIGINT that has just arrived should stop kernels. Each
// thread that is running one asks once, outside the signal handler. With no
// policy, every SIGINT does.
using InterruptPolicy = bool (*)();
void SetInterruptPolicy(InterruptPolicy policy);

// Tells whether a SIGINT that stops kernels has arrived since some moment.
class InterruptWatch {
 public:
  // Watches from now. Chains a handler in front of the process's, anew if
  // `signal.signal` has displaced it. A signal that is ignored or fatal is left
  // so.
  InterruptWatch();

  // Watches from where the watch with this `start()` did.
  explicit InterruptWatch(uint32_t start) : start_(start) {}

  uint32_t start() const { return start_; }

  // Overrules the policy: the signals so far stop kernels after all.
  static void StopSignalled();

  // It may ask the policy, so no lock may be held.
  bool fired() const { return signalled() && Decide(); }

  // Whether any SIGINT has arrived.
  bool signalled() const {
    return signals_.load(std::memory_order_relaxed) != start_;
  }

 private:
  bool Decide() const;

  static inline std::atomic<uint32_t> signals_{0};

  uint32_t start_;  // How many signals had come before.
};

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_INTERRUPT_H_
