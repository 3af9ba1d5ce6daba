// Spreads shardings from the pinned values to all others, forward and backward.

#ifndef SMALTI_XLA_SPMD_PLANNER_PROPAGATION_H_
#define SMALTI_XLA_SPMD_PLANNER_PROPAGATION_H_

#include <vector>

#include "xla_spmd/planner/program.h"

namespace smalti::spmd {

// Returns a sharding for each value. A sharding only ever gains axes, so each
// op is visited a bounded number of times.
std::vector<Sharding> Propagate(const Program& program);

}  // namespace smalti::spmd

#endif  // SMALTI_XLA_SPMD_PLANNER_PROPAGATION_H_
