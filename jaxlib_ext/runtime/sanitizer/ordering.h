// What happens before what, among the members and copies of one worker.
//
// Each member is an actor with a vector clock. A copy has no clock: it is over,
// for an actor, once that actor comes after a wait that covered it. A wait
// covers a semaphore's signals in the order in which they were issued.

#ifndef JAXLIB_EXT_RUNTIME_SANITIZER_ORDERING_H_
#define JAXLIB_EXT_RUNTIME_SANITIZER_ORDERING_H_

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "jaxlib_ext/runtime/sanitizer/site.h"

namespace smalti::runtime::sanitizer {

using Actor = int32_t;
using Clock = std::vector<int64_t>;  // By actor. Missing entries are zero.

struct Epoch {
  Actor actor;
  int64_t time;
};

// The waits that saw a copy's source read, and its destination written.
struct Copy {
  std::vector<Epoch> read;
  std::vector<Epoch> written;
  int64_t queue = 0;  // The cell of its queue, if it is in one.
  int64_t place = 0;  // In that queue, from 1.
};

struct Signal {
  int64_t amount;
  Site site;
  bool must_be_consumed = false;
  std::shared_ptr<Copy> copy = nullptr;
  bool written = false;  // Which event of `copy` it stands for.
};

class Ordering {
 public:
  // A new actor, which comes after `parent` if it has one.
  Actor Start(std::optional<Actor> parent);

  // Puts `parent` after `members`, whose numbers may then be used again.
  void Join(Actor parent, const std::vector<Actor>& members);

  int64_t live_actors() const { return clocks_.size() - retired_.size(); }

  Epoch Now(Actor actor) const { return {actor, clocks_[actor][actor]}; }
  bool IsAfter(Actor actor, Epoch epoch) const;
  bool IsAfterAny(Actor actor, const std::vector<Epoch>& epochs) const;

  // Puts `actor` after all that did so with `meeting` earlier.
  void PassThrough(Actor actor, Clock& meeting);

  void Send(Actor actor, int64_t cell, Signal signal);

  // For a wait that has ended.
  void Receive(Actor actor, int64_t cell, int64_t at_least, int64_t decrement);

  // For a barrier whose phases end at each multiple of `period`, just after a
  // signal. If that ended a phase, and no arrival of the phase comes after a
  // wait for the one before, gives the arrival that ended the one before.
  const Site* MissedPhase(int64_t cell, int64_t period) const;

  // A queue is a semaphore that each of its copies signals, and nothing
  // consumes. To have waited for one of them is to have waited for all before.
  void Enqueue(Actor actor, const std::shared_ptr<Copy>& copy);
  void Drain(Actor actor, int64_t queue, int64_t left_in_flight);

  // For cells in [begin, end) that start over from zero.
  void Reset(int64_t begin, int64_t end);

  // A report of a semaphore that holds signals which had to be consumed.
  std::optional<std::string> Leftover() const;

 private:
  struct Pending {
    Signal signal;
    int64_t end;  // The sum of the amounts up to and including this one.
    Clock clock;
  };
  struct Semaphore {
    int64_t signalled = 0;
    int64_t consumed = 0;
    std::deque<Pending> pending;
    Clock past;                     // Of the signals no longer pending.
    std::map<Actor, int64_t> seen;  // The sum that each has waited for.
    int64_t greatest_awaited = 0;
    std::vector<Epoch> greatest_waits;  // Those that waited for that sum.
  };

  std::vector<Clock> clocks_;
  std::vector<Actor> retired_;
  std::map<int64_t, Semaphore> semaphores_;  // By address.
};

}  // namespace smalti::runtime::sanitizer

#endif  // JAXLIB_EXT_RUNTIME_SANITIZER_ORDERING_H_
