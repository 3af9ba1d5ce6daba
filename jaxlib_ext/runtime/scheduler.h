// Runs the members of nested forks on one thread, and their semaphores.
//
// The order is deterministic: members that can resume go first, oldest first;
// then the next member of the newest fork starts. So members that never wait
// for each other run one after another, on one stack. Since nothing outside the
// thread can signal, a deadlock is exactly the case where neither is possible.

#ifndef JAXLIB_EXT_RUNTIME_SCHEDULER_H_
#define JAXLIB_EXT_RUNTIME_SCHEDULER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "jaxlib_ext/runtime/fiber.h"

namespace smalti::runtime {

// A first-in first-out list of nodes that are linked by their `next`.
template <typename Node>
class Queue {
 public:
  bool empty() const { return !head_; }
  void Push(Node* node) {
    node->next = nullptr;
    (head_ ? tail_->next : head_) = node;
    tail_ = node;
  }
  Node* Pop() {
    Node* node = head_;
    head_ = node->next;
    return node;
  }

 private:
  Node* head_ = nullptr;
  Node* tail_ = nullptr;
};

class Scheduler {
 public:
  enum class Wake { kAcquired, kStopped, kDeadlocked };

  Scheduler() = default;
  ~Scheduler();

  // Runs member(0) to member(count - 1), and returns when all are done.
  void Fork(int64_t count, const std::function<void(int64_t)>& member);

  void Signal(int64_t* cell, int64_t amount) {
    *cell += amount;
    if (waiting_) WakeSatisfied(Bucket(cell));
  }

  // Suspends the caller until `*cell >= at_least`, which does not hold yet,
  // and subtracts `decrement`.
  Wake Wait(int64_t* cell, int64_t at_least, int64_t decrement);

  // Lets another member run, if any can.
  void Yield();

  // Suspends the caller until no other member can run. All that have called it
  // by then go on, in the order in which they did.
  void YieldUntilIdle();

  // Runs `work` on the thread's own stack: a fiber's is too small for Python.
  void OnThreadStack(const std::function<void()>& work);

  // Ends every wait, now and later, and starts no more members.
  void Stop() { StopWith(Wake::kStopped); }

  bool stopped() const { return stopped_; }

  // Whether it stopped because the system had no memory for a stack.
  bool out_of_stacks() const { return out_of_stacks_; }

 private:
  struct ForkState;
  struct Waiter;
  class FiberPool;

  // It runs one member after another.
  struct MemberFiber : Fiber {
    MemberFiber* next = nullptr;
    Scheduler* scheduler = nullptr;
    ForkState* fork = nullptr;
    int64_t index = 0;
  };

  static void RunMembers(Fiber* base);
  static constexpr size_t kBuckets = 256;

  Queue<Waiter>& Bucket(const int64_t* cell) {
    const uint64_t hash =
        reinterpret_cast<uintptr_t>(cell) * 0x9e3779b97f4a7c15;
    return buckets_[(hash >> 32) % kBuckets];
  }
  void WakeSatisfied(Queue<Waiter>& bucket);
  void WakeIdle();
  void StopWith(Wake reason);
  MemberFiber* StartMember();
  MemberFiber* PickNext();
  void Resume(MemberFiber* next);

  MemberFiber root_;
  MemberFiber* running_ = &root_;
  Queue<MemberFiber> ready_;
  Queue<MemberFiber> until_idle_;
  int64_t yields_ = 0;                // Since `until_idle_` last grew.
  std::vector<ForkState*> starting_;  // The forks with members yet to start.
  std::vector<MemberFiber*> idle_;
  std::vector<Queue<Waiter>> buckets_;  // By cell; sized at the first wait.
  const std::function<void()>* for_root_ = nullptr;  // See OnThreadStack.
  int64_t waiting_ = 0;
  int64_t tickets_ = 0;
  bool stopped_ = false;
  bool out_of_stacks_ = false;
};

}  // namespace smalti::runtime

#endif  // JAXLIB_EXT_RUNTIME_SCHEDULER_H_
