// Shares single loops and copies with other threads, for a kernel whose grid
// runs in order.

#ifndef JAXLIB_EXT_RUNTIME_CREW_H_
#define JAXLIB_EXT_RUNTIME_CREW_H_

#include <cstdint>
#include <functional>
#include <memory>

#include "jaxlib_ext/runtime/abi.h"
#include "jaxlib_ext/runtime/copy_queue.h"

namespace smalti::runtime {

// Has a function run on another thread, at any later time.
using Schedule = std::function<void(std::function<void()>)>;

// Helpers are called in by the first work, and stay while work keeps coming.
// One thread uses a crew.
class Crew {
 public:
  Crew(int64_t helpers, const Schedule& schedule)
      : helpers_(helpers), schedule_(schedule) {}
  ~Crew();

  // Returns when pieces 0 to count - 1 have run. The caller takes part, and
  // never waits for a helper that has not started.
  void Run(Piece piece, void* env, int64_t count);

  CopyQueue& copies();
  // Sees to it that helpers look at the queue.
  void CallCopiers();
  // To be called before the memory of any copy goes away.
  void FinishCopies();

 private:
  struct Board;

  Board& board();
  void Call(int64_t helpers);

  const int64_t helpers_;
  const Schedule& schedule_;
  std::shared_ptr<Board> board_;  // Outlives the crew, for late helpers.
};

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_CREW_H_
