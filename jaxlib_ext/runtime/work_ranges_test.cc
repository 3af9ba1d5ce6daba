#include "jaxlib_ext/runtime/work_ranges.h"

#include <thread>
#include <vector>

#include "gtest/gtest.h"

namespace smalti::runtime {
namespace {

std::vector<int64_t> TakeAll(WorkRanges& ranges, size_t seat) {
  std::vector<int64_t> taken;
  while (const auto item = ranges.Take(seat)) taken.push_back(*item);
  return taken;
}

TEST(WorkRanges, EachItemIsTakenOnceWhoeverComes) {
  for (const int64_t count : {0, 1, 3, 1000}) {
    WorkRanges ranges(count, 6);
    std::vector<int> times(count);
    std::vector<std::thread> threads;
    for (const size_t seat : {0, 2, 5}) {
      threads.emplace_back([&, seat] {
        for (const int64_t item : TakeAll(ranges, seat)) ++times[item];
      });
    }
    for (auto& thread : threads) thread.join();
    EXPECT_TRUE(times == std::vector<int>(count, 1));
  }
}

TEST(WorkRanges, AThreadAloneTakesThemInOrder) {
  WorkRanges ranges(7, 3);
  EXPECT_TRUE(TakeAll(ranges, 0) ==
              (std::vector<int64_t>{0, 1, 2, 3, 4, 5, 6}));
}

TEST(WorkRanges, AThiefTakesBackHalvesWhileTheyAreWorthIt) {
  WorkRanges ranges(16, 2, /*worth_stealing=*/3);
  EXPECT_TRUE(
      TakeAll(ranges, 1) ==
      (std::vector<int64_t>{8, 9, 10, 11, 12, 13, 14, 15, 4, 5, 6, 7, 2, 3}));
  EXPECT_TRUE(TakeAll(ranges, 0) == (std::vector<int64_t>{0, 1}));
}

}  // namespace
}  // namespace smalti::runtime
