// The memory that a plan needs on each device.

#ifndef SMALTI_XLA_SPMD_PLANNER_MEMORY_H_
#define SMALTI_XLA_SPMD_PLANNER_MEMORY_H_

#include <cstdint>
#include <vector>

#include "xla_spmd/planner/planner.h"

namespace smalti::spmd {

// The most bytes that are live at once if the ops run in order and nothing is
// fused. The buffers in `kept`, arguments and results, are never freed.
int64_t PeakBytes(const Program& program, const Plan& plan,
                  const std::vector<int>& kept);

}  // namespace smalti::spmd

#endif  // SMALTI_XLA_SPMD_PLANNER_MEMORY_H_
