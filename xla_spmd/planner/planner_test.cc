// Plans of small programs given by their factors alone.

#include "xla_spmd/planner/planner.h"

#include "gtest/gtest.h"
#include "xla_spmd/planner/memory.h"

namespace smalti::spmd {
namespace {

using Kinds = std::vector<StepKind>;

Kinds KindsOf(const Plan& plan) {
  Kinds kinds;
  for (const Step& step : plan.steps) kinds.push_back(step.kind);
  return kinds;
}

Kinds KindsOf(const Route& route) {
  Kinds kinds;
  for (const Move& move : route.moves) kinds.push_back(move.kind);
  return kinds;
}

// Values 0 and 1 are n-by-n arguments, 2 is their product and 3 the result.
Program Product(int64_t n, const Sharding& lhs, const Sharding& result) {
  const Dim i{0}, j{1};
  Dim k{2};
  k.fill = Fill::kZero;
  Program program;
  program.mesh = {4, 2};
  program.values.assign(4, {{n, n}, 4});
  program.rules = {
      {{{n}, {n}}, {{i, j}}},
      {{{n}, {n}, {n, Reduction::kSum}}, {{i, k}, {k, j}, {i, j}}},
      {{{n}, {n}}, {{i, j}, {i, j}}},
  };
  program.ops = {{0, {0}, 0, kNone, 0},
                 {0, {1}, 0, kNone, 0},
                 {1, {0, 1, 2}, 2},
                 {2, {2, 3}, 1, kNone, 1}};
  for (int d = 0; d < 2; ++d) {
    program.pins.push_back({0, d, lhs[d]});
    program.pins.push_back({3, d, result[d]});
  }
  return program;
}

TEST(Planner, PropagatesSidewaysAndBackward) {
  const Plan plan = MakePlan(Product(8, {{}, {0}}, {{}, {1}}));
  EXPECT_EQ(plan.shardings[1], (Sharding{{0}, {1}}));
  EXPECT_EQ(KindsOf(plan), Kinds{StepKind::kAllReduce});
}

TEST(Planner, MasksBothSidesOfAnUnevenContraction) {
  EXPECT_EQ(KindsOf(MakePlan(Product(7, {{}, {0}}, {{}, {}}))),
            (Kinds{StepKind::kMask, StepKind::kMask, StepKind::kAllReduce}));
}

TEST(Planner, LeavesAloneThePaddingThatNoOpSees) {
  const Program program = Product(7, {{0}, {}}, {{0}, {}});
  const Plan plan = MakePlan(program);
  EXPECT_EQ(KindsOf(plan), Kinds{});
  EXPECT_EQ(plan.buffers.back().shape, (Shape{2, 7}));
  EXPECT_EQ(PeakBytes(program, plan, {}), 4 * (14 + 49 + 14));
}

TEST(Router, ChoosesByBytes) {
  Router router({4, 4});
  const Shape shape{64, 64};
  EXPECT_EQ(KindsOf(router.Find(shape, {{0}, {}}, {{}, {0}})),
            Kinds{StepKind::kAllToAll});
  EXPECT_EQ(KindsOf(router.Find(shape, {{0}, {1}}, {{1}, {0}})),
            Kinds{StepKind::kPermute});
  EXPECT_EQ(KindsOf(router.Find(shape, {{0}, {}}, {{}, {1}})),
            (Kinds{StepKind::kExchange, StepKind::kAllGather}));
  EXPECT_EQ(KindsOf(router.Find(shape, {{}, {}}, {{0}, {}},
                                {{0, 1}, Reduction::kSum})),
            (Kinds{StepKind::kReduceScatter, StepKind::kAllReduce}));
  EXPECT_EQ(KindsOf(router.Find({1}, {{0}}, {{}})),
            Kinds{StepKind::kBroadcast});
}

TEST(Router, CopesWithAMeshOfHighRank) {
  Router router(Mesh(10, 2));
  const Sharding goal{{9, 3}, {0, 5, 7, 1}, {2}};
  const Route& route =
      router.Find({512, 512, 512}, {{0, 1, 2, 3}, {4, 5, 6}, {7, 8, 9}}, goal);
  EXPECT_EQ(route.moves.back().result, goal);
}

TEST(Router, PermuteSendsEachShardToItsNewHolder) {
  using Pairs = std::vector<std::pair<int64_t, int64_t>>;
  EXPECT_EQ(PermutePairs({2, 3}, {{0, 1}}, {{1, 0}}),
            (Pairs{{0, 0}, {1, 3}, {2, 1}, {3, 4}, {4, 2}, {5, 5}}));
}

}  // namespace
}  // namespace smalti::spmd
