// The plan: what each device holds, and the steps that bring each op its
// operands.

#ifndef SMALTI_XLA_SPMD_PLANNER_PLANNER_H_
#define SMALTI_XLA_SPMD_PLANNER_PLANNER_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "xla_spmd/planner/assignment.h"
#include "xla_spmd/planner/exchange.h"
#include "xla_spmd/planner/program.h"
#include "xla_spmd/planner/reshard.h"

namespace smalti::spmd {

// One form of a value on the devices. Along a dimension, shard i holds
// `shape[d]` elements from `i * shape[d]` on, unless it is a window.
struct Buffer {
  int value = kNone;
  Sharding sharding;
  Shape shape;
  // What each dimension holds outside the array.
  std::vector<Fill> fills;
};

// Makes one buffer of a value from another.
struct Step {
  StepKind kind = StepKind::kExchange;
  int source = kNone;
  int target = kNone;
  // The op that it serves.
  int op = kNone;
  // It runs just before this op: later than `op` if it finishes a result, and
  // earlier if it is hoisted out of a loop.
  int before = kNone;
  Axes axes;
  int dim = kNone;
  int to_dim = kNone;
  Reduction reduction = Reduction::kNone;
  std::shared_ptr<Exchange> exchange;
  // For a kMask: shard i starts at element `i * stride + offset`.
  Fill fill = Fill::kAny;
  int64_t stride = 0;
  int64_t offset = 0;
};

struct PlannedOp {
  Assignment axes;
  // The operands, then the results.
  std::vector<int> buffers;
};

struct Plan {
  std::vector<Sharding> shardings;
  std::vector<Sharding> inherited;  // See `Assign`.
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  std::vector<PlannedOp> ops;
};

Plan MakePlan(const Program& program);

}  // namespace smalti::spmd

#endif  // SMALTI_XLA_SPMD_PLANNER_PLANNER_H_
