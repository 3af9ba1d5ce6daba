// A worklist over ops: each visit shares axes among the dimensions that have a
// factor in common.

#include "xla_spmd/planner/propagation.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

namespace smalti::spmd {
namespace {

class Propagator {
 public:
  explicit Propagator(const Program& program)
      : program_(program),
        leader_(program.values.size()),
        ops_of_(program.values.size()) {
    std::iota(leader_.begin(), leader_.end(), 0);
    for (const Tie& tie : program.ties) {
      leader_[tie.value] = leader_[tie.leader];
    }
    for (const Value& value : program.values) {
      shardings_.emplace_back(value.shape.size());
      pinned_.emplace_back(value.shape.size());
    }
    for (size_t op = 0; op < program.ops.size(); ++op) {
      for (int v : program.ops[op].values) ops_of_[leader_[v]].push_back(op);
    }
    for (const Pin& pin : program.pins) {
      const int v = leader_[pin.value];
      shardings_[v][pin.dim] = pin.axes;
      pinned_[v][pin.dim] = true;
      if (!pin.axes.empty()) Wake(v);
    }
  }

  std::vector<Sharding> Run() && {
    while (!pending_.empty()) {
      const int op = pending_.begin()->second;
      pending_.erase(pending_.begin());
      Visit(program_.ops[op]);
    }
    for (const Tie& tie : program_.ties) {
      shardings_[tie.value] = shardings_[leader_[tie.value]];
    }
    return std::move(shardings_);
  }

 private:
  void Wake(int value) {
    for (int op : ops_of_[value]) {
      pending_.emplace(program_.rules[program_.ops[op].rule].priority, op);
    }
  }

  void Visit(const Op& op) {
    const Rule& rule = program_.rules[op.rule];
    if (rule.factors.empty()) return;

    // In a conflict the largest tensor wins, as it is the dearest to move.
    std::vector<int> tensors(op.values.size());
    std::iota(tensors.begin(), tensors.end(), 0);
    std::stable_sort(tensors.begin(), tensors.end(), [&](int a, int b) {
      return NumElements(program_.values[op.values[a]].shape) >
             NumElements(program_.values[op.values[b]].shape);
    });
    std::vector<Axes> axes(rule.factors.size());
    std::vector<int> factors;
    for (int t : tensors) {
      const std::vector<Axes> offered =
          FactorAxes(rule, t, shardings_[leader_[op.values[t]]]);
      for (size_t f = 0; f < axes.size(); ++f) {
        if (offered[f].empty() || !IsPrefix(axes[f], offered[f])) continue;
        if (axes[f].empty()) factors.push_back(f);
        axes[f] = offered[f];
      }
    }

    for (int t : tensors) {
      const int v = leader_[op.values[t]];
      AxisSet used = SetOf(shardings_[v]);
      bool grew = false;
      for (int f : factors) {
        for (size_t d = 0; d < shardings_[v].size(); ++d) {
          const Dim& dim = rule.tensors[t][d];
          if (dim.factor != f || dim.lends || pinned_[v][d]) continue;
          // One row cut from a sharded array is wanted everywhere, if at all.
          if (program_.values[v].shape[d] == 1 && !AllOnes(op, f)) continue;
          grew |= Extend(shardings_[v][d], axes[f], used);
        }
      }
      if (grew) Wake(v);
    }
  }

  // Whether every dimension with this factor has one element.
  bool AllOnes(const Op& op, int factor) const {
    const Rule& rule = program_.rules[op.rule];
    for (size_t t = 0; t < op.values.size(); ++t) {
      const Shape& shape = program_.values[op.values[t]].shape;
      for (size_t d = 0; d < shape.size(); ++d) {
        if (rule.tensors[t][d].factor == factor && shape[d] != 1) return false;
      }
    }
    return true;
  }

  const Program& program_;
  std::vector<int> leader_;
  // These three are kept for leaders only.
  std::vector<std::vector<int>> ops_of_;
  std::vector<Sharding> shardings_;
  std::vector<std::vector<bool>> pinned_;
  std::set<std::pair<Priority, int>> pending_;
};

}  // namespace

std::vector<Sharding> Propagate(const Program& program) {
  return Propagator(program).Run();
}

}  // namespace smalti::spmd
