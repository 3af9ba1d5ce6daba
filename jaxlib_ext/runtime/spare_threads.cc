#include "jaxlib_ext/runtime/spare_threads.h"

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "jaxlib_ext/runtime/denormals.h"
#include "jaxlib_ext/runtime/system.h"

namespace smalti::runtime {
namespace {

struct Pool {
  std::mutex mutex;
  std::condition_variable work_added;
  std::deque<std::function<void()>> queue;
  size_t idle = 0;  // At least queue.size().
};

void* Serve(void* argument) {
  Pool& pool = *static_cast<Pool*>(argument);
  // XLA runs the rest of a program on the thread that completes a call.
  const FlushDenormals flush;
  std::unique_lock lock(pool.mutex);
  while (pool.work_added.wait_for(lock, std::chrono::seconds(10),
                                  [&] { return !pool.queue.empty(); })) {
    std::function<void()> work = std::move(pool.queue.front());
    pool.queue.pop_front();
    --pool.idle;
    lock.unlock();
    std::exchange(work, nullptr)();
    lock.lock();
    ++pool.idle;
  }
  --pool.idle;
  return nullptr;
}

}  // namespace

void RunOnSpareThread(std::function<void()> work) {
  static Pool& pool = *new Pool;
  {
    std::lock_guard lock(pool.mutex);
    pool.queue.push_back(std::move(work));
    if (pool.idle < pool.queue.size()) {
      ++pool.idle;
      StartThread(Serve, &pool);
    }
  }
  pool.work_added.notify_one();
}

}  // namespace smalti::runtime
