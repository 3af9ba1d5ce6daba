#include "jaxlib_ext/runtime/deferred_fills.h"

#include <algorithm>

#include "jaxlib_ext/runtime/fill.h"
#include "jaxlib_ext/runtime/system.h"

namespace smalti::runtime {
namespace {

// Less is filled sooner than it is taken out of the map.
constexpr int64_t kShortestRun = 2 << 10;

// The same pattern, as seen from `bytes` further on in little-endian memory.
uint64_t Advanced(uint64_t word, uintptr_t bytes) {
  const int bits = bytes % 8 * 8;
  return bits ? word >> bits | word << (64 - bits) : word;
}

void FillPiece(void* env, int64_t index, int64_t, char*) {
  const auto& [range, word] = *static_cast<const Fill*>(env);
  const uintptr_t lo = range.lo + index * kHugePage;
  FillWithWord(reinterpret_cast<void*>(lo),
               std::min<size_t>(kHugePage, range.hi - lo), word, 1, nullptr);
}

}  // namespace

void DeferredFills::Add(const std::vector<Fill>& fills,
                        HelperThreads* helpers) {
  helpers_ = helpers;
  for (const auto& [range, word] : fills) {
    if (range.lo == range.hi) continue;
    gaps_[range.hi] = {range.lo, Advanced(word, -range.lo)};
  }
}

// Calls `visit` with the fill of each part that it takes out.
template <typename Visit>
void DeferredFills::Remove(ByteRange range, Visit visit) {
  auto next = gaps_.upper_bound(range.lo);
  while (next != gaps_.end() && next->second.lo < range.hi) {
    const auto [hi, gap] = *next;
    const ByteRange part{std::max(gap.lo, range.lo), std::min(hi, range.hi)};
    if (part.hi < hi) {
      next->second.lo = part.hi;
    } else {
      next = gaps_.erase(next);
    }
    if (gap.lo < part.lo) gaps_.emplace_hint(next, part.lo, gap);
    visit(Fill{part, Advanced(gap.word, part.lo)});
  }
}

void DeferredFills::FillNow(ByteRange range) {
  if (range.lo >= range.hi) return;
  Remove(range, [&](Fill fill) {
    const int64_t count = (fill.range.hi - fill.range.lo - 1) / kHugePage + 1;
    if (helpers_ && count > 1) return helpers_->Run(FillPiece, &fill, count);
    for (int64_t i = 0; i < count; ++i) FillPiece(&fill, i, -1, nullptr);
  });
}

void DeferredFills::DropRuns(uintptr_t start, int64_t run, int64_t rank,
                             const int64_t* shape, const int64_t* strides) {
  if (rank == 0) return Remove({start, start + run}, [](Fill) {});
  for (int64_t i = 0; i < *shape; ++i) {
    DropRuns(start + i * *strides, run, rank - 1, shape + 1, strides + 1);
  }
}

void DeferredFills::BeforeCopy(char* dst, const char* src, int64_t rank,
                               int64_t itemsize, const int64_t* geometry) {
  if (gaps_.empty()) return;
  const int64_t *shape = geometry, *strides = geometry + rank;
  if (std::any_of(shape, strides, [](int64_t n) { return n <= 0; })) return;
  const auto touched = Footprint::Of(dst, src, rank, itemsize, geometry);
  FillNow(touched.read);
  const auto first = gaps_.upper_bound(touched.written.lo);
  if (first == gaps_.end() || first->second.lo >= touched.written.hi) return;
  int64_t run = itemsize, outer = rank;
  while (outer && (shape[outer - 1] == 1 || strides[outer - 1] == run)) {
    run *= shape[--outer];
  }
  if (run < kShortestRun) return FillNow(touched.written);
  DropRuns(reinterpret_cast<uintptr_t>(dst), run, outer, shape, strides);
}

}  // namespace smalti::runtime
