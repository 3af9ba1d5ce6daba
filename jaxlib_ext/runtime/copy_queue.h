// Copies that other threads do while a kernel goes on, as a chip's DMA engine
// would. Before each access the kernel waits for the queued copies that overlap
// it, so they seem to take effect when issued.

#ifndef JAXLIB_EXT_RUNTIME_COPY_QUEUE_H_
#define JAXLIB_EXT_RUNTIME_COPY_QUEUE_H_

#include <atomic>
#include <cstdint>

#include "jaxlib_ext/runtime/byte_range.h"

namespace smalti::runtime {

// One thread owns a queue. Only `Help` is for others. No two pieces in it touch
// the same byte unless both only read it, so they may run in any order.
class CopyQueue {
 public:
  // Takes the arguments of smalti_copy. Returns whether it left work to do: it
  // copies at once what is not worth another thread's time.
  bool Add(char* dst, const char* src, int64_t rank, int64_t itemsize,
           const int64_t* geometry);

  // Returns when no copy is left that touches any of [lo, hi).
  void WaitForOverlapping(uintptr_t lo, uintptr_t hi);
  void WaitForAll() { FinishBefore(added_); }

  // Does one piece. False if there was none.
  bool Help();

 private:
  static constexpr int64_t kCapacity = 128, kMaxRank = 6;

  struct alignas(64) Piece {
    char* dst;
    const char* src;
    int64_t rank, itemsize, geometry[3 * kMaxRank];
    std::atomic<bool> done;
  };

  void WaitForConflicts(Footprint access);
  void FinishBefore(int64_t end);
  bool RunOneBefore(int64_t end);

  // Pieces are numbered from the start of the call, and kept in rings.
  Piece pieces_[kCapacity];
  alignas(64) std::atomic<int64_t> added_{0};
  alignas(64) std::atomic<int64_t> started_{0};

  // The owner's alone.
  alignas(64) int64_t finished_ = 0;  // All before this one are.
  int64_t bytes_moved_ = 0;
  Footprint footprints_[kCapacity];
};

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_COPY_QUEUE_H_
