#include "jaxlib_ext/runtime/crew.h"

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
constexpr std::chrono::microseconds kPatience{200};
// More than this many copy faster than one thread can use what they bring.
constexpr int64_t kCopiers = 2;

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

struct Crew::Board {
  void Help() {
    const FlushDenormals flush;
    int64_t seen = 0;
    for (auto since = Clock::now(); open && Clock::now() - since < kPatience;) {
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
    --called;
  }

  std::mutex mutex;
  std::shared_ptr<Loop> loop;
  std::atomic<int64_t> posted{0};
  std::atomic<int64_t> called{0};  // Helpers at work, or on their way.
  std::atomic<bool> open{true};
  CopyQueue copies;
};

Crew::~Crew() {
  if (board_) board_->open = false;
}

void Crew::Run(Piece piece, void* env, int64_t count) {
  const auto loop = std::make_shared<Loop>(piece, env, count);
  {
    std::lock_guard lock(board().mutex);
    board_->loop = loop;
    ++board_->posted;
  }
  Call(count - 1);
  loop->Work(/*from_front=*/true);
  while (!loop->done()) std::this_thread::yield();
}

CopyQueue& Crew::copies() { return board().copies; }

void Crew::CallCopiers() { Call(kCopiers); }

void Crew::FinishCopies() {
  if (board_) board_->copies.SettleAll();
}

Crew::Board& Crew::board() {
  if (!board_) board_ = std::make_shared<Board>();
  return *board_;
}

void Crew::Call(int64_t helpers) {
  for (int64_t i = board().called; i < std::min(helpers_, helpers); ++i) {
    ++board_->called;
    schedule_([board = board_] { board->Help(); });
  }
}

}  // namespace smalti::runtime
