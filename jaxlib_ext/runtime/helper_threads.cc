#include "jaxlib_ext/runtime/helper_threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "jaxlib_ext/runtime/arena.h"
#include "jaxlib_ext/runtime/denormals.h"
#include "jaxlib_ext/runtime/work_ranges.h"

namespace smalti::runtime {
namespace {

using Clock = std::chrono::steady_clock;

// How long a helper waits for the next loop: a few times what it costs to wake.
constexpr std::chrono::microseconds kSpinTime{200};
// More than this many copy faster than one thread can use what they bring.
constexpr int64_t kCopyThreads = 2;

// A thief has to fill its frame anew, which takes about as long as two pieces.
constexpr int64_t kWorthANewFrame = 4;

class Loop {
 public:
  Loop(Piece piece, void* env, int64_t count, int64_t frame_bytes, size_t seats)
      : piece_(piece),
        env_(env),
        frame_bytes_(frame_bytes),
        pieces_(count, seats, frame_bytes ? kWorthANewFrame : 1),
        unfinished_(count) {}

  void Work(size_t seat, char* frame) {
    if (seat >= pieces_.seats()) return;
    int64_t ran = 0;
    for (int64_t previous = -1; const auto index = pieces_.Take(seat); ++ran) {
      piece_(env_, *index, std::exchange(previous, *index), frame);
    }
    unfinished_ -= ran;
  }

  int64_t frame_bytes() const { return frame_bytes_; }
  bool done() const { return unfinished_ == 0; }

 private:
  const Piece piece_;
  void* const env_;
  const int64_t frame_bytes_;
  WorkRanges pieces_;
  std::atomic<int64_t> unfinished_;
};

}  // namespace

struct HelperThreads::Shared {
  void Help() {
    const FlushDenormals flush;
    const size_t seat = TakeSeat();
    std::optional<Arena> frame;
    int64_t seen = 0, frame_bytes = 0;
    for (auto since = Clock::now(); open && Clock::now() - since < kSpinTime;) {
      if (posted == seen) {
        if (copies.Help()) since = Clock::now();
        continue;
      }
      std::unique_lock lock(mutex);
      const std::shared_ptr<Loop> mine = loop;
      seen = posted;
      lock.unlock();
      if (mine->frame_bytes() > frame_bytes) {
        frame.emplace(frame_bytes = mine->frame_bytes());
      }
      if (frame && !frame->data()) break;  // The others do its share.
      mine->Work(seat, frame ? frame->data() : nullptr);
      since = Clock::now();
    }
    std::lock_guard lock(mutex);
    seated[seat] = false;
    --awake;
  }

  // A thread keeps its seat, and so its part of each loop in a series, which it
  // then finds in its own cache.
  size_t TakeSeat() {
    std::lock_guard lock(mutex);
    const size_t seat =
        std::find(seated.begin(), seated.end(), false) - seated.begin();
    seated.resize(std::max(seated.size(), seat + 1));
    seated[seat] = true;
    return seat;
  }

  std::mutex mutex;
  std::vector<bool> seated = {true};  // The caller has the first seat.
  std::shared_ptr<Loop> loop;
  std::atomic<int64_t> posted{0};
  std::atomic<int64_t> awake{0};  // Helpers at work, or on their way.
  std::atomic<bool> open{true};
  CopyQueue copies;
};

HelperThreads::~HelperThreads() {
  if (shared_) shared_->open = false;
}

void HelperThreads::Run(Piece piece, void* env, int64_t count, char* frame,
                        int64_t frame_bytes) {
  const auto loop = std::make_shared<Loop>(piece, env, count, frame_bytes,
                                           std::min(max_threads_ + 1, count));
  {
    std::lock_guard lock(shared().mutex);
    shared_->loop = loop;
    ++shared_->posted;
  }
  Wake(count - 1);
  loop->Work(/*seat=*/0, frame);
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
