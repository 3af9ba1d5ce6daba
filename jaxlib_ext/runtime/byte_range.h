// The addresses that a strided access spans.

#ifndef JAXLIB_EXT_RUNTIME_BYTE_RANGE_H_
#define JAXLIB_EXT_RUNTIME_BYTE_RANGE_H_

#include <cstdint>

namespace smalti::runtime {

// [lo, hi). Addresses are integers, because a clipped source may be anywhere.
struct ByteRange {
  // From the lowest byte to the highest. Every size must be positive.
  static ByteRange Of(const char* base, int64_t rank, int64_t itemsize,
                      const int64_t* shape, const int64_t* strides) {
    const auto start = reinterpret_cast<uintptr_t>(base);
    ByteRange range{start, start + itemsize};
    for (int64_t d = 0; d < rank; ++d) {
      (strides[d] < 0 ? range.lo : range.hi) +=
          static_cast<uintptr_t>(shape[d] - 1) * strides[d];
    }
    return range;
  }

  bool Overlaps(ByteRange other) const {
    return lo < other.hi && other.lo < hi;
  }

  uintptr_t lo, hi;
};

// What a copy touches, given the arguments of smalti_copy.
struct Footprint {
  static Footprint Of(const char* dst, const char* src, int64_t rank,
                      int64_t itemsize, const int64_t* geometry) {
    return {ByteRange::Of(dst, rank, itemsize, geometry, geometry + rank),
            ByteRange::Of(src, rank, itemsize, geometry, geometry + 2 * rank)};
  }

  // Whether the order of the two accesses can matter.
  bool ConflictsWith(const Footprint& other) const {
    return written.Overlaps(other.written) || written.Overlaps(other.read) ||
           read.Overlaps(other.written);
  }

  ByteRange written, read;
};

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_BYTE_RANGE_H_
