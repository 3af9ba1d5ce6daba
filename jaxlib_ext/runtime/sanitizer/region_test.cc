#include "jaxlib_ext/runtime/sanitizer/region.h"

#include <algorithm>
#include <random>
#include <set>

#include "gtest/gtest.h"

namespace smalti::runtime::sanitizer {
namespace {

struct Sample {
  Region region;
  std::set<int64_t> bytes;
};

Sample Draw(std::mt19937& random) {
  const auto pick = [&](std::vector<int64_t> options) {
    return options[random() % options.size()];
  };
  const int64_t offset = 500 + random() % 20;
  std::vector<Region::Dimension> dimensions(random() % 4);
  std::set<int64_t> bytes{offset};
  for (auto& [size, stride] : dimensions) {
    size = pick({1, 2, 3, 4, 5});
    stride = pick({0, 1, 1, 2, 3, 4, 4, 7, 16, 16, 20, -4, -16});
    for (int64_t byte : std::set(bytes)) {
      for (int64_t i = 0; i < size; ++i) bytes.insert(byte + i * stride);
    }
  }
  return {Region(offset, dimensions), bytes};
}

TEST(Region, AgreesWithSetsOfBytes) {
  std::mt19937 random(0);
  int met = 0, interleaved = 0, covered = 0;
  for (int i = 0; i < 20000; ++i) {
    const Sample a = Draw(random), b = Draw(random);
    EXPECT_EQ(a.region.begin(), *a.bytes.begin());
    EXPECT_EQ(a.region.end(), *a.bytes.rbegin() + 1);
    const auto in_a = [&](int64_t byte) { return a.bytes.count(byte) > 0; };
    const auto byte = a.region.Meet(b.region);
    EXPECT_EQ(byte.has_value(),
              std::any_of(b.bytes.begin(), b.bytes.end(), in_a));
    EXPECT_TRUE(!byte || (in_a(*byte) && b.bytes.count(*byte)));
    if (a.region.Covers(b.region)) {
      ++covered;
      EXPECT_TRUE(std::all_of(b.bytes.begin(), b.bytes.end(), in_a));
    }
    met += byte.has_value();
    interleaved += !byte && a.region.begin() < b.region.begin() &&
                   b.region.begin() < a.region.end();
  }
  EXPECT_TRUE(met > 1000 && interleaved > 1000 && covered > 100);
}

}  // namespace
}  // namespace smalti::runtime::sanitizer
