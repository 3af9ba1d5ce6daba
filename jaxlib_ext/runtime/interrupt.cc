#include "jaxlib_ext/runtime/interrupt.h"

#include <signal.h>

#include <utility>

namespace smalti::runtime {
namespace {

using Handler = void (*)(int);

// The first handler found, which is Python's. No other is ever wrapped: one
// that came later may itself call ours, and the two would recurse.
std::atomic<Handler> chained{nullptr};

std::atomic<InterruptPolicy> policy{nullptr};

// The number of the last signal that stops kernels, counting from 1.
std::atomic<uint32_t> last_stopping{0};

}  // namespace

void SetInterruptPolicy(InterruptPolicy new_policy) { policy = new_policy; }

InterruptWatch::InterruptWatch()
    : start_(signals_.load(std::memory_order_relaxed)) {
  struct sigaction action;
  sigaction(SIGINT, nullptr, &action);
  const Handler found = action.sa_handler;
  if (action.sa_flags & SA_SIGINFO || found == SIG_DFL || found == SIG_IGN) {
    return;
  }
  Handler first = chained.load();
  if (!first && chained.compare_exchange_strong(first, found)) first = found;
  if (found != first) return;
  action.sa_handler = [](int signal) {
    // Python first, so that KeyboardInterrupt is due before a kernel stops.
    chained.load()(signal);
    signals_.fetch_add(1);
  };
  sigaction(SIGINT, &action, nullptr);
}

void InterruptWatch::StopSignalled() { last_stopping = signals_.load(); }

bool InterruptWatch::Decide() const {
  thread_local uint32_t last_asked = 0;
  const uint32_t latest = signals_;
  if (last_stopping <= start_ && std::exchange(last_asked, latest) != latest) {
    const InterruptPolicy stops = policy;
    if (!stops || stops()) last_stopping = latest;
  }
  return last_stopping > start_;
}

}  // namespace smalti::runtime
