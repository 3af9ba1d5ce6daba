// Strided sets of bytes, and an exact test of whether two of them meet.

#ifndef JAXLIB_EXT_RUNTIME_SANITIZER_REGION_H_
#define JAXLIB_EXT_RUNTIME_SANITIZER_REGION_H_

#include <cstdint>
#include <optional>
#include <vector>

namespace smalti::runtime::sanitizer {

class Region {
 public:
  struct Dimension {
    int64_t size;
    int64_t stride;
    bool operator==(const Dimension& other) const {
      return size == other.size && stride == other.stride;
    }
  };

  // The bytes at `offset + sum(index * stride)`. An element of several bytes
  // is one more dimension, of stride 1. No size may be below 1.
  Region(int64_t offset, std::vector<Dimension> dimensions);

  int64_t begin() const { return begin_; }
  int64_t end() const { return end_; }

  // A byte that is in both.
  std::optional<int64_t> Meet(const Region& other) const;

  // True only if `other` is a subset. Some subsets are not recognised.
  bool Covers(const Region& other) const;

 private:
  int64_t begin_;
  int64_t end_;
  std::vector<Dimension> dimensions_;  // By rising, positive stride.
};

}  // namespace smalti::runtime::sanitizer

#endif  // JAXLIB_EXT_RUNTIME_SANITIZER_REGION_H_
