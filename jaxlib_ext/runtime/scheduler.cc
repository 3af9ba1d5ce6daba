#include "jaxlib_ext/runtime/scheduler.h"

#include <algorithm>
#include <mutex>
#include <utility>

namespace smalti::runtime {

struct Scheduler::Team {
  const std::function<void(int64_t)>& member;
  Strand* parent;
  int64_t count;
  int64_t started = 0;
  int64_t finished = 0;
};

struct Scheduler::Waiter {
  Strand* strand;
  int64_t* cell;
  int64_t at_least;
  int64_t decrement;
  int64_t ticket;
  Wake wake = Wake::kAcquired;
  Waiter* next = nullptr;
};

// Idle strands, shared by all schedulers, so that a fork maps no pages.
class Scheduler::StrandPool {
 public:
  static StrandPool& Get() {
    static StrandPool& pool = *new StrandPool;
    return pool;
  }

  Strand* Take() {
    if (std::lock_guard lock(mutex_); !strands_.empty()) {
      Strand* strand = strands_.back();
      strands_.pop_back();
      return strand;
    }
    auto strand = std::make_unique<Strand>();
    return strand->Allocate(&RunMembers) ? strand.release() : nullptr;
  }

  void Give(const std::vector<Strand*>& strands) {
    std::lock_guard lock(mutex_);
    for (Strand* strand : strands) {
      if (strands_.size() < kMaxPooled) {
        strands_.push_back(strand);
      } else {
        delete strand;
      }
    }
  }

 private:
  static constexpr size_t kMaxPooled = 4096;

  std::mutex mutex_;
  std::vector<Strand*> strands_;
};

Scheduler::~Scheduler() {
  if (!idle_.empty()) StrandPool::Get().Give(idle_);
}

void Scheduler::Fork(int64_t count,
                     const std::function<void(int64_t)>& member) {
  if (count <= 0 || stopped_) return;
  Team team{member, running_, count};
  starting_.push_back(&team);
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
  if (Strand* started = StartMember()) ready_.Push(started);
  ready_.Push(running_);
  Resume(ready_.Pop());
}

void Scheduler::RunMembers(Fiber* fiber) {
  Strand* self = static_cast<Strand*>(fiber);
  while (true) {
    Scheduler& scheduler = *self->scheduler;
    Team& team = *self->team;
    if (!scheduler.stopped_) team.member(self->index);
    if (++team.finished == team.count) scheduler.ready_.Push(team.parent);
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
    ready_.Push(waiter->strand);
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
    ready_.Push(waiter->strand);
  }
  waiting_ = 0;
  for (Team* team : std::exchange(starting_, {})) {
    team->count = team->started;
    if (team->finished == team->count) ready_.Push(team->parent);
  }
}

// Null if there is no member to start, or no stack for it.
Scheduler::Strand* Scheduler::StartMember() {
  if (starting_.empty()) return nullptr;
  Strand* strand;
  if (!idle_.empty()) {
    strand = idle_.back();
    idle_.pop_back();
  } else if (!(strand = StrandPool::Get().Take())) {
    out_of_stacks_ = true;
    Stop();
    return nullptr;
  }
  Team* team = starting_.back();
  strand->scheduler = this;
  strand->team = team;
  strand->index = team->started++;
  if (team->started == team->count) starting_.pop_back();
  return strand;
}

Scheduler::Strand* Scheduler::PickNext() {
  if (ready_.empty()) {
    if (Strand* started = StartMember()) return started;
  }
  if (ready_.empty()) {
    // A cell may have been raised by a plain store.
    for (Queue<Waiter>& bucket : buckets_) WakeSatisfied(bucket);
  }
  if (ready_.empty()) StopWith(Wake::kDeadlocked);
  return ready_.Pop();
}

void Scheduler::Resume(Strand* next) {
  if (next != running_) std::exchange(running_, next)->SwitchTo(*next);
}

}  // namespace smalti::runtime
