// Schedules that can be worked out by hand. The Python tests cover arithmetic.

#include "pallas/profile/machine.h"

#include <stdexcept>

#include "gtest/gtest.h"

namespace smalti::profile {
namespace {

// Registers 0 to 3 hold their own numbers, and the rest are variables.
constexpr int32_t kX = 4, kY = 5;

Program Make(std::vector<Instruction> code, std::vector<Cost> costs) {
  code.push_back({Opcode::kExit});
  return {code, {0, 1, 2, 3, kUnknown, kUnknown}, {0}, costs, 2, 1};
}

Machine Finished(const Program& program) {
  Machine machine(program, 100);
  EXPECT_TRUE(machine.Advance(1000));
  return machine;
}

TEST(Machine, TasksQueueForAUnitButTheirLatenciesOverlap) {
  const Machine machine = Finished(Make({{Opcode::kStart, kX, 2, 0, 0},
                                         {Opcode::kStart, kY, 3, 0, 0},
                                         {Opcode::kUntil, 0, kY, 0, 0}},
                                        {{0, 100, {{0, 1, 10}}}}));
  EXPECT_EQ(machine.time(), 21 + 31 + 100);
  EXPECT_EQ(machine.tasks()[0].quantity, 5);
  EXPECT_EQ(machine.sites()[0].time, 152);
}

TEST(Machine, AgentsShareAUnitOnlyIfTheyNameTheSameOne) {
  for (const int32_t instance : {0, kX}) {
    const Machine machine = Finished(Make({{Opcode::kFork, kX, 2, 0, 3},
                                           {Opcode::kRun, 0, 1, instance, 0},
                                           {Opcode::kExit}},
                                          {{0, 0, {{0, 0, 10}}}}));
    EXPECT_EQ(machine.time(), instance == kX ? 10 : 20);
  }
}

TEST(Machine, AWaitEndsWhenTheLastSignalArrives) {
  // Member i works for 10 i, signals, and waits for all three.
  const Machine machine = Finished(Make({{Opcode::kFork, kX, 3, 0, 5},
                                         {Opcode::kRun, 0, kX, 0, 0},
                                         {Opcode::kSignal, 0, 0, 1},
                                         {Opcode::kWait, 0, 0, 3, 0},
                                         {Opcode::kExit}},
                                        {{10}}));
  EXPECT_EQ(machine.time(), 20);
  EXPECT_EQ(machine.sites()[0].time, 20 + 10);
  EXPECT_EQ(machine.sites()[0].quantity, 0);
}

TEST(Machine, AWaitThatNothingEndsIsCountedAndPassed) {
  const Machine machine = Finished(
      Make({{Opcode::kWait, 1, 0, 1, 0}, {Opcode::kRun, 0, 1, 0, 0}}, {{7}}));
  EXPECT_EQ(machine.sites()[0].quantity, 1);
  EXPECT_EQ(machine.time(), 7);
}

TEST(Machine, AnEndlessLoopHandsControlBack) {
  Machine machine(Make({{Opcode::kRun, 0, 1, 0, 0}, {Opcode::kJump}}, {{1}}),
                  0);
  EXPECT_FALSE(machine.Advance(5));
  EXPECT_FALSE(machine.Advance(5));
  EXPECT_EQ(machine.time(), 10);
}

TEST(Machine, RefusesWhatTheProgramLacks) {
  for (const Instruction bad :
       {Instruction{Opcode::kMove, 6}, Instruction{Opcode::kJump, 0, 0, 0, 2},
        Instruction{Opcode::kRun}}) {
    EXPECT_THROW(Machine(Make({bad}, {}), 0), std::invalid_argument);
  }
}

}  // namespace
}  // namespace smalti::profile
