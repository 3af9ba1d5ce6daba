#include <cstdint>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "jaxlib_ext/runtime/abi.h"

namespace smalti::runtime {
namespace {

// Copies between random, often overlapping views of one buffer, and compares
// with reading each element from a snapshot.
void CheckRandomCopy(unsigned seed) {
  std::mt19937 random(seed);
  const auto pick = [&](int lo, int hi) {
    return lo + static_cast<int>(random() % (hi - lo + 1));
  };
  const int rank = pick(0, 4);
  const int64_t itemsize = 1 << pick(0, 3);
  std::vector<int64_t> geometry(3 * rank);
  int64_t* shape = geometry.data();
  int64_t *dst_strides = shape + rank, *src_strides = shape + 2 * rank;
  int64_t count = 1, dst_span = itemsize, src_span = itemsize;
  for (int d = rank - 1; d >= 0; --d) {
    shape[d] = pick(0, 30) ? pick(1, 4) : pick(-1, 0);
    dst_strides[d] = dst_span + itemsize * (pick(0, 3) == 0);
    src_strides[d] = pick(0, 2) ? src_span : itemsize * pick(-3, 5);
    count *= std::max<int64_t>(shape[d], 0);
    dst_span = dst_strides[d] * std::max<int64_t>(shape[d], 1);
    src_span *= std::max<int64_t>(shape[d], 1);
  }
  std::vector<char> memory(600 * itemsize);
  for (char& byte : memory) byte = random() | 1;
  const int64_t dst = itemsize * pick(20, 80), src = itemsize * pick(40, 100);

  std::vector<char> expected = memory;
  for (int64_t element = 0; element < count; ++element) {
    int64_t to = dst, from = src;
    for (int64_t d = 0, rest = element; d < rank; rest /= shape[d++]) {
      to += rest % shape[d] * dst_strides[d];
      from += rest % shape[d] * src_strides[d];
    }
    for (int i = 0; i < itemsize; ++i)
      expected.at(to + i) = memory.at(from + i);
  }
  char* base = memory.data();
  smalti_copy(base + dst, base + src, rank, itemsize, shape);
  EXPECT_TRUE(memory == expected) << "seed " << seed;
}

TEST(Copy, MatchesElementwiseCopy) {
  for (int seed = 0; seed < 3000; ++seed) CheckRandomCopy(seed);
}

}  // namespace
}  // namespace smalti::runtime
