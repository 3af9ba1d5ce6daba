// Finds the collectives that take an array from one sharding to another in the
// fewest bytes.

#ifndef SMALTI_XLA_SPMD_PLANNER_RESHARD_H_
#define SMALTI_XLA_SPMD_PLANNER_RESHARD_H_

#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "xla_spmd/planner/program.h"
#include "xla_spmd/planner/sharding.h"

namespace smalti::spmd {

enum class StepKind {
  kExchange,       // Windows of `dim`. Among moves: a slice, which is local.
  kPermute,        // Whole shards change devices.
  kAllToAll,       // `axes` leave `dim` for `to_dim`.
  kReduceScatter,  // Partial results are summed, and `axes` join `dim`.
  kAllReduce,      // Partial results are combined.
  kAllGather,      // `axes` leave `dim`.
  kBroadcast,      // `axes` leave `dim`, which the first shard holds whole.
  kMask,           // The padding of `dim` is filled.
};

struct Move {
  StepKind kind;
  Axes axes;
  int dim = kNone;
  int to_dim = kNone;
  Sharding result;
};

struct Route {
  std::vector<Move> moves;
  // Elements that each device receives, with a little more for each move.
  double cost = 0;
};

class Router {
 public:
  explicit Router(Mesh mesh) : mesh_(std::move(mesh)) {}

  // The reference lasts as long as the router.
  const Route& Find(const Shape& shape, const Sharding& from,
                    const Sharding& to, const Partial& partial = {});

 private:
  Mesh mesh_;
  std::map<std::tuple<Shape, Sharding, Sharding, Axes, Reduction>, Route>
      known_;
};

// The axes on which two shardings differ, in mesh order.
Axes PermutedAxes(const Sharding& from, const Sharding& to);

// For a kPermute: (sender, receiver), numbered over `PermutedAxes`.
std::vector<std::pair<int64_t, int64_t>> PermutePairs(const Mesh& mesh,
                                                      const Sharding& from,
                                                      const Sharding& to);

}  // namespace smalti::spmd

#endif  // SMALTI_XLA_SPMD_PLANNER_RESHARD_H_
