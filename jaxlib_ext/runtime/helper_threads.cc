#include "jaxlib_ext/runtime/helper_threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

#include "jaxlib_ext/runtime/denormals.h"

namespace smalti::runtime {
namespace {

using Clock = std::chrono::steady_clock;

// How long a helper waits for the next loop: a few times what it costs to wake.
constexpr std::chrono::microseconds kSpinTime{200};
// More than this many copy faster than one thread can use what they bring.
constexpr int64_t kCopyThreads = 2;

// The caller takes pieces from the front and helpers from the back, so that in
// a series of loops each thread finds its rows in its own cache.
class Loop {
 public:
  Loop(Piece piece, void* env, int64_t count)
      : piece_(piece), env_(env), count_(count) {}

  void Work(bool from_front) {
    while (true) {
      const uint64_t taken = taken_.fetch_add(from_front ? 1 : 1ull << 32);
      const int64_t front = taken & 0xffffffff, back = taken >> 32;
      if (front + back >= count_) return;
      piece_(env_, from_front ? front : count_ - 1 - back);
      ++done_;
    }
  }

  bool done() const { return done_ == count_; }

 private:
  const Piece piece_;
  void* const env_;
  const int64_t count_;
  std::atomic<uint64_t> taken_{0};
  std::atomic<int64_t> done_{0};
};

}  // namespace

struct HelperThreads::Shared {
  void Help() {
    const FlushDenormals flush;
    int64_t seen = 0;
    for (auto since = Clock::now(); open && Clock::now() - since < kSpinTime;) {
      if (posted == seen) {
        if (copies.Help()) since = Clock::now();
        continue;
      }
      std::unique_lock lock(mutex);
      const std::shared_ptr<Loop> mine = loop;
      seen = posted;
      lock.unlock();
      mine->Work(/*from_front=*/false);
      since = Clock::now();
    }
    --awake;
  }

  std::mutex mutex;
  std::shared_ptr<Loop> loop;
  std::atomic<int64_t> posted{0};
  std::atomic<int64_t> awake{0};  // Helpers at work, or on their way.
  std::atomic<bool> open{true};
  CopyQueue copies;
};

HelperThreads::~HelperThreads() {
  if (shared_) shared_->open = false;
}

void HelperThreads::Run(Piece piece, void* env, int64_t count) {
  const auto loop = std::make_shared<Loop>(piece, env, count);
  {
    std::lock_guard lock(shared().mutex);
    shared_->loop = loop;
    ++shared_->posted;
  }
  Wake(count - 1);
  loop->Work(/*from_front=*/true);
  while (!loop->done()) std::this_thread::yield();
}

CopyQueue& HelperThreads::copies() { return shared().copies; }

void HelperThreads::WakeForCopies() { Wake(kCopyThreads); }

void HelperThreads::FinishCopies() {
  if (shared_) shared_->copies.WaitForAll();
}

HelperThreads::Shared& HelperThreads::shared() {
  if (!shared_) shared_ = std::make_shared<Shared>();
  return *shared_;
}

void HelperThreads::Wake(int64_t threads) {
  for (int64_t i = shared().awake; i < std::min(max_threads_, threads); ++i) {
    ++shared_->awake;
    schedule_([shared = shared_] { shared->Help(); });
  }
}

}  // namespace smalti::runtime
