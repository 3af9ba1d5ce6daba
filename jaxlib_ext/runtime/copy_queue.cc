#include "jaxlib_ext/runtime/copy_queue.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "jaxlib_ext/runtime/abi.h"

namespace smalti::runtime {
namespace {

using Clock = std::chrono::steady_clock;

// Less is copied sooner than it is handed over.
constexpr int64_t kSmallestCopy = 2 << 10;
// A call that moves less is over before another thread has woken up.
constexpr int64_t kSmallestCall = 256 << 10;
// A long copy is cut up, so that an owner who waits for it can take part.
constexpr int64_t kPieceBytes = 32 << 10, kMostPieces = 16;
// The owner may want its latest copy at once, and then in its own cache.
constexpr std::chrono::nanoseconds kOwnerPriority{500};

}  // namespace

bool CopyQueue::Add(char* dst, const char* src, int64_t rank, int64_t itemsize,
                    const int64_t* geometry) {
  const int64_t *shape = geometry, *dst_strides = shape + rank,
                *src_strides = dst_strides + rank;
  int64_t bytes = itemsize;
  for (int64_t d = 0; d < rank; ++d) bytes *= std::max<int64_t>(shape[d], 0);
  if (bytes == 0) return false;
  const auto footprint = Footprint::Of(dst, src, rank, itemsize, geometry);
  WaitForConflicts(footprint);
  bytes_moved_ += bytes;
  const int64_t cut =
      std::find_if(shape, shape + rank, [](int64_t n) { return n > 1; }) -
      shape;
  if (bytes < kSmallestCopy || bytes_moved_ < kSmallestCall ||
      rank > kMaxRank || dst_strides[cut] == 0 ||
      footprint.written.Overlaps(footprint.read)) {
    smalti_copy(dst, src, rank, itemsize, geometry);
    return false;
  }

  const int64_t count = std::clamp<int64_t>(bytes / kPieceBytes, 1,
                                            std::min(shape[cut], kMostPieces));
  const int64_t first = added_;
  FinishBefore(first + count - kCapacity);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t start = shape[cut] * i / count;
    Piece& piece = pieces_[(first + i) % kCapacity];
    piece.dst = dst + start * dst_strides[cut];
    piece.src = src + start * src_strides[cut];
    piece.rank = rank;
    piece.itemsize = itemsize;
    std::copy_n(geometry, 3 * rank, piece.geometry);
    piece.geometry[cut] = shape[cut] * (i + 1) / count - start;
    piece.done.store(false, std::memory_order_relaxed);
    footprints_[(first + i) % kCapacity] = footprint;
  }
  added_.store(first + count, std::memory_order_release);
  return true;
}

void CopyQueue::WaitForOverlapping(uintptr_t lo, uintptr_t hi) {
  WaitForConflicts({{lo, hi}, {}});
}

bool CopyQueue::Help() {
  const int64_t end = added_;
  if (started_ == end - 1) {
    for (const auto until = Clock::now() + kOwnerPriority;
         Clock::now() < until;) {
    }
  }
  return RunOneBefore(end);
}

void CopyQueue::WaitForConflicts(Footprint access) {
  for (int64_t end = added_; end > finished_; --end) {
    if (footprints_[(end - 1) % kCapacity].ConflictsWith(access)) {
      return FinishBefore(end);
    }
  }
}

void CopyQueue::FinishBefore(int64_t end) {
  while (finished_ < end) {
    if (pieces_[finished_ % kCapacity].done) {
      ++finished_;
    } else if (!RunOneBefore(end)) {
      std::this_thread::yield();
    }
  }
}

bool CopyQueue::RunOneBefore(int64_t end) {
  int64_t mine = started_;
  do {
    if (mine >= end) return false;
  } while (!started_.compare_exchange_weak(mine, mine + 1));
  Piece& piece = pieces_[mine % kCapacity];
  smalti_copy(piece.dst, piece.src, piece.rank, piece.itemsize, piece.geometry);
  piece.done.store(true, std::memory_order_release);
  return true;
}

}  // namespace smalti::runtime
