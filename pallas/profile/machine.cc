#include "pallas/profile/machine.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace smalti::profile {
namespace {

// A month and more. Times stop here, so that sums of them cannot overflow.
constexpr int64_t kNever = int64_t{1} << 61;

int64_t After(int64_t time, double duration) {
  const double rounded = std::clamp(duration + 0.5, 0.0, double{kNever});
  return std::min(kNever, time + static_cast<int64_t>(rounded));
}

int64_t Wrap(uint64_t x) { return static_cast<int64_t>(x); }

bool IsShift(int64_t bits) { return 0 <= bits && bits < 64; }

}  // namespace

Machine::Machine(Program program, size_t max_events)
    : program_(std::move(program)),
      max_events_(max_events),
      first_waiter_(program_.memory.size(), kNone),
      free_at_(std::max(program_.units, 0)),
      tasks_(program_.costs.size()),
      sites_(std::max(program_.sites, 0)) {
  Validate();
  agents_.emplace_back().registers = program_.registers;
  Schedule(0, 0);
}

void Machine::Validate() const {
  auto require = [](int64_t index, size_t size) {
    if (static_cast<uint64_t>(index) >= size) {
      throw std::invalid_argument("a skeleton names what it does not have");
    }
  };
  const size_t registers = program_.registers.size();
  for (const Instruction& i : program_.code) {
    require(static_cast<int>(i.opcode), static_cast<int>(Opcode::kExit) + 1);
    for (int32_t operand : {i.d, i.a, i.b}) require(operand, registers);
    switch (i.opcode) {
      case Opcode::kJump:
      case Opcode::kJumpUnless:
      case Opcode::kFork:
        require(i.c, program_.code.size());
        break;
      case Opcode::kRun:
      case Opcode::kStart:
        require(i.c, tasks_.size());
        break;
      case Opcode::kGuess:
      case Opcode::kUntil:
      case Opcode::kWait:
        require(i.c, sites_.size());
        break;
      default:
        require(i.c, registers);
    }
  }
  for (const Cost& cost : program_.costs) {
    for (const Hold& hold : cost.holds) require(hold.unit, free_at_.size());
  }
  if (program_.code.empty() || program_.code.back().opcode != Opcode::kExit) {
    throw std::invalid_argument("a skeleton must end with Exit");
  }
}

bool Machine::Advance(int64_t jumps) {
  while (jumps > 0) {
    if (due_.empty() && !BreakDeadlock()) return true;
    const Due next = due_.top();
    due_.pop();
    if (next.agent == kNone) {
      Deliver(next.cell, next.amount, next.time);
    } else {
      Agent& agent = agents_[next.agent];
      agent.clock = std::max(agent.clock, next.time);
      Execute(next.agent, jumps);
      time_ = std::max(time_, agent.clock);
    }
  }
  return false;
}

