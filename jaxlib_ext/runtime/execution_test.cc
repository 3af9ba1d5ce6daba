#include "jaxlib_ext/runtime/execution.h"

#include <signal.h>

#include <chrono>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "jaxlib_ext/runtime/host.h"
#include "jaxlib_ext/runtime/test_kernels.h"

namespace smalti::runtime {
namespace {

std::shared_ptr<Execution> NewExecution(int64_t devices) {
  static int64_t runs = 0;
  return std::make_shared<Execution>(Execution::Id{++runs, devices, -1});
}

// A collective kernel's call. Each device has a buffer of one int64.
class Collective : public Site {
 public:
  Collective(int64_t devices, Body body,
             std::shared_ptr<Execution> execution = nullptr)
      : data(devices),
        body_(body),
        execution_(execution ? execution : NewExecution(devices)),
        results_(devices) {}

  void Reach(int64_t device, std::function<void()> then = [] {}) {
    auto promise = std::make_shared<std::promise<std::string>>();
    results_[device] = promise->get_future();
    execution_->RunCollective(*this, kernel_, device,
                              {{&body_, &data[device]}, {0, 8}, device},
                              [promise, then](const Outcome& outcome) {
                                then();
                                promise->set_value(Message(outcome));
                              });
  }

  // What all the devices that came were told.
  std::string Result() {
    std::string all;
    for (auto& result : results_) {
      if (!result.valid()) continue;
      const std::string one = result.get();
      EXPECT_TRUE(all.empty() || all == one) << all << " and " << one;
      all = one;
    }
    return all;
  }

  std::string ReachAll() {
    for (int64_t device = data.size(); device--;) Reach(device);
    return Result();
  }

  std::vector<int64_t> data;

