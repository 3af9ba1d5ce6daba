// Forks and semaphores, as generated code sees them.

#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "jaxlib_ext/runtime/test_kernels.h"

namespace smalti::runtime {
namespace {

TEST(Fork, GivesEachMemberItsArena) {
  const auto body = [](Context* context, int64_t* cells, void**) {
    const Member member = [](Context*, void*, char* arena, int64_t index) {
      *reinterpret_cast<int64_t*>(arena) = index + 1;
      return 0;
    };
    const Status status = smalti_fork(context, member, nullptr, 3,
                                      reinterpret_cast<char*>(cells), 16);
    EXPECT_EQ(std::vector(cells, cells + 7),
              (std::vector<int64_t>{1, 0, 2, 0, 3, 0, 0}));
    return status | smalti_fork(context, member, nullptr, 0, nullptr, 0);
  };
  EXPECT_EQ(RunKernel(body), "ok");
}

TEST(Fork, FinishesInnerMembersBeforeStartingOuterOnes) {
  std::string order;
  const auto body = [&](Context* context, int64_t* cells, void**) {
    return Fork(context, 2, [&](Context* outer, int64_t i) {
      return Fork(outer, 2, [&](Context* inner, int64_t j) {
        if (j == 1) smalti_signal(inner, cells + i, 1);
        const Status status = j == 0 ? Take(inner, cells + i, 1) : 0;
        order += std::to_string(i) + std::to_string(j) + " ";
        return status;
      });
    });
  };
  EXPECT_EQ(RunKernel(body), "ok");
  EXPECT_EQ(order, "01 00 11 10 ");
}

TEST(Fork, LocalsSurviveSwitches) {
  const auto body = [](Context* context, int64_t*, void**) {
    return Fork(context, 5, [](Context* member, int64_t index) {
      double real = index;
      int64_t whole = index;
      for (int i = 0; i < 100; ++i) {
        if (const Status status = smalti_yield(member)) return status;
        real += 0.5 * index;
        whole += index;
      }
      EXPECT_EQ(real, 51.0 * index);
      EXPECT_EQ(whole, 101 * index);
      return 0;
    });
  };
  EXPECT_EQ(RunKernel(body), "ok");
}

TEST(Fork, YieldReachesMembersYetToStart) {
  const auto body = [](Context* context, int64_t* turn, void**) {
    return Fork(context, 10, [&](Context* member, int64_t index) {
      while (*turn != 9 - index) {
        if (const Status status = smalti_yield(member)) return status;
      }
      ++*turn;
      return 0;
    });
  };
  EXPECT_EQ(RunKernel(body), "ok");
}

TEST(Semaphore, PassesATokenBackThroughThousandsOfMembers) {
  constexpr int64_t kCount = 2000;
  int64_t expected = kCount - 1;
  const auto body = [&](Context* context, int64_t* cells, void**) {
    smalti_signal(context, cells + kCount, 1);
    return Fork(context, kCount, [&](Context* member, int64_t index) {
      const Status status = Take(member, cells + index + 1, 1);
      EXPECT_EQ(index, expected--);
      smalti_signal(member, cells + index, 1);
      return status;
    });
  };
  EXPECT_EQ(RunKernel(body), "ok");
  EXPECT_EQ(expected, -1);
}

TEST(Semaphore, CounterWithNoDecrementIsABarrier) {
  const auto body = [](Context* context, int64_t* arrived, void**) {
    return Fork(context, 4, [&](Context* member, int64_t) {
      for (int64_t phase = 1; phase <= 50; ++phase) {
        smalti_signal(member, arrived, 1);
        if (smalti_wait(member, arrived, 4 * phase, 0, "", nullptr)) return 1;
        EXPECT_EQ(smalti_read(member, arrived) / 4, phase);
      }
      return 0;
    });
  };
  EXPECT_EQ(RunKernel(body), "ok");
}

TEST(Semaphore, SeesAPlainStore) {
  const auto body = [](Context* context, int64_t* cell, void**) {
    return Fork(context, 2, [&](Context* member, int64_t index) {
      if (index == 0) return Take(member, cell, 3);
      *cell = 3;
      return 0;
    });
  };
  EXPECT_EQ(RunKernel(body), "ok");
}

TEST(Deadlock, ListsTheWaitsThatOneSignalCannotServe) {
  const auto body = [](Context* context, int64_t* cell, void**) {
    return Fork(context, 4, [&](Context* member, int64_t index) {
      if (index < 3) return Take(member, cell, 2, index);
      smalti_signal(member, cell, 3);
      return 0;
    });
  };
  EXPECT_EQ(RunKernel(body),
            "deadlock in kernel test: nothing is left running that could end "
            "these waits:\n"
            "  member 1 waits (holds 1, needs 2)\n"
            "  member 2 waits (holds 1, needs 2)");
}

TEST(Deadlock, IsSeenWithNoFork) {
  const auto body = [](Context* context, int64_t* cell, void**) {
    return Take(context, cell, 1, 7);
  };
  EXPECT_TRUE(Contains(RunKernel(body), "member 7 waits (holds 0, needs 1)"));
}

TEST(Deadlock, ShortensALongList) {
  const auto body = [](Context* context, int64_t* cell, void**) {
    return Fork(context, 100, [&](Context* member, int64_t) {
      return Take(member, cell, 1);
    });
  };
  EXPECT_TRUE(Contains(RunKernel(body), "\n  and 36 more"));
}

TEST(Failure, EndsWaitsAndStartsNoMoreMembers) {
  int started = 0;
  const auto body = [&](Context* context, int64_t* cell, void**) {
    return Fork(context, 3, [&](Context* outer, int64_t i) {
      return Fork(outer, 3, [&](Context* inner, int64_t j) {
        ++started;
        if (i < 1 || j < 1) return Take(inner, cell, 1);
        smalti_fail(inner, "out of bounds", nullptr);
        return 1;
      });
    });
  };
  EXPECT_EQ(RunKernel(body), "out of bounds");
  EXPECT_EQ(started, 5);
}

}  // namespace
}  // namespace smalti::runtime
