// Ops are assigned last to first, so that what all the consumers of a value
// need is known when its producer's turn comes.

#include "xla_spmd/planner/assignment.h"

#include <algorithm>
#include <set>
#include <utility>

namespace smalti::spmd {
namespace {

// The distinct ways to complete one proposal with the others. Each takes its
// turn to go second, since the first to claim an axis keeps it.
std::vector<Assignment> Merged(const std::vector<Assignment>& proposals) {
  std::vector<Assignment> candidates;
  for (const Assignment& first : proposals) {
    for (const Assignment& second : proposals) {
      Assignment axes = first;
      AxisSet used = SetOf(axes);
      const auto merge = [&](const Assignment& other) {
        for (size_t f = 0; f < axes.size(); ++f) {
          Extend(axes[f], other[f], used);
        }
      };
      merge(second);
      std::for_each(proposals.begin(), proposals.end(), merge);
      if (!std::count(candidates.begin(), candidates.end(), axes)) {
        candidates.push_back(std::move(axes));
      }
    }
  }
  return candidates;
}

class Assigner {
 public:
  Assigner(const Program& program, Router& router,
           std::vector<Sharding>& shardings)
      : program_(program),
        router_(router),
        shardings_(shardings),
        forced_(shardings.size()),
        anchored_(shardings.size()),
        kept_(shardings),
        needs_(shardings.size()) {}

  std::vector<Assignment> Run(std::vector<Sharding>& inherited) {
    for (const Op& op : program_.ops) FindForced(op);
    for (size_t v = 0; v < shardings_.size(); ++v) {
      const Sharding whole(shardings_[v].size());
      inherited.push_back(Relaxed(v, shardings_[v], whole));
    }
    std::vector<Assignment> assignments(program_.ops.size());
    for (size_t n = program_.ops.size(); n-- > 0;) {
      const Op& op = program_.ops[n];
      for (size_t t = op.num_operands; t < op.values.size(); ++t) {
        const int v = op.values[t];
        const bool agreed = op.anchor == kNone && needs_[v].size() == 1;
        shardings_[v] = agreed ? *needs_[v].begin() : kept_[v];
      }
      assignments[n] = Choose(op);
      for (int t = 0; t < op.num_operands; ++t) {
        const int v = op.values[t];
        Sharding need = TensorSharding(RuleOf(op), t, assignments[n]);
        kept_[v] = Relaxed(v, kept_[v], need);
        needs_[v].insert(std::move(need));
      }
    }
    return assignments;
  }

 private:
  const Rule& RuleOf(const Op& op) const { return program_.rules[op.rule]; }

  static std::vector<bool> FactorsOfResults(const Op& op, const Rule& rule) {
    std::vector<bool> found(rule.factors.size());
    for (size_t t = op.num_operands; t < op.values.size(); ++t) {
      for (const Dim& dim : rule.tensors[t]) {
        if (dim.factor != kNone) found[dim.factor] = true;
      }
    }
    return found;
  }

  // An axis is forced on a value if the data it comes from is split that way.
  // The value can lose any other axis at no cost in communication.
  void FindForced(const Op& op) {
    const Rule& rule = RuleOf(op);
    const std::vector<bool> passes = FactorsOfResults(op, rule);
    AxisSet forced = op.anchor == kNone ? 0 : ~AxisSet{0};
    for (int t = 0; t < op.num_operands; ++t) {
      const int v = op.values[t];
      for (size_t d = 0; d < shardings_[v].size(); ++d) {
        const int f = rule.tensors[t][d].factor;
        if (f != kNone && passes[f]) {
          forced |= SetOf(shardings_[v][d]) & forced_[v];
        }
      }
    }
    for (size_t t = op.num_operands; t < op.values.size(); ++t) {
      forced_[op.values[t]] = forced;
      anchored_[op.values[t]] = op.anchor != kNone;
    }
  }

  // `sharding` without the minor axes that are neither forced nor in `need`.
  Sharding Relaxed(int value, Sharding sharding, const Sharding& need) const {
    for (size_t d = 0; d < sharding.size(); ++d) {
      Axes& axes = sharding[d];
      const size_t shared = CommonPrefix(axes, need[d]);
      while (axes.size() > shared && !(forced_[value] & Bit(axes.back()))) {
        axes.pop_back();
      }
    }
    return sharding;
  }

  // What a tensor proposes for each factor. Whether to split work that shows in
  // the results is not for an operand to say, unless it is split already.
  Assignment Proposal(const Op& op, int t,
                      const std::vector<bool>& passes) const {
    const int v = op.values[t];
    Assignment axes = FactorAxes(RuleOf(op), t, shardings_[v]);
    if (t >= op.num_operands) return axes;
    for (size_t f = 0; f < axes.size(); ++f) {
      while (passes[f] && !axes[f].empty() &&
             !(forced_[v] & Bit(axes[f].back()))) {
        axes[f].pop_back();
      }
    }
    return axes;
  }

  Assignment Choose(const Op& op) {
    const Rule& rule = RuleOf(op);
    if (op.anchor != kNone) {
      return FactorAxes(rule, op.anchor, shardings_[op.values[op.anchor]]);
    }
    const std::vector<bool> passes = FactorsOfResults(op, rule);
    // Distinct proposals, the results' first, so that they win a tie.
    std::vector<Assignment> proposals;
    for (size_t t = op.values.size(); t-- > 0;) {
      Assignment proposal = Proposal(op, t, passes);
      if (SetOf(proposal) &&
          !std::count(proposals.begin(), proposals.end(), proposal)) {
        proposals.push_back(std::move(proposal));
      }
    }
    std::vector<Assignment> candidates = Merged(proposals);
    if (candidates.empty()) return Assignment(rule.factors.size());
    if (candidates.size() == 1) return candidates[0];
    // Following the results hands a reshard to the operands' producers, which
    // may avoid it. If they have no choice, it is better left until later.
    if (std::all_of(op.values.begin(), op.values.begin() + op.num_operands,
                    [&](int v) { return anchored_[v]; })) {
      std::reverse(candidates.begin(), candidates.end());
    }
    std::vector<double> costs;
    for (const Assignment& axes : candidates) costs.push_back(Cost(op, axes));
    return candidates[std::min_element(costs.begin(), costs.end()) -
                      costs.begin()];
  }

  double Cost(const Op& op, const Assignment& axes) {
    const Rule& rule = RuleOf(op);
    const Partial partial = PartialOf(rule, axes);
    double bytes = 0;
    for (int t = 0; t < static_cast<int>(op.values.size()); ++t) {
      const int v = op.values[t];
      const Value& value = program_.values[v];
      const Sharding local = TensorSharding(rule, t, axes);
      const Route& route =
          t < op.num_operands
              ? router_.Find(value.shape, Relaxed(v, shardings_[v], local),
                             local)
              : router_.Find(value.shape, local, shardings_[v], partial);
      bytes += route.cost * value.itemsize;
    }
    return bytes;
  }

  const Program& program_;
  Router& router_;
  std::vector<Sharding>& shardings_;
  std::vector<AxisSet> forced_;
  // Whether each value comes from an op with an anchor.
  std::vector<bool> anchored_;
  // The part of each value's sharding that its consumers so far can live with.
  std::vector<Sharding> kept_;
  std::vector<std::set<Sharding>> needs_;
};

}  // namespace

std::vector<Assignment> Assign(const Program& program, Router& router,
                               std::vector<Sharding>& shardings,
                               std::vector<Sharding>& inherited) {
  return Assigner(program, router, shardings).Run(inherited);
}

}  // namespace smalti::spmd