// Returns once the agent has ended, blocked, or been put back in the queue.
void Machine::Execute(int32_t id, int64_t& jumps) {
  Agent& agent = agents_[id];
  int64_t* const r = agent.registers.data();
  const Instruction* const code = program_.code.data();
  for (int32_t pc = agent.pc;;) {
    const Instruction& i = code[pc++];
    const int64_t a = r[i.a], b = r[i.b];
    auto give = [&](int64_t value) {
      r[i.d] = a == kUnknown || b == kUnknown ? kUnknown : value;
    };
    // If it is not this agent's turn, it will do the instruction again.
    auto has_turn = [&] {
      agent.pc = pc - 1;
      return IsEarliest(id);
    };
    // clang-format off
    switch (i.opcode) {
      case Opcode::kMove: r[i.d] = a; break;
      case Opcode::kAdd: give(Wrap(uint64_t(a) + uint64_t(b))); break;
      case Opcode::kSub: give(Wrap(uint64_t(a) - uint64_t(b))); break;
      case Opcode::kMul: give(Wrap(uint64_t(a) * uint64_t(b))); break;
      case Opcode::kDiv: give(b && a != kUnknown ? a / b : -1); break;
      case Opcode::kRem: give(b && a != kUnknown ? a % b : a); break;
      case Opcode::kMin: give(std::min(a, b)); break;
      case Opcode::kMax: give(std::max(a, b)); break;
      case Opcode::kAnd: if (a && b) give(a & b); else r[i.d] = 0; break;
      case Opcode::kOr: give(a | b); break;
      case Opcode::kEither: if (a == 1 || b == 1) r[i.d] = 1; else give(0); break;
      case Opcode::kXor: give(a ^ b); break;
      case Opcode::kShl: give(IsShift(b) ? Wrap(uint64_t(a) << b) : 0); break;
      case Opcode::kShr: give(a >> (IsShift(b) ? b : 63)); break;
      case Opcode::kEq: give(a == b); break;
      case Opcode::kNe: give(a != b); break;
      case Opcode::kLt: give(a < b); break;
      case Opcode::kLe: give(a <= b); break;
      // clang-format on
      case Opcode::kExtend: {
        const int spare = (64 - uint64_t(b)) & 63;
        give(Wrap(uint64_t(a) << spare) >> spare);
        break;
      }
      case Opcode::kSelect:
        r[i.d] = a == kUnknown && b != r[i.c] ? kUnknown : a ? b : r[i.c];
        break;
      case Opcode::kGuess:
        if (a == kUnknown) ++sites_[i.c].count;
        r[i.d] = a == kUnknown ? b : a;
        break;
      case Opcode::kAddress:
        give(0 <= b && b < r[i.c] ? Wrap(uint64_t(a) + b) : kUnknown);
        break;
      case Opcode::kLoad:
        r[i.d] = IsCell(a) ? program_.memory[a] : kUnknown;
        break;
      case Opcode::kStore:
        if (IsCell(a)) program_.memory[a] = b;
        break;
      case Opcode::kJump:
        pc = i.c;
        if (--jumps <= 0) {
          agent.pc = pc;
          return Schedule(id, agent.clock);
        }
        break;
      case Opcode::kJumpUnless:
        if (!a) pc = i.c;
        break;
      case Opcode::kNow:
        r[i.d] = agent.clock;
        break;
      case Opcode::kRun:
        if (!program_.costs[i.c].holds.empty() && !has_turn()) return;
        agent.clock = Perform(id, i.c, a, b);
        break;
      case Opcode::kStart:
        if (!has_turn()) return;
        r[i.d] = Perform(id, i.c, a, b);
        break;
      case Opcode::kUntil:
        Stall(id, i.c, agent.clock, std::clamp(a, agent.clock, kNever));
        agent.clock = std::clamp(a, agent.clock, kNever);
        break;
      case Opcode::kSignal:
        if (IsCell(a) && b != kUnknown) {
          const int64_t time = std::clamp(r[i.d], agent.clock, kNever);
          due_.push({time, order_++, kNone, a, b});
        }
        break;
      case Opcode::kWait:
        if (!has_turn() || !Wait(id, i)) return;
        break;
      case Opcode::kYield:
        if (!has_turn()) return;
        break;
      case Opcode::kMute:
        agent.muted |= a != 0;
        break;
      case Opcode::kFork:
        agent.pc = pc;
        return Fork(id, i);
      case Opcode::kExit:
        return Exit(id);
    }
  }
}

// Delivers the signals that have arrived. If another agent is behind this one,
// this one goes back in the queue.
bool Machine::IsEarliest(int32_t id) {
  const int64_t now = agents_[id].clock;
  while (!due_.empty() && due_.top().time <= now) {
    const Due next = due_.top();
    if (next.agent != kNone) {
      if (next.time == now) break;
      Schedule(id, now);
      return false;
    }
    due_.pop();
    Deliver(next.cell, next.amount, next.time);
  }
  return true;
}

void Machine::Schedule(int32_t id, int64_t time) {
  due_.push({time, order_++, id, 0, 0});
}

void Machine::Deliver(int64_t cell, int64_t amount, int64_t time) {
  int64_t& held = program_.memory[cell];
  held = Wrap(uint64_t(held == kUnknown ? 0 : held) + amount);
  Wake(cell, time);
}

// Each waiter looks at the cell again.
void Machine::Wake(int64_t cell, int64_t time) {
  int32_t id = std::exchange(first_waiter_[cell], kNone);
  for (; id != kNone; id = agents_[id].next_waiter) {
    agents_[id].awaited = kUnknown;
    Schedule(id, time);
  }
}