 private:
  const Kernel kernel_ = BodyKernel();
  Body body_;
  std::shared_ptr<Execution> execution_;
  std::vector<std::future<std::string>> results_;
};

int64_t* Peer(Context* context, void* address, int64_t device) {
  return reinterpret_cast<int64_t*>(smalti_peer(
      context, static_cast<char*>(address), device, "the copy", nullptr));
}

// Sends 100 + id to the next device, and doubles what it receives.
Status Shift(Context* context, int64_t* cells, void** buffers) {
  const int64_t id = smalti_device(context);
  const int64_t next = (id + 1) % smalti_device_count(context);
  int64_t* mine = static_cast<int64_t*>(buffers[0]);
  *mine = -1;
  if (smalti_device_barrier(context)) return 1;
  int64_t* theirs = Peer(context, mine, next);
  if (!theirs) return 1;
  *theirs = 100 + id;
  smalti_signal(context, Peer(context, cells + 3, next), 1);
  if (Take(context, cells + 3, 1)) return 1;
  *mine *= 2;
  return 0;
}

Status Nothing(Context* context, int64_t*, void**) {
  return smalti_device_barrier(context);
}

TEST(Execution, DevicesReachEachOthersBuffersAndArenas) {
  Collective site(4, Shift);
  for (int iteration = 0; iteration < 20; ++iteration) {
    EXPECT_EQ(site.ReachAll(), "ok");
    EXPECT_EQ(site.data, (std::vector<int64_t>{206, 200, 202, 204}));
  }
}

TEST(Execution, TwoCallsMayBeReachedInOppositeOrders) {
  const auto run = NewExecution(2);
  Collective a(2, Shift, run), b(2, Shift, run);
  a.Reach(0);
  b.Reach(1);
  std::thread other([&] { b.Reach(0); });
  a.Reach(1);
  other.join();
  EXPECT_EQ(a.Result(), "ok");
  EXPECT_EQ(b.Result(), "ok");
  EXPECT_EQ(a.data, b.data);
}

TEST(Execution, CallbacksMayWaitForEachOther) {
  Collective site(8, Nothing);
  std::atomic<int> inside{0};
  for (int device = 0; device < 8; ++device) {
    site.Reach(device, [&] {
      for (++inside; inside < 8;) std::this_thread::yield();
    });
  }
  EXPECT_EQ(site.Result(), "ok");
}

TEST(Execution, DeadlockNamesTheDevices) {
  Collective site(3, [](Context* context, int64_t* cell, void**) {
    return smalti_device(context) == 1 ? smalti_device_barrier(context)
                                       : Take(context, cell, 1);
  });
  EXPECT_TRUE(Contains(site.ReachAll(),
                       "waits:\n  device 0: member 0 waits (holds 0, needs 1)"
                       "\n  device 2: member 0 waits (holds 0, needs 1)"));
}

TEST(Execution, ABadDeviceIdEndsTheOthersWaits) {
  Collective site(3, [](Context* context, int64_t* cell, void**) {
    if (smalti_device(context) < 2) return Take(context, cell, 1);
    return Peer(context, cell, 3) ? 0 : 1;
  });
  EXPECT_EQ(site.ReachAll(),
            "device 2: the copy: device id 3 is out of bounds for a mesh of "
            "size 3");
}

TEST(Execution, AForeignAddressHasNoPeer) {
  Collective site(2, [](Context* context, int64_t*, void**) {
    int64_t local = 0;
    return Peer(context, &local, 1) ? 0 : 1;
  });
  EXPECT_TRUE(Contains(site.ReachAll(), "remote address is out of bounds"));
}

void Ignore(const Outcome&) {}

// Has each device make its choice, and returns what they were told to do.
std::vector<int32_t> Decide(Execution& execution, const Site& site,
                            Execution::Control control,
                            std::vector<int32_t> choices) {
  for (size_t i = 0; i < choices.size(); ++i) {
    execution.Branch(site, control, i, &choices[i], Ignore);
  }
  return choices;
}

TEST(Execution, TheLowestDevicesErrorWinsUntilTheNextRendezvous) {
  const auto execution = NewExecution(3);
  execution->Fail(2, {Failure::kKernel, "two"});
  execution->Fail(1, {Failure::kKernel, "one"});
  execution->Fail(1, {Failure::kKernel, "one again"});
  EXPECT_FALSE(execution->Stops(0));
  EXPECT_TRUE(execution->Stops(2));
  Collective site(3, Shift, execution);
  EXPECT_EQ(site.ReachAll(), "one");
  EXPECT_EQ(site.data, std::vector<int64_t>(3));
  EXPECT_TRUE(execution->Stops(0));
  execution->Fail(0, {Failure::kKernel, "made of poison"});
  EXPECT_EQ(Message(execution->outcome()), "one");
}

TEST(Execution, CtrlCEndsALoopOnEveryDevice) {
  signal(SIGINT, +[](int) {});
  const auto execution = NewExecution(2);
  const Site loop{{1}};
  const auto go_on = [&] {
    return Decide(*execution, loop, Execution::Control::kLoop, {1, 1});
  };
  EXPECT_EQ(go_on(), (std::vector{1, 1}));
  raise(SIGINT);
  EXPECT_EQ(go_on(), (std::vector{0, 0}));
  EXPECT_TRUE(Contains(Message(execution->outcome()), "interrupted"));
  signal(SIGINT, SIG_DFL);
}

TEST(Execution, AKernelWaitsOnlyForTheDevicesThatTookItsBranch) {
  const auto execution = NewExecution(3);
  Collective needs_it(3, Shift, execution), does_not(3, Nothing, execution);
  needs_it.scopes = does_not.scopes = {1};
  Decide(*execution, {{1}}, Execution::Control::kConditional, {1, 0, 1});
  does_not.Reach(0);
  does_not.Reach(2);
  EXPECT_EQ(does_not.Result(), "ok");
  needs_it.Reach(0);
  needs_it.Reach(2);
  EXPECT_TRUE(Contains(needs_it.Result(), "deadlock: device 1 never reached"));
}

TEST(Execution, ADeviceMayReenterALoopThatOthersAreStillIn) {
  const auto execution = NewExecution(2);
  const Site loop{{1}};
  const auto control = Execution::Control::kLoop;
  Decide(*execution, loop, control, {1, 0});
  std::promise<void> entered;
  int32_t again = 1;
  execution->Branch(loop, control, 1, &again,
                    [&](const Outcome&) { entered.set_value(); });
  auto future = entered.get_future();
  Decide(*execution, loop, control, {1});
  Decide(*execution, loop, control, {0});
  EXPECT_EQ(future.wait_for(std::chrono::seconds(0)),
            std::future_status::timeout);
  Decide(*execution, loop, control, {1});
  future.get();
}

TEST(Execution, FinishGivesEveryDeviceTheErrorAndForgetsIt) {
  const Execution::Id id{-1, 2, -1};
  Execution::Get(id)->Fail(1, {Failure::kKernel, "broken"});
  const Site end;
  std::promise<std::string> told[2];
  for (int i = 0; i < 2; ++i) {
    Execution::Get(id)->Finish(end, i, [&told, i](const Outcome& outcome) {
      told[i].set_value(Message(outcome));
    });
  }
  for (auto& each : told) EXPECT_EQ(each.get_future().get(), "broken");
  EXPECT_EQ(Execution::LiveCount(), 0u);
}

TEST(Execution, RunOnceGivesEveryDeviceTheResults) {
  const auto execution = NewExecution(3);
  const Site site;
  int64_t inputs[3] = {}, results[3] = {}, runs = 0;
  std::promise<void> done[3];
  for (int64_t i = 0; i < 3; ++i) {
    execution->RunOnce(
        site, {{&inputs[i], &results[i]}, {8, 8}, i}, 1,
        [&](const Operands& operands) {
          *static_cast<int64_t*>(operands.buffers[0]) = -1;
          *static_cast<int64_t*>(operands.buffers[1]) = 6 + ++runs;
          return Outcome();
        },
        [&done, i](const Outcome&) { done[i].set_value(); });
  }
  for (auto& each : done) each.get_future().get();
  EXPECT_EQ(std::vector(results, results + 3), std::vector<int64_t>(3, 7));
  EXPECT_EQ(inputs[0], 0);
}

TEST(Host, CallbacksOfDevicesRunOnTheThreadsOwnStack) {
  SetHostFunction([](int64_t, int64_t index, std::string& data) -> Outcome {
    volatile char more_than_a_fiber_has[1 << 20];
    for (size_t i = 0; i < 1 << 20; i += 1024) more_than_a_fiber_has[i] = 1;
    data[0] += index * more_than_a_fiber_has[0];
    return std::nullopt;
  });
  Collective site(3, [](Context* context, int64_t*, void** buffers) {
    char* mine = static_cast<char*>(buffers[0]);
    for (int round = 0; round < 2; ++round) {
      smalti_send_to_host(context, mine, 8);
      if (smalti_call_host(context, smalti_device(context), "", nullptr) ||
          smalti_device_barrier(context)) {
        return 1;
      }
      smalti_receive_from_host(context, mine, 8);
    }
    return 0;
  });
  EXPECT_EQ(site.ReachAll(), "ok");
  EXPECT_EQ(site.data, (std::vector<int64_t>{0, 2, 4}));
  SetHostFunction(nullptr);
}

TEST(Lockstep, HoldsDevicesForEachOtherButNotForOneThatWaitsOrEnds) {
  std::string order;
  Collective site(4, [&](Context* context, int64_t* cell, void**) {
    const int64_t id = smalti_device(context);
    order += 'a' + id;
    if (id == 1) return Take(context, cell, 1);
    if (id == 2) return 0;
    if (smalti_lockstep(context)) return 1;
    order += 'A' + id;
    if (id == 3) smalti_signal(context, Peer(context, cell, 1), 1);
    return 0;
  });
  EXPECT_EQ(site.ReachAll(), "ok");
  EXPECT_EQ(order, "abcdAD");
}

TEST(Barrier, OutlivesACallButNotAnError) {
  const auto signal_peer = [](Context* context, int64_t* cell, void**) {
    smalti_bind_barrier(context, cell, /*collective_id=*/5, /*core=*/0);
    smalti_signal(context, Peer(context, cell, 1 - smalti_device(context)), 2);
    return 0;
  };
  const auto take = [](int64_t id, int64_t count) {
    return [=](Context* context, int64_t* cells, void**) {
      smalti_bind_barrier(context, cells + 9, id, 0);
      smalti_bind_barrier(context, cells + 9, id, 0);
      return smalti_device_barrier(context) | Take(context, cells + 9, count);
    };
  };
  EXPECT_EQ(Collective(2, signal_peer).ReachAll(), "ok");
  EXPECT_TRUE(Contains(Collective(2, take(6, 1)).ReachAll(), "holds 0"));
  EXPECT_EQ(Collective(2, take(5, 1)).ReachAll(), "ok");
  EXPECT_TRUE(Contains(Collective(2, take(5, 2)).ReachAll(), "holds 1"));
  EXPECT_TRUE(Contains(Collective(2, take(5, 2)).ReachAll(), "holds 0"));
}

}  // namespace
}  // namespace smalti::runtime
