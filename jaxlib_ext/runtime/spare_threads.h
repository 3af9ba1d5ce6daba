// Threads for work that may block on other such work.

#ifndef JAXLIB_EXT_RUNTIME_SPARE_THREADS_H_
#define JAXLIB_EXT_RUNTIME_SPARE_THREADS_H_

#include <functional>

namespace smalti::runtime {

// Runs `work` on an idle thread, or else a new one: it never queues behind
// other work, as it could in XLA's pool. A thread ends when it is long idle.
void RunOnSpareThread(std::function<void()> work);

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_SPARE_THREADS_H_