// Returns whether the wait is over. One for an unknown cell or count is.
bool Machine::Wait(int32_t id, const Instruction& wait) {
  Agent& agent = agents_[id];
  const int64_t cell = agent.registers[wait.a];
  const int64_t at_least = agent.registers[wait.b];
  const int64_t taken = agent.registers[wait.d];
  if (!IsCell(cell) || at_least == kUnknown || taken == kUnknown) return true;
  if (agent.blocked_since == kUnknown) agent.blocked_since = agent.clock;
  int64_t& held = program_.memory[cell];
  if (held >= at_least) {
    held = Wrap(uint64_t(held) - taken);
  } else if (agent.forced) {
    if (taken) held = 0;
    ++sites_[wait.c].quantity;
  } else {
    agent.awaited = cell;
    agent.next_waiter = std::exchange(first_waiter_[cell], id);
    return false;
  }
  agent.forced = false;
  Stall(id, wait.c, std::exchange(agent.blocked_since, kUnknown), agent.clock);
  return true;
}

// A guess may have skipped the signal that an agent waits for. Lets the one
// that has waited longest go on, and returns whether there was one.
bool Machine::BreakDeadlock() {
  Agent* longest = nullptr;
  for (Agent& agent : agents_) {
    if (agent.awaited != kUnknown &&
        (!longest || agent.blocked_since < longest->blocked_since)) {
      longest = &agent;
    }
  }
  if (!longest) return false;
  longest->forced = true;
  Wake(longest->awaited, longest->clock);
  return true;
}

// Returns when the task ends.
int64_t Machine::Perform(int32_t id, int32_t task, int64_t quantity,
                         int64_t offset) {
  const Cost& cost = program_.costs[task];
  const int64_t now = agents_[id].clock;
  quantity = std::max<int64_t>(quantity, 0);
  int64_t start = now, end = After(now, cost.each * quantity);
  for (const Hold& hold : cost.holds) {
    int64_t& free_at = free_at_.at(uint64_t(offset) + hold.unit);
    start = std::max(start, free_at);
    free_at = After(std::max(now, free_at), hold.fixed + hold.each * quantity);
    end = std::max(end, free_at);
  }
  end = After(end, cost.latency);
  Tally& tally = tasks_[task];
  ++tally.count;
  tally.quantity += quantity;
  tally.time += end - now;
  if (events_.size() < max_events_ && !agents_[id].muted) {
    events_.push_back({id, task, start, end, quantity});
  }
  return end;
}

void Machine::Stall(int32_t id, int32_t site, int64_t from, int64_t to) {
  if (to == from) return;
  ++sites_[site].count;
  sites_[site].time += to - from;
  if (events_.size() < max_events_ && !agents_[id].muted) {
    events_.push_back({id, ~site, from, to, 0});
  }
}

void Machine::Fork(int32_t id, const Instruction& fork) {
  Agent& parent = agents_[id];
  const int64_t count = std::max<int64_t>(parent.registers[fork.a], 0);
  while (parent.children.size() < static_cast<size_t>(count)) {
    parent.children.push_back(agents_.size());
    agents_.emplace_back();
  }
  for (int64_t index = 0; index < count; ++index) {
    Agent& child = agents_[parent.children[index]];
    child.registers = parent.registers;
    child.registers[fork.d] = index;
    child.clock = parent.clock;
    child.pc = parent.pc;
    child.muted = parent.muted;
    child.origin = {id, parent.pc, static_cast<int32_t>(index)};
    Schedule(parent.children[index], parent.clock);
  }
  parent.pc = fork.c;
  parent.running_children = count;
  if (count == 0) Schedule(id, parent.clock);
}

void Machine::Exit(int32_t id) {
  const Agent& agent = agents_[id];
  const int32_t parent_id = agent.origin.parent;
  if (parent_id == kNone) return;
  Agent& parent = agents_[parent_id];
  parent.clock = std::max(parent.clock, agent.clock);
  if (--parent.running_children == 0) Schedule(parent_id, parent.clock);
}

std::vector<Origin> Machine::origins() const {
  std::vector<Origin> found;
  for (const Agent& agent : agents_) found.push_back(agent.origin);
  return found;
}

}  // namespace smalti::profile
