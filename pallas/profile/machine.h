// Runs a kernel's skeleton in simulated time.
//
// A skeleton is integer code for one or more agents: cores, or warpgroups. Each
// has registers and a clock, and all share memory and units. In place of
// arithmetic on tiles an agent runs tasks, which take time and do nothing else.
// Whatever agents share is touched in the order of their clocks.

#ifndef PALLAS_PROFILE_MACHINE_H_
#define PALLAS_PROFILE_MACHINE_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <queue>
#include <vector>

namespace smalti::profile {

// A value that follows from data which the skeleton does not have. It spreads
// through arithmetic as NaN does, until kGuess replaces it.
inline constexpr int64_t kUnknown = std::numeric_limits<int64_t>::min();

// Operands are registers, except those in capitals. Times are in picoseconds.
#define SMALTI_OPCODES(X)                                                     \
  X(Move) /* d = a */                                                         \
  X(Add)  /* d = a + b, and likewise down to Le */                            \
  X(Sub)                                                                      \
  X(Mul)                                                                      \
  X(Div)                                                                      \
  X(Rem)                                                                      \
  X(Min)                                                                      \
  X(Max)                                                                      \
  X(And)                                                                      \
  X(Or)                                                                       \
  X(Either) /* Or of booleans: true even if one is unknown */                 \
  X(Xor)                                                                      \
  X(Shl)                                                                      \
  X(Shr)                                                                      \
  X(Eq)                                                                       \
  X(Ne)                                                                       \
  X(Lt)                                                                       \
  X(Le)                                                                       \
  X(Extend)     /* d = the low b bits of a, with their sign */                \
  X(Select)     /* d = a ? b : c */                                           \
  X(Guess)      /* d = a if it is known, or else b, counted for the SITE c */ \
  X(Address)    /* d = a + b if 0 <= b < c, or else unknown */                \
  X(Load)       /* d = memory[a] */                                           \
  X(Store)      /* memory[a] = b */                                           \
  X(Jump)       /* to the LABEL c */                                          \
  X(JumpUnless) /* to the LABEL c if a is zero */                             \
  X(Now)        /* d = the agent's clock */                                   \
  X(Run)        /* a of the TASK c, on the units b places further on */       \
  X(Start)      /* as Run, in the background: d = when it ends */             \
  X(Until)      /* stalls at the SITE c until the time a */                   \
  X(Signal)     /* adds b to memory[a] at the time d, or now if later */      \
  X(Wait)       /* stalls at the SITE c until memory[a] >= b, and takes d */  \
  X(Yield)      /* lets all that is due happen first */                       \
  X(Mute)       /* if a: it and its children leave no more events */          \
  X(Fork)       /* a agents go on, with indices in d; it joins at LABEL c */  \
  X(Exit)

enum class Opcode : int32_t {
#define X(name) k##name,
  SMALTI_OPCODES(X)
#undef X
};

struct Instruction {
  Opcode opcode;
  int32_t d, a, b, c;
};

// A task takes a unit for `fixed + each * quantity`, after those that asked
// for it before.
struct Hold {
  int32_t unit;
  double fixed, each;
};

// A task ends `latency` after its holds have, and after `each * quantity`.
struct Cost {
  double each = 0, latency = 0;
  std::vector<Hold> holds;
};

// Of a task or a site, over all agents.
struct Tally {
  int64_t count = 0;
  double quantity = 0;  // For a wait: how often it could never have ended.
  double time = 0;      // From when it was asked for.
};

// A task, or for a negative `what` a stall at the site `~what`.
struct Event {
  int32_t agent, what;
  int64_t start, end, quantity;
};

// An agent is member `index` of a fork that `parent` made, and began at `pc`.
struct Origin {
  int32_t parent = -1, pc = 0, index = 0;
};

struct Program {
  std::vector<Instruction> code;
  std::vector<int64_t> registers, memory;
  std::vector<Cost> costs;
  int32_t units = 0, sites = 0;
};

class Machine {
 public:
  // Keeps the first `max_events` events. Throws std::invalid_argument if an
  // instruction names something that `program` does not have.
  Machine(Program program, std::size_t max_events);

  // Goes on for about `jumps` jumps, and returns whether all agents have ended.
  bool Advance(int64_t jumps);

  int64_t time() const { return time_; }
  const std::vector<Tally>& tasks() const { return tasks_; }
  const std::vector<Tally>& sites() const { return sites_; }
  const std::vector<Event>& events() const { return events_; }
  std::vector<Origin> origins() const;

 private:
  static constexpr int32_t kNone = -1;

  struct Agent {
    std::vector<int64_t> registers;
    int64_t clock = 0;
    int32_t pc = 0;
    Origin origin;
    int32_t running_children = 0;
    std::vector<int32_t> children;  // Kept from one fork to the next.
    int64_t awaited = kUnknown;     // The cell that it is blocked on.
    int32_t next_waiter = kNone;
    bool muted = false;
    bool forced = false;  // Its wait is to end whatever the cell holds.
    int64_t blocked_since = kUnknown;
  };

  // An agent that may go on, or else a signal that arrives.
  struct Due {
    int64_t time, order;
    int32_t agent;
    int64_t cell, amount;

    bool operator>(const Due& other) const {
      return time != other.time ? time > other.time : order > other.order;
    }
  };

  void Validate() const;
  void Execute(int32_t id, int64_t& jumps);
  bool IsEarliest(int32_t id);
  void Schedule(int32_t id, int64_t time);
  void Deliver(int64_t cell, int64_t amount, int64_t time);
  void Wake(int64_t cell, int64_t time);
  bool Wait(int32_t id, const Instruction& wait);
  bool BreakDeadlock();
  int64_t Perform(int32_t id, int32_t task, int64_t quantity, int64_t offset);
  void Stall(int32_t id, int32_t site, int64_t from, int64_t to);
  void Fork(int32_t id, const Instruction& fork);
  void Exit(int32_t id);
  bool IsCell(int64_t address) const {
    return static_cast<uint64_t>(address) < program_.memory.size();
  }

  Program program_;
  std::size_t max_events_;
  std::deque<Agent> agents_;
  std::priority_queue<Due, std::vector<Due>, std::greater<>> due_;
  std::vector<int32_t> first_waiter_;  // By cell.
  std::vector<int64_t> free_at_;       // By unit.
  std::vector<Tally> tasks_, sites_;
  std::vector<Event> events_;
  int64_t time_ = 0, order_ = 0;
};

}  // namespace smalti::profile

#endif  // PALLAS_PROFILE_MACHINE_H_
