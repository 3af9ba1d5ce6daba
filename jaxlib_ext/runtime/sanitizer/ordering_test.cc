#include "jaxlib_ext/runtime/sanitizer/ordering.h"

#include "gtest/gtest.h"

namespace smalti::runtime::sanitizer {
namespace {

constexpr int64_t kCell = 8, kOtherCell = 16;

std::shared_ptr<Copy> StartCopy(Ordering& ordering, Actor actor, int64_t size) {
  const auto copy = std::make_shared<Copy>();
  ordering.Send(actor, kCell, {size, {}, true, copy, true});
  return copy;
}

TEST(Ordering, ForksAndJoinsOrder) {
  Ordering ordering;
  const Actor parent = ordering.Start(std::nullopt);
  const Epoch before = ordering.Now(parent);
  const Actor a = ordering.Start(parent), b = ordering.Start(parent);
  const Epoch in_a = ordering.Now(a);
  EXPECT_TRUE(ordering.IsAfter(b, before));
  EXPECT_FALSE(ordering.IsAfter(b, in_a));
  ordering.Join(parent, {a, b});
  EXPECT_TRUE(ordering.IsAfter(parent, in_a));

  // The numbers are used again, but not by a stranger's members.
  const Actor stranger = ordering.Start(std::nullopt);
  EXPECT_FALSE(ordering.IsAfter(ordering.Start(stranger), in_a));
  const Actor c = ordering.Start(parent), d = ordering.Start(parent);
  EXPECT_EQ(c + d, a + b);
  EXPECT_FALSE(ordering.IsAfter(c, ordering.Now(d)));
  EXPECT_FALSE(ordering.IsAfter(d, ordering.Now(c)));
}

TEST(Ordering, ABarriersPhaseMustFollowAWaitForTheOneBefore) {
  for (bool ordered : {true, false}) {
    Ordering ordering;
    const Actor producer = ordering.Start(std::nullopt),
                consumer = ordering.Start(std::nullopt);
    ordering.Send(producer, kCell, {2, {"first"}});
    EXPECT_EQ(ordering.MissedPhase(kCell, 2), nullptr);
    ordering.Receive(consumer, kCell, 2, 0);
    ordering.Send(ordered ? consumer : producer, kCell, {1, {}});
    EXPECT_EQ(ordering.MissedPhase(kCell, 2), nullptr);
    ordering.Send(producer, kCell, {1, {}});
    const Site* missed = ordering.MissedPhase(kCell, 2);
    EXPECT_EQ(missed ? missed->Text() : "", ordered ? "" : "first");
  }
}

TEST(Ordering, AWaitComesAfterOnlyTheSignalsThatItNeeds) {
  Ordering ordering;
  const Actor a = ordering.Start(std::nullopt),
              b = ordering.Start(std::nullopt);
  const Epoch first = ordering.Now(a);
  ordering.Send(a, kCell, {1, {}});
  const Epoch second = ordering.Now(a);
  ordering.Send(a, kCell, {1, {}});
  ordering.Receive(b, kCell, 1, 0);
  ordering.Receive(b, kCell, 1, 1);
  EXPECT_TRUE(ordering.IsAfter(b, first));
  EXPECT_FALSE(ordering.IsAfter(b, second));
  ordering.Receive(b, kCell, 1, 1);
  EXPECT_TRUE(ordering.IsAfter(b, second));
  EXPECT_FALSE(ordering.IsAfter(b, ordering.Now(a)));
}

TEST(Ordering, ACopyIsOverOnceAllOfItsBytesAreWaitedFor) {
  Ordering ordering;
  const Actor a = ordering.Start(std::nullopt),
              b = ordering.Start(std::nullopt);
  const auto first = StartCopy(ordering, a, 64);
  const auto second = StartCopy(ordering, a, 64);
  ordering.Receive(a, kCell, 96, 96);
  EXPECT_TRUE(ordering.IsAfterAny(a, first->written));
  EXPECT_FALSE(ordering.IsAfterAny(a, second->written));
  EXPECT_TRUE(ordering.Leftover().has_value());
  ordering.Receive(a, kCell, 32, 32);
  EXPECT_FALSE(ordering.Leftover().has_value());

  EXPECT_FALSE(ordering.IsAfterAny(b, second->written));
  ordering.Send(a, kOtherCell, {1, {}});
  ordering.Receive(b, kOtherCell, 1, 1);
  EXPECT_TRUE(ordering.IsAfterAny(b, second->written));
}

TEST(Ordering, AQueueEndsInOrder) {
  Ordering ordering;
  const Actor a = ordering.Start(std::nullopt),
              b = ordering.Start(std::nullopt);
  std::shared_ptr<Copy> copies[3];
  for (auto& copy : copies) {
    copy = std::make_shared<Copy>();
    copy->queue = kOtherCell;
    ordering.Enqueue(a, copy);
  }
  ordering.Drain(a, kOtherCell, 2);
  EXPECT_TRUE(ordering.IsAfterAny(a, copies[0]->written));
  EXPECT_FALSE(ordering.IsAfterAny(a, copies[1]->written));
  ordering.Send(a, kCell, {1, {}, false, copies[2], true});
  ordering.Receive(b, kCell, 1, 0);
  EXPECT_TRUE(ordering.IsAfterAny(b, copies[1]->written));
}

}  // namespace
}  // namespace smalti::runtime::sanitizer
