// Carries out planned exchanges on numbered elements.

#include "xla_spmd/planner/exchange.h"

#include <random>
#include <set>

#include "gtest/gtest.h"
#include "xla_spmd/planner/sharding.h"

namespace smalti::spmd {
namespace {

// The source index of each element of each window, or -1.
std::vector<Shape> Simulate(const ExchangeRequest& request) {
  const Exchange exchange = PlanExchange(request);
  std::vector<Shape> windows(request.shards, Shape(request.length, -1));
  for (const Round& round : exchange.rounds) {
    std::set<int64_t> senders, receivers;
    for (Piece p : round.pieces) {
      EXPECT_TRUE(senders.insert(p.sender).second);
      EXPECT_TRUE(receivers.insert(p.receiver).second);
      EXPECT_TRUE(!round.local || p.sender == p.receiver);
      EXPECT_LE(p.count, round.width);
      if (exchange.aligned) {
        p = {p.sender, p.receiver, round.source, round.target, round.width};
      }
      EXPECT_LE(p.source + p.count, request.chunk);
      for (int64_t n = 0; n < p.count; ++n) {
        windows[p.receiver].at(p.target + n) =
            p.sender / request.copies * request.chunk + p.source + n;
      }
    }
  }
  return windows;
}

TEST(Exchange, EveryWindowGetsItsElements) {
  std::mt19937 rng(0);
  const auto draw = [&](int low, int high) {
    return low + static_cast<int64_t>(rng() % (high - low + 1));
  };
  for (int trial = 0; trial < 3000; ++trial) {
    ExchangeRequest request;
    const int64_t size = draw(1, 40), holders = draw(1, 6);
    request.copies = draw(1, 2);
    request.shards = holders * request.copies;
    request.chunk = CeilDiv(size, holders);
    request.step = draw(-9, 9);
    request.offset = draw(-5, 30);
    request.length = draw(1, 14);
    Shape seen;
    for (int n = draw(1, 3); n > 0; --n) {
      const int64_t from = draw(0, size - 1), count = draw(1, size - from);
      request.segments.push_back({from, int64_t(seen.size()), count});
      for (int64_t i = 0; i < count; ++i) seen.push_back(from + i);
    }
    const std::vector<Shape> windows = Simulate(request);
    for (int64_t i = 0; i < request.shards; ++i) {
      for (int64_t n = 0; n < request.length; ++n) {
        const int64_t at = i * request.step + request.offset + n;
        if (at < 0 || at >= int64_t(seen.size())) continue;
        ASSERT_EQ(windows[i][n], seen[at]) << "trial " << trial;
      }
    }
  }
}

Shape SentWidths(const Exchange& exchange) {
  Shape widths;
  for (const Round& round : exchange.rounds) {
    if (!round.local) widths.push_back(round.width);
  }
  return widths;
}

TEST(Exchange, HalosTakeOneRoundEachWay) {
  const Exchange halos =
      PlanExchange({1024, 1, 10, 10, -2, 15, {{0, 0, 10240}}});
  EXPECT_TRUE(halos.aligned);
  EXPECT_EQ(SentWidths(halos), (Shape{2, 3}));
}

TEST(Exchange, ARollIsOneRound) {
  EXPECT_EQ(
      SentWidths(PlanExchange({4, 1, 10, 10, 0, 10, {{37, 0, 3}, {0, 3, 37}}})),
      Shape{3});
}

}  // namespace
}  // namespace smalti::spmd
