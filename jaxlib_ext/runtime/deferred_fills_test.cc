#include "jaxlib_ext/runtime/deferred_fills.h"

#include <algorithm>
#include <random>
#include <thread>
#include <vector>

#include "gtest/gtest.h"
#include "jaxlib_ext/runtime/abi.h"

namespace smalti::runtime {
namespace {

constexpr uint64_t kWord = 0x0807060504030201;
constexpr char kUnfilled = 99;

ByteRange RangeOf(const char* data, size_t size) {
  const auto lo = reinterpret_cast<uintptr_t>(data);
  return {lo, lo + size};
}

void FillAtOnce(char* data, size_t size) {
  for (size_t i = 0; i < size; ++i) data[i] = i % 8 + 1;
}

TEST(DeferredFillsTest, CannotBeToldFromFillsDoneFirst) {
  constexpr int64_t kSize = 1 << 17, kReach = 1 << 15;
  std::mt19937 random(0);
  for (int round = 0; round < 200; ++round) {
    std::vector<char> got(kSize);
    std::generate(got.begin(), got.end(), [&] { return random(); });
    std::vector<char> want = got;
    DeferredFills fills;
    for (const int64_t half : {int64_t{0}, kSize / 2}) {
      const int64_t start = half + random() % 9, size = random() % 8 + 60000;
      fills.Add({{RangeOf(&got[start], size), kWord}}, nullptr);
      FillAtOnce(&want[start], size);
    }
    const auto place = [&] { return kReach + random() % (kSize - 2 * kReach); };
    for (int step = 0; step < 6; ++step) {
      const int64_t rows = random() % 4, run = random() % 5000;
      const int64_t strides[] = {run, run + 1001, -run - 3, 0};
      const int64_t geometry[] = {rows, run, strides[random() % 4], 1, run, 1};
      const int64_t to = place(), from = place(), read = place();
      fills.BeforeCopy(&got[to], &got[from], 2, 1, geometry);
      smalti_copy(&got[to], &got[from], 2, 1, geometry);
      smalti_copy(&want[to], &want[from], 2, 1, geometry);
      fills.FillNow(RangeOf(&got[read], run / 8));
      ASSERT_TRUE(std::equal(&got[read], &got[read + run / 8], &want[read]));
    }
    fills.FillAll();
    ASSERT_TRUE(got == want) << "round " << round;
  }
}

TEST(DeferredFillsTest, LeavesAloneWhatACopyIsAboutToWrite) {
  std::vector<char> data(4 * 4096, kUnfilled), source(data.size());
  DeferredFills fills;
  fills.Add({{RangeOf(data.data(), data.size()), kWord}}, nullptr);
  const int64_t left_halves[] = {4, 512, 4096, 4, 2048, 4};
  fills.BeforeCopy(data.data(), source.data(), 2, 4, left_halves);
  fills.FillAll();
  for (size_t i = 0; i < data.size(); ++i) {
    ASSERT_EQ(data[i], i % 4096 < 2048 ? kUnfilled : i % 8 + 1) << i;
  }
}

TEST(DeferredFillsTest, SharesALongFill) {
  std::vector<char> got((5 << 20) + 11), want(got.size());
  std::vector<std::thread> threads;
  const Schedule schedule = [&](auto work) { threads.emplace_back(work); };
  {
    HelperThreads helpers(2, schedule);
    DeferredFills fills;
    fills.Add({{RangeOf(&got[3], got.size() - 4), kWord}}, &helpers);
    fills.FillAll();
  }
  for (std::thread& thread : threads) thread.join();
  FillAtOnce(&want[3], want.size() - 4);
  EXPECT_FALSE(threads.empty());
  EXPECT_TRUE(got == want);
}

}  // namespace
}  // namespace smalti::runtime
