#include "jaxlib_ext/runtime/scheduler.h"

#include <algorithm>
#include <mutex>
#include <utility>

namespace smalti::runtime {

struct Scheduler::ForkState {
  const std::function<void(int64_t)>& member;
  MemberFiber* parent;
  int64_t count;
  int64_t started = 0;
  int64_t finished = 0;
};

struct Scheduler::Waiter {
  MemberFiber* fiber;
  int64_t* cell;
  int64_t at_least;
  int64_t decrement;
  int64_t ticket;
  Wake wake = Wake::kAcquired;
  Waiter* next = nullptr;
};

// Idle fibers, shared by all schedulers, so that a fork maps no pages.
class Scheduler::FiberPool {
 public:
  static FiberPool& Get() {
    static FiberPool& pool = *new FiberPool;
    return pool;
  }

  MemberFiber* Take() {
    if (std::lock_guard lock(mutex_); !fibers_.empty()) {
      MemberFiber* fiber = fibers_.back();
      fibers_.pop_back();
      return fiber;
    }
    auto fiber = std::make_unique<MemberFiber>();
    return fiber->Allocate(&RunMembers) ? fiber.release() : nullptr;
  }

  void Give(const std::vector<MemberFiber*>& fibers) {
    std::lock_guard lock(mutex_);
    for (MemberFiber* fiber : fibers) {
      if (fibers_.size() < kMaxPooled) {
        fibers_.push_back(fiber);
      } else {
        delete fiber;
      }
    }
  }

 private:
  static constexpr size_t kMaxPooled = 4096;

  std::mutex mutex_;
  std::vector<MemberFiber*> fibers_;
};

Scheduler::~Scheduler() {
  if (!idle_.empty()) FiberPool::Get().Give(idle_);
}

void Scheduler::Fork(int64_t count,
                     const std::function<void(int64_t)>& member) {
  if (count <= 0 || stopped_) return;
  ForkState fork{member, running_, count};
  starting_.push_back(&fork);
  Resume(PickNext());
}

Scheduler::Wake Scheduler::Wait(int64_t* cell, int64_t at_least,
                                int64_t decrement) {
  if (stopped_) return Wake::kStopped;
  if (buckets_.empty()) buckets_.resize(kBuckets);
  Waiter waiter{running_, cell, at_least, decrement, tickets_++};
  Bucket(cell).Push(&waiter);
  ++waiting_;
  Resume(PickNext());
  return waiter.wake;
}

void Scheduler::Yield() {
  // What the caller watches for may be the work of a member yet to start.
  if (MemberFiber* started = StartMember()) ready_.Push(started);
  // It may also be the work of one that waits for the caller to block.
  constexpr int64_t kYieldsThatCountAsBlocked = 1 << 24;
  if (++yields_ >= kYieldsThatCountAsBlocked) WakeIdle();
  ready_.Push(running_);
  Resume(ready_.Pop());
}

void Scheduler::YieldUntilIdle() {
  if (stopped_) return;
  yields_ = 0;
  until_idle_.Push(running_);
  Resume(PickNext());
}

void Scheduler::WakeIdle() {
  while (!until_idle_.empty()) ready_.Push(until_idle_.Pop());
}

void Scheduler::RunMembers(Fiber* base) {
  MemberFiber* self = static_cast<MemberFiber*>(base);
  while (true) {
    Scheduler& scheduler = *self->scheduler;
    ForkState& fork = *self->fork;
    if (!scheduler.stopped_) fork.member(self->index);
    if (++fork.finished == fork.count) scheduler.ready_.Push(fork.parent);
    scheduler.idle_.push_back(self);
    scheduler.Resume(scheduler.PickNext());
  }
}

// The count is taken here, on the waiter's behalf, so no waiter wakes in vain.
void Scheduler::WakeSatisfied(Queue<Waiter>& bucket) {
  for (Queue<Waiter> rest = std::exchange(bucket, {}); !rest.empty();) {
    Waiter* waiter = rest.Pop();
    if (*waiter->cell < waiter->at_least) {
      bucket.Push(waiter);
      continue;
    }
    *waiter->cell -= waiter->decrement;
    --waiting_;
    ready_.Push(waiter->fiber);
  }
}

void Scheduler::StopWith(Wake reason) {
  if (std::exchange(stopped_, true)) return;
  std::vector<Waiter*> waiters;
  for (Queue<Waiter>& bucket : buckets_) {
    while (!bucket.empty()) waiters.push_back(bucket.Pop());
  }
  std::sort(waiters.begin(), waiters.end(),
            [](Waiter* a, Waiter* b) { return a->ticket < b->ticket; });
  for (Waiter* waiter : waiters) {
    waiter->wake = reason;
    ready_.Push(waiter->fiber);
  }
  waiting_ = 0;
  for (ForkState* fork : std::exchange(starting_, {})) {
    fork->count = fork->started;
    if (fork->finished == fork->count) ready_.Push(fork->parent);
  }
}

// Null if there is no member to start, or no stack for it.
Scheduler::MemberFiber* Scheduler::StartMember() {
  if (starting_.empty()) return nullptr;
  MemberFiber* fiber;
  if (!idle_.empty()) {
    fiber = idle_.back();
    idle_.pop_back();
  } else if (!(fiber = FiberPool::Get().Take())) {
    out_of_stacks_ = true;
    Stop();
    return nullptr;
  }
  ForkState* fork = starting_.back();
  fiber->scheduler = this;
  fiber->fork = fork;
  fiber->index = fork->started++;
  if (fork->started == fork->count) starting_.pop_back();
  return fiber;
}

Scheduler::MemberFiber* Scheduler::PickNext() {
  if (ready_.empty()) {
    if (MemberFiber* started = StartMember()) return started;
  }
  if (ready_.empty()) WakeIdle();
  if (ready_.empty()) {
    // A cell may have been raised by a plain store.
    for (Queue<Waiter>& bucket : buckets_) WakeSatisfied(bucket);
  }
  if (ready_.empty()) StopWith(Wake::kDeadlocked);
  return ready_.Pop();
}

void Scheduler::Resume(MemberFiber* next) {
  if (next == running_) return;
  // Any other fiber may come back under another scheduler.
  const bool is_root = running_ == &root_;
  std::exchange(running_, next)->SwitchTo(*next);
  while (is_root && for_root_) {
    (*std::exchange(for_root_, nullptr))();
    root_.SwitchTo(*running_);
  }
}

void Scheduler::OnThreadStack(const std::function<void()>& work) {
  if (running_ == &root_) return work();
  for_root_ = &work;
  running_->SwitchTo(root_);
}

}  // namespace smalti::runtime
