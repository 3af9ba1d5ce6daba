// Chooses the mesh axes of each op's factors, once values have shardings.

#ifndef SMALTI_XLA_SPMD_PLANNER_ASSIGNMENT_H_
#define SMALTI_XLA_SPMD_PLANNER_ASSIGNMENT_H_

#include <vector>

#include "xla_spmd/planner/program.h"
#include "xla_spmd/planner/reshard.h"

namespace smalti::spmd {

// The axes of each factor of one op.
using Assignment = std::vector<Axes>;

// Where an op's tensors agree it takes all their axes. Where they do not, it
// follows the tensor that leaves the fewest bytes to move.
//
// This also corrects `shardings`. A value whose consumers all need one sharding
// gets that one. A value that is sharded only because one consumer is, and that
// another needs whole, is computed whole instead of being gathered.
//
// `inherited` gets the part of each value's sharding, before that correction,
// that it has because the data it comes from is split that way.
std::vector<Assignment> Assign(const Program& program, Router& router,
                               std::vector<Sharding>& shardings,
                               std::vector<Sharding>& inherited);

}  // namespace smalti::spmd

#endif  // SMALTI_XLA_SPMD_PLANNER_ASSIGNMENT_H_
