#include "jaxlib_ext/runtime/launch.h"

#include <signal.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <thread>
#include <vector>

#include "gtest/gtest.h"
#include "jaxlib_ext/runtime/arena.h"
#include "jaxlib_ext/runtime/test_kernels.h"

namespace smalti::runtime {
namespace {

Status PollForever(Context* context) {
  while (!smalti_poll(context)) std::this_thread::yield();
  return 1;
}

TEST(Launch, EachTaskRunsOnceAndEachWorkerHasItsOwnArena) {
  std::vector<int> runs(10000);
  std::atomic<int> workers{0};
  const auto body = [&](Context* context, int64_t* arena, void**) {
    for (++workers; workers < 4;) std::this_thread::yield();
    if (arena[0]++ != 0) return 1;
    for (int64_t task; (task = smalti_next_task(context, 10000)) < 10000;) {
      ++runs[task];
    }
    return 0;
  };
  EXPECT_EQ(RunKernel(body, 4), "ok");
  EXPECT_TRUE(runs == std::vector<int>(10000, 1));
}

TEST(Launch, DoesNotWaitForAWorkerThatHasNotStarted) {
  int entered = 0;
  Body body = [&](Context*, int64_t*, void**) { return ++entered, 0; };
  CallProfile profile;
  std::function<void()> late;
  EXPECT_FALSE(Launch(
      BodyKernel(), {{&body}, {0}}, 2,
      [&](std::function<void()> work) { late = work; }, profile));
  late();
  EXPECT_EQ(entered, 1);
}

TEST(Launch, ACallExpectedToBeBriefGetsHelpOnceItProvesLong) {
  int scheduled = 0;
  Body body = [&](Context* context, int64_t*, void**) {
    EXPECT_EQ(scheduled, 0);
    while (smalti_next_task(context, 3) < 3) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return 0;
  };
  CallProfile profile{true};
  Launch(BodyKernel(), {{&body}, {0}}, 3, [&](auto) { ++scheduled; }, profile);
  EXPECT_EQ(scheduled, 2);
  EXPECT_FALSE(profile.was_short);
}

TEST(Launch, TheLowestTasksErrorWinsThoughItComesLast) {
  const auto body = [](Context* context, int64_t*, void**) {
    const int64_t task = smalti_next_task(context, 3);
    if (task == INT64_MAX) return 0;
    if (task == 0) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    if (smalti_poll(context)) return 1;
    smalti_fail(context, "task {}", &task);
    return 1;
  };
  EXPECT_EQ(RunKernel(body, 3), "task 0");
}

TEST(Launch, TheLowestTasksErrorWinsThoughItsWorkerNeverCame) {
  Body body = [](Context* context, int64_t*, void**) {
    int64_t task;
    while ((task = smalti_next_task(context, 40)) < 17) continue;
    smalti_fail(context, "task {}", &task);
    return 1;
  };
  CallProfile profile;
  const Schedule never = [](auto) {};
  EXPECT_EQ(Message(Launch(BodyKernel(), {{&body}, {0}}, 4, never, profile)),
            "task 17");
}

TEST(Launch, LoggedWritesEndAsInOrderThoughAWorkerGoesBack) {
  char last = 0;
  Body body = [&](Context* context, int64_t*, void**) {
    for (int64_t task; (task = smalti_next_task(context, 8)) < 8;) {
      last = task;
      smalti_log_write(context, &last, 1, 1, 1);
    }
    return 0;
  };
  CallProfile profile;
  // The helper does its own half, and then steals the caller's.
  const Schedule at_once = [](auto work) { work(); };
  EXPECT_FALSE(Launch(BodyKernel(), {{&body}, {0}}, 2, at_once, profile));
  EXPECT_EQ(last, 7);
}

TEST(Launch, AnErrorEndsEndlessTasksAfterIt) {
  const auto body = [](Context* context, int64_t*, void**) {
    if (smalti_next_task(context, 3) != 0) return PollForever(context);
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    smalti_fail(context, "broken", nullptr);
    return 1;
  };
  EXPECT_EQ(RunKernel(body, 3), "broken");
}

TEST(Launch, AStatusWithNoReasonIsAnError) {
  EXPECT_TRUE(Contains(RunKernel([](Context*, int64_t*, void**) { return 5; }),
                       "status 5"));
}

TEST(Launch, FlushesDenormalsAndRestoresTheMode) {
  static volatile float tiny = 1e-30f, scale = 1e-10f, product;
  RunKernel(
      [](Context*, int64_t*, void**) { return product = tiny * scale, 0; });
  EXPECT_TRUE(product == 0);
  EXPECT_TRUE(tiny * scale > 0);
}

TEST(Launch, CtrlCEndsAKernelAndReachesTheHandler) {
  static std::atomic<int> handled{0};
  const auto handler = +[](int) { ++handled; };
  const auto body = [](Context* context, int64_t*, void**) {
    if (smalti_next_task(context, 3) == 0) raise(SIGINT);
    return PollForever(context);
  };
  for (int round = 1; round <= 2; ++round) {
    signal(SIGINT, handler);  // The second time, this displaces the runtime's.
    EXPECT_EQ(RunKernel(body, 2), "kernel test was interrupted");
    EXPECT_EQ(handled.load(), round);
    EXPECT_EQ(
        RunKernel([](Context* c, int64_t*, void**) { return smalti_poll(c); }),
        "ok");
  }
  signal(SIGINT, SIG_DFL);
}

TEST(Launch, ThePolicyMayLetAKernelGoOn) {
  signal(SIGINT, +[](int) {});
  SetInterruptPolicy([] { return false; });
  EXPECT_EQ(RunKernel([](Context* context, int64_t*, void**) {
              raise(SIGINT);
              return smalti_poll(context);
            }),
            "ok");
  SetInterruptPolicy(nullptr);
  signal(SIGINT, SIG_DFL);
}

TEST(Launch, ReportsAnArenaThatCannotBeHad) {
  Kernel kernel = BodyKernel();
  kernel.arena_bytes = int64_t{1} << 60;
  CallProfile profile;
  EXPECT_TRUE(
      Contains(Message(Launch(kernel, {}, 1, {}, profile)), "out of memory"));
}

TEST(Arena, IsAlignedReusedAndZeroedAgain) {
  constexpr size_t kBytes = 3 << 20;
  char* first;
  {
    const Arena arena(kBytes);
    first = arena.data();
    std::memset(first, 1, kBytes);
  }
  const Arena arena(kBytes, {{0, 60}, {60, 100}});
  EXPECT_TRUE(arena.data() == first);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(first) % (2 << 20), 0u);
  EXPECT_TRUE(std::vector(first, first + 100) == std::vector<char>(100));
}

TEST(Arena, PoolIsBounded) {
  for (size_t mib = 100; mib <= 300; mib += 50) {
    EXPECT_TRUE(Arena(mib << 20).data());
    EXPECT_LE(PooledArenaBytes(), kMaxPooledArenaBytes);
  }
}

}  // namespace
}  // namespace smalti::runtime
