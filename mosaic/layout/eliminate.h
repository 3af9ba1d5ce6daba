// Exact minimisation by eliminating one variable at a time.

#ifndef SMALTI_MOSAIC_LAYOUT_ELIMINATE_H_
#define SMALTI_MOSAIC_LAYOUT_ELIMINATE_H_

#include <vector>

#include "mosaic/layout/network.h"

namespace smalti::layout {

// The choices that each variable may take.
using Choices = std::vector<std::vector<int>>;

struct EliminationPlan {
  std::vector<int> order;
  // Variables held at their present choice because the tables would otherwise
  // be too large. With none, the plan finds the true minimum.
  std::vector<int> held;
};

// Where it must hold a variable, it prefers one with the least `times_held`.
EliminationPlan PlanElimination(const Network& network, const Choices& choices,
                                const std::vector<int>& times_held);

// Sets the variables of `order` to their best choices, given all the others.
void Eliminate(const Network& network, const Choices& choices,
               const std::vector<int>& order, Assignment& assignment);

}  // namespace smalti::layout

#endif  // SMALTI_MOSAIC_LAYOUT_ELIMINATE_H_
