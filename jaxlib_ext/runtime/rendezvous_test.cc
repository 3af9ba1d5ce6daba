#include "jaxlib_ext/runtime/rendezvous.h"

#include <signal.h>

#include <chrono>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "jaxlib_ext/runtime/test_kernels.h"

namespace smalti::runtime {
namespace {

int64_t NewRun() {
  static int64_t runs = 0;
  return ++runs;
}

// One call site in one run. Each device has a buffer of one int64.
class Site {
 public:
  Site(int64_t devices, Body body, int64_t run = NewRun())
      : data(devices), body_(body), run_(run), results_(devices) {}

  void Reach(int64_t device, std::function<void()> then = [] {}) {
    auto promise = std::make_shared<std::promise<std::string>>();
    results_[device] = promise->get_future();
    Arrive(kernel_, {run_,
                     this,
                     device,
                     static_cast<int64_t>(data.size()),
                     {{&body_, &data[device]}, {0, 8}, device},
                     [promise, then](const Outcome& outcome) {
                       then();
                       promise->set_value(Message(outcome));
                     }});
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
  int64_t run_;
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
  if (smalti_meet(context)) return 1;
  int64_t* theirs = Peer(context, mine, next);
  if (!theirs) return 1;
  *theirs = 100 + id;
  smalti_signal(context, Peer(context, cells + 3, next), 1);
  if (Take(context, cells + 3, 1)) return 1;
  *mine *= 2;
  return 0;
}

Status Nothing(Context* context, int64_t*, void**) {
  return smalti_meet(context);
}

TEST(Rendezvous, DevicesReachEachOthersBuffersAndArenas) {
  Site site(4, Shift);
  for (int iteration = 0; iteration < 20; ++iteration) {
    EXPECT_EQ(site.ReachAll(), "ok");
    EXPECT_EQ(site.data, (std::vector<int64_t>{206, 200, 202, 204}));
  }
}

TEST(Rendezvous, TwoCallsMayBeReachedInOppositeOrders) {
  const int64_t run = NewRun();
  Site a(2, Shift, run), b(2, Shift, run);
  a.Reach(0);
  b.Reach(1);
  std::thread other([&] { b.Reach(0); });
  a.Reach(1);
  other.join();
  EXPECT_EQ(a.Result(), "ok");
  EXPECT_EQ(b.Result(), "ok");
  EXPECT_EQ(a.data, b.data);
}

TEST(Rendezvous, CallbacksMayWaitForEachOther) {
  Site site(8, Nothing);
  std::atomic<int> inside{0};
  for (int device = 0; device < 8; ++device) {
    site.Reach(device, [&] {
      for (++inside; inside < 8;) std::this_thread::yield();
    });
  }
  EXPECT_EQ(site.Result(), "ok");
}

TEST(Rendezvous, DeadlockNamesTheDevices) {
  Site site(3, [](Context* context, int64_t* cell, void**) {
    return smalti_device(context) == 1 ? smalti_meet(context)
                                       : Take(context, cell, 1);
  });
  EXPECT_TRUE(Contains(site.ReachAll(),
                       "waits:\n  device 0: member 0 waits (holds 0, needs 1)"
                       "\n  device 2: member 0 waits (holds 0, needs 1)"));
}

TEST(Rendezvous, ABadDeviceIdEndsTheOthersWaits) {
  Site site(3, [](Context* context, int64_t* cell, void**) {
    if (smalti_device(context) < 2) return Take(context, cell, 1);
    return Peer(context, cell, 3) ? 0 : 1;
  });
  EXPECT_EQ(site.ReachAll(),
            "device 2: the copy: device id 3 is out of bounds for a mesh of "
            "size 3");
}

TEST(Rendezvous, AForeignAddressHasNoPeer) {
  Site site(2, [](Context* context, int64_t*, void**) {
    int64_t local = 0;
    return Peer(context, &local, 1) ? 0 : 1;
  });
  EXPECT_TRUE(Contains(site.ReachAll(), "remote address is out of bounds"));
}

TEST(Rendezvous, AnAbandonedRunFailsEarlyAndLateDevices) {
  const int64_t run = NewRun();
  Site site(3, Shift, run), other(2, Shift);
  site.Reach(0);
  other.Reach(0);
  AbandonRun(run, {Failure::kKernel, "broken"});
  site.Reach(1);
  other.Reach(1);
  EXPECT_EQ(site.Result(), "broken");
  EXPECT_EQ(other.Result(), "ok");
}

TEST(Rendezvous, CtrlCEndsAWaitForDevices) {
  signal(SIGINT, +[](int) {});
  Site site(2, Shift);
  site.Reach(0);
  raise(SIGINT);
  EXPECT_EQ(site.Result(), "kernel test was interrupted");
  signal(SIGINT, SIG_DFL);
}

TEST(Rendezvous, GoesAheadWithoutADeviceThatNeverComes) {
  SetRendezvousPatience(std::chrono::milliseconds(100));
  Site needs_it(2, Shift), does_not(3, Nothing);
  needs_it.Reach(0);
  does_not.Reach(0);
  does_not.Reach(2);
  EXPECT_TRUE(Contains(needs_it.Result(), "deadlock: device 1 never reached"));
  EXPECT_EQ(does_not.Result(), "ok");
  SetRendezvousPatience(std::chrono::seconds(20));
}

TEST(Attendance, WaitsForADeviceThatIsRunningButOnlyOnceForOneThatSkips) {
  const Kernel kernel = BodyKernel();
  Attendance attendance;
  const auto finish = [&](int64_t run) {
    auto promise = std::make_shared<std::promise<std::string>>();
    AwaitOthers(kernel, attendance,
                {run, &kernel, 0, 2, {}, [promise](const Outcome& outcome) {
                   promise->set_value(Message(outcome));
                 }});
    return promise->get_future();
  };
  attendance.running = 1;
  const int64_t run = NewRun();
  auto first = finish(run);
  EXPECT_TRUE(first.wait_for(std::chrono::milliseconds(400)) ==
              std::future_status::timeout);
  attendance.running = 0;
  AbandonRun(run, {Failure::kKernel, "broken"});
  EXPECT_EQ(first.get(), "broken");

  EXPECT_EQ(finish(NewRun()).get(), "ok");
  EXPECT_TRUE(finish(NewRun()).wait_for(std::chrono::seconds(0)) ==
              std::future_status::ready);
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
      return smalti_meet(context) | Take(context, cells + 9, count);
    };
  };
  EXPECT_EQ(Site(2, signal_peer).ReachAll(), "ok");
  EXPECT_TRUE(Contains(Site(2, take(6, 1)).ReachAll(), "holds 0"));
  EXPECT_EQ(Site(2, take(5, 1)).ReachAll(), "ok");
  EXPECT_TRUE(Contains(Site(2, take(5, 2)).ReachAll(), "holds 1"));
  EXPECT_TRUE(Contains(Site(2, take(5, 2)).ReachAll(), "holds 0"));
}

}  // namespace
}  // namespace smalti::runtime
