// The partitioner's view of a program: values, and ops known only by their
// factors.
//
// A factor is an index of the op, as in an einsum. The rule of a matrix product
// is (i, k), (k, j) -> (i, j), where k is marked as a sum. To shard an op is to
// give mesh axes to its factors; the dimensions follow.
//
//   pass-through       the factor is in operands and results
//   reduction          it is in operands only, and has a `reduction`
//   permutation        a dimension has an offset, halo, segments or is reversed
//   needs replication  the dimension has no factor

#ifndef SMALTI_XLA_SPMD_PLANNER_PROGRAM_H_
#define SMALTI_XLA_SPMD_PLANNER_PROGRAM_H_

#include <algorithm>
#include <cstdint>
#include <vector>

#include "xla_spmd/planner/exchange.h"
#include "xla_spmd/planner/sharding.h"

namespace smalti::spmd {

inline constexpr int kNone = -1;

// How the shards' partial results combine. With kPick one shard holds each
// element, and the others hold zero bits.
enum class Reduction {
  kNone,
  kSum,
  kProduct,
  kMax,
  kMin,
  kAnd,
  kOr,
  kXor,
  kPick
};

// What padding holds, or must hold.
enum class Fill { kAny, kZero, kOne, kLowest, kHighest, kAllBits };

// What an op does to padding that all its operands agree on.
enum class Padding { kScrambles, kKeepsZero, kKeeps };

// Propagation settles every op of one priority before any of the next, so the
// ops that say the most about their neighbours go first.
enum class Priority { kPassThrough, kContraction, kBroadcast };

struct Factor {
  int64_t size = 0;
  Reduction reduction = Reduction::kNone;
};

// One dimension of an operand or result. If each shard has c steps of the
// factor, shard i sees the elements from `i * c * scale + offset`, and
// `c * scale + halo` of them. Results use `factor`, `scale` and `lends` only.
struct Dim {
  int factor = kNone;
  int64_t scale = 1;
  int64_t offset = 0;
  int64_t halo = 0;
  // Shard i sees the i-th interval from the end.
  bool reversed = false;
  // If any, the op sees these parts of the dimension, rearranged.
  std::vector<Segment> segments;
  // What the op must see outside the array.
  Fill fill = Fill::kAny;
  // The op needs this dimension whole. Its axes go to the factor, and so to
  // another dimension, instead of being gathered.
  bool lends = false;
};

struct Rule {
  std::vector<Factor> factors;
  // The operands, then the results.
  std::vector<std::vector<Dim>> tensors;
  Priority priority = Priority::kPassThrough;
  Padding padding = Padding::kScrambles;
};

struct Value {
  Shape shape;
  int64_t itemsize = 0;
};

struct Op {
  int rule = kNone;
  // The operands, then the results.
  std::vector<int> values;
  int num_operands = 0;
  // The op that opens the loop or branch that holds this one.
  int parent = kNone;
  // A position in `values`. If set, that value's sharding is the op's, whatever
  // it costs: this is how arguments, results, constraints and the edges of
  // control flow are stated.
  int anchor = kNone;
};

// Fixes one dimension of a value.
struct Pin {
  int value;
  int dim;
  Axes axes;
};

// `value` shares the sharding of the earlier `leader`, as the two ends of a
// loop's carry do.
struct Tie {
  int value;
  int leader;
};

struct Program {
  Mesh mesh;
  std::vector<Rule> rules;
  std::vector<Value> values;
  // In the order in which they run.
  std::vector<Op> ops;
  std::vector<Pin> pins;
  std::vector<Tie> ties;
};

// The axes that a tensor's sharding gives to each factor of its op.
inline std::vector<Axes> FactorAxes(const Rule& rule, int tensor,
                                    const Sharding& sharding) {
  std::vector<Axes> axes(rule.factors.size());
  for (size_t d = 0; d < sharding.size(); ++d) {
    const int f = rule.tensors[tensor][d].factor;
    if (f == kNone) continue;
    axes[f].insert(axes[f].end(), sharding[d].begin(), sharding[d].end());
  }
  return axes;
}

// The sharding of a tensor whose op's factors have `axes`.
inline Sharding TensorSharding(const Rule& rule, int tensor,
                               const std::vector<Axes>& axes) {
  Sharding sharding(rule.tensors[tensor].size());
  for (size_t d = 0; d < sharding.size(); ++d) {
    const Dim& dim = rule.tensors[tensor][d];
    if (dim.factor != kNone && !dim.lends) sharding[d] = axes[dim.factor];
  }
  return sharding;
}

// The axes over which an op's results are partial.
struct Partial {
  Axes axes;
  Reduction reduction = Reduction::kNone;
};

inline Partial PartialOf(const Rule& rule, const std::vector<Axes>& axes) {
  Partial partial;
  for (size_t f = 0; f < axes.size(); ++f) {
    if (rule.factors[f].reduction == Reduction::kNone || axes[f].empty()) {
      continue;
    }
    partial.axes.insert(partial.axes.end(), axes[f].begin(), axes[f].end());
    partial.reduction = rule.factors[f].reduction;
  }
  std::sort(partial.axes.begin(), partial.axes.end());
  return partial;
}

}  // namespace smalti::spmd

#endif  // SMALTI_XLA_SPMD_PLANNER_PROGRAM_H_
