#include "jaxlib_ext/runtime/helper_threads.h"

#include <atomic>
#include <thread>
#include <vector>

#include "gtest/gtest.h"

namespace smalti::runtime {
namespace {

void Count(void* env, int64_t index, int64_t, char*) {
  ++static_cast<int*>(env)[index];
}

TEST(HelperThreads, RunsEachPieceOnce) {
  std::vector<std::thread> threads;
  const Schedule schedule = [&](auto work) { threads.emplace_back(work); };
  std::vector<int> counts(37);
  {
    HelperThreads helpers(3, schedule);
    for (int i = 0; i < 200; ++i)
      helpers.Run(Count, counts.data(), counts.size());
  }
  for (auto& thread : threads) thread.join();
  EXPECT_TRUE(counts == std::vector<int>(37, 200));
}

TEST(HelperThreads, AFrameHoldsWhatItsThreadsLastPieceLeft) {
  std::vector<std::thread> threads;
  const Schedule schedule = [&](auto work) { threads.emplace_back(work); };
  std::atomic<int> wrong{0};
  const Piece check = [](void* env, int64_t index, int64_t previous,
                         char* frame) {
    if (previous >= 0 && *frame != previous)
      ++*static_cast<std::atomic<int>*>(env);
    *frame = index;
    std::this_thread::yield();
  };
  {
    HelperThreads helpers(3, schedule);
    char frame;
    for (int i = 0; i < 100; ++i) helpers.Run(check, &wrong, 99, &frame, 1);
  }
  for (auto& thread : threads) thread.join();
  EXPECT_EQ(wrong.load(), 0);
}

TEST(HelperThreads, HelpersTakePart) {
  std::thread helper;
  const Schedule schedule = [&](auto work) { helper = std::thread(work); };
  std::atomic<int> arrived{0};
  const Piece meet = [](void* env, int64_t, int64_t, char*) {
    auto& count = *static_cast<std::atomic<int>*>(env);
    for (++count; count < 2;) std::this_thread::yield();
  };
  HelperThreads(1, schedule).Run(meet, &arrived, 2);
  helper.join();
  EXPECT_EQ(arrived.load(), 2);
}

TEST(HelperThreads, AHelperMayStartAfterTheCallHasEnded) {
  std::vector<std::function<void()>> late;
  const Schedule schedule = [&](auto work) { late.push_back(work); };
  std::vector<int> counts(4);
  HelperThreads(2, schedule).Run(Count, counts.data(), counts.size());
  EXPECT_EQ(late.size(), 2u);
  for (auto& work : late) work();
  EXPECT_TRUE(counts == std::vector<int>(4, 1));
}

}  // namespace
}  // namespace smalti::runtime
