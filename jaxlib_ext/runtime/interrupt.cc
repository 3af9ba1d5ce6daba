#include "jaxlib_ext/runtime/interrupt.h"

#include <signal.h>

namespace smalti::runtime {
namespace {

using Handler = void (*)(int);

// The first handler found, which is Python's. No other is ever wrapped: one
// that came later may itself call ours, and the two would recurse.
std::atomic<Handler> chained{nullptr};

}  // namespace

InterruptWatch::InterruptWatch()
    : count_at_start_(count_.load(std::memory_order_relaxed)) {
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
    count_.fetch_add(1);
  };
  sigaction(SIGINT, &action, nullptr);
}

}  // namespace smalti::runtime
