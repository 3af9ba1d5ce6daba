// Shares single loops and copies with other threads, for a kernel whose grid
// runs in order.

#ifndef JAXLIB_EXT_RUNTIME_HELPER_THREADS_H_
#define JAXLIB_EXT_RUNTIME_HELPER_THREADS_H_

#include <cstdint>
#include <functional>
#include <memory>

#include "jaxlib_ext/runtime/abi.h"
#include "jaxlib_ext/runtime/copy_queue.h"

namespace smalti::runtime {

// Has a function run on another thread, at any later time.
using Schedule = std::function<void(std::function<void()>)>;

// The threads start with the first work, and spin while more keeps coming. Only
// the thread that owns this object may call it.
class HelperThreads {
 public:
  HelperThreads(int64_t max_threads, const Schedule& schedule)
      : max_threads_(max_threads), schedule_(schedule) {}
  ~HelperThreads();

  // Returns when pieces 0 to count - 1 have run. The caller takes part, and
  // never waits for a helper that has not started.
  void Run(Piece piece, void* env, int64_t count, char* frame = nullptr,
           int64_t frame_bytes = 0);

  CopyQueue& copies();
  // Has some threads look at the queue.
  void WakeForCopies();
  // To be called before the memory of any copy goes away.
  void FinishCopies();

 private:
  struct Shared;

  Shared& shared();
  void Wake(int64_t threads);

  const int64_t max_threads_;
  const Schedule& schedule_;
  std::shared_ptr<Shared> shared_;  // A late thread may outlive this.
};

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_HELPER_THREADS_H_
