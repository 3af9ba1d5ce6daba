#include "jaxlib_ext/runtime/fill.h"

#include <thread>
#include <vector>

#include "gtest/gtest.h"

namespace smalti::runtime {
namespace {

constexpr uint64_t kWord = 0x0807060504030201;

void ExpectFills(size_t size, const Schedule& schedule) {
  std::vector<char> got(size + 1), want(size + 1);
  for (size_t i = 0; i < size; ++i) want[i] = i % 8 + 1;
  FillWithWord(got.data(), size, kWord, 3, schedule);
  EXPECT_TRUE(got == want) << size << " bytes";
}

TEST(FillTest, EndsAtAnyByte) {
  std::vector<std::thread> threads;
  for (size_t size : {0, 3, 64, 75, (5 << 20) + 11}) {
    ExpectFills(size, [&](auto work) { threads.emplace_back(work); });
  }
  for (std::thread& thread : threads) thread.join();
}

TEST(FillTest, DoesNotWaitForHelpersThatComeLate) {
  std::vector<std::function<void()>> late;
  ExpectFills(5 << 20, [&](auto work) { late.push_back(work); });
  EXPECT_EQ(late.size(), 2);
  for (const auto& work : late) work();
}

}  // namespace
}  // namespace smalti::runtime
