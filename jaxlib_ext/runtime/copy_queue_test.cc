#include "jaxlib_ext/runtime/copy_queue.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "gtest/gtest.h"

namespace smalti::runtime {
namespace {

constexpr int64_t kRows = 512, kWidth = 256, kRowBytes = kWidth * 4;

// A matrix, and a queue of copies between its windows.
struct Fixture {
  Fixture() { std::iota(words.begin(), words.end(), 0); }

  char* At(int64_t row, int64_t column = 0) {
    return reinterpret_cast<char*>(&words[row * kWidth + column]);
  }

  bool Add(int64_t to, int64_t from, int64_t rows, int64_t columns = kWidth) {
    const int64_t geometry[] = {rows, columns, kRowBytes, 4, kRowBytes, 4};
    return queue->Add(At(to), At(from), 2, 4, geometry);
  }

  void WaitForOverlapping(int64_t row) {
    const auto start = reinterpret_cast<uintptr_t>(At(row));
    queue->WaitForOverlapping(start, start + kRowBytes);
  }

  std::vector<int32_t> words = std::vector<int32_t>(kRows * kWidth);
  std::unique_ptr<CopyQueue> queue = std::make_unique<CopyQueue>();
};

TEST(CopyQueue, ABriefCallCopiesAtOnce) {
  Fixture f;
  EXPECT_FALSE(f.Add(0, 8, 8));
  EXPECT_EQ(f.words[0], 8 * kWidth);
}

TEST(CopyQueue, OnlyWhatIsAwaitedHasToBeCopied) {
  Fixture f;
  f.Add(0, 0, kRows);
  EXPECT_TRUE(f.Add(0, 100, 8));
  EXPECT_TRUE(f.Add(8, 200, 8));
  f.WaitForOverlapping(16);
  EXPECT_EQ(f.words[0], 0);
  f.WaitForOverlapping(7);
  EXPECT_EQ(f.words[0], 100 * kWidth);
  EXPECT_EQ(f.words[8 * kWidth], 8 * kWidth);
  EXPECT_TRUE(f.queue->Help());
  EXPECT_EQ(f.words[8 * kWidth], 200 * kWidth);
  EXPECT_FALSE(f.queue->Help());
}

void ExpectCopiesInOrder(int helper_count) {
  Fixture f;
  std::vector<int32_t> want = f.words;
  std::atomic<bool> open{true};
  std::vector<std::thread> helpers;
  for (int i = 0; i < helper_count; ++i) {
    helpers.emplace_back([&] {
      while (open) {
        if (!f.queue->Help()) std::this_thread::yield();
      }
    });
  }
  std::mt19937 random(helper_count);
  for (int32_t step = 0; step < 3000; ++step) {
    const int64_t rows = random() % (step % 8 ? 8 : 200);
    const int64_t columns = kWidth - random() % 2 * 56;
    const int64_t to = random() % (kRows - rows);
    const int64_t from = random() % (kRows - rows);
    f.Add(to, from, rows, columns);
    const std::vector<int32_t> source(&want[from * kWidth],
                                      &want[(from + rows) * kWidth]);
    for (int64_t i = 0; i < rows; ++i) {
      std::copy_n(&source[i * kWidth], columns, &want[(to + i) * kWidth]);
    }
    const int64_t row = random() % kRows;
    f.WaitForOverlapping(row);
    EXPECT_EQ(f.words[row * kWidth], want[row * kWidth]);
    f.words[row * kWidth] = want[row * kWidth] = -step;
  }
  f.queue->WaitForAll();
  open = false;
  for (std::thread& helper : helpers) helper.join();
  EXPECT_TRUE(f.words == want);
}

TEST(CopyQueue, KeepsTheOrderWithNoHelper) { ExpectCopiesInOrder(0); }
TEST(CopyQueue, KeepsTheOrderWithHelpers) { ExpectCopiesInOrder(2); }

TEST(CopyQueue, TakesMoreThanItHolds) {
  Fixture f;
  f.Add(0, 0, kRows);
  for (int64_t row = 2; row < kRows; row += 2) EXPECT_TRUE(f.Add(row, 0, 2));
  f.queue->WaitForAll();
  for (int64_t row = 0; row < kRows; ++row) {
    EXPECT_EQ(f.words[row * kWidth], row % 2 * kWidth);
  }
}

}  // namespace
}  // namespace smalti::runtime
