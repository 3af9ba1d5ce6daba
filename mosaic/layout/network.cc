// The minimiser's driver, and its heuristic for graphs too wide to eliminate.

#include "mosaic/layout/network.h"

#include <algorithm>
#include <array>

#include "mosaic/layout/domains.h"
#include "mosaic/layout/eliminate.h"

namespace smalti::layout {
namespace {

constexpr int kMessageSweeps = 8;
constexpr int kImprovementRounds = 3;
// Satisfying the hard edges is NP-hard in general, and must not hang.
constexpr int kMaxBacktracks = 100000;

Score Evaluate(const Network& network, const Assignment& assignment) {
  Score score;
  for (int v = 0; v < network.size(); ++v) {
    score += {network.costs[v][assignment[v]], assignment[v]};
  }
  for (const Edge& edge : network.edges) {
    score.cost += edge.Cost(edge.a, assignment[edge.a], assignment[edge.b]);
  }
  return score;
}

// Sequential tree-reweighted message passing (Kolmogorov, 2006): an estimate of
// what each choice of a variable costs the graph beyond each of its edges.
class Messages {
 public:
  // Arc consistency of `choices` keeps every message finite.
  Messages(const Network& network, const Choices& choices)
      : network_(network), choices_(choices) {
    for (const Edge& edge : network.edges) {
      for (int v : {edge.a, edge.b}) {
        start_.push_back(values_.size());
        values_.resize(values_.size() + network.choices(v));
      }
    }
    for (int sweep = 0; sweep < kMessageSweeps; ++sweep) {
      for (int v = 0; v < network.size(); ++v) Send(v, true);
      for (int v = network.size() - 1; v >= 0; --v) Send(v, false);
    }
  }

  double To(int v, int e, int choice) const {
    return values_[Start(v, e) + choice];
  }

 private:
  size_t Start(int v, int e) const {
    return start_[2 * e + (v == network_.edges[e].b)];
  }

  void Send(int v, bool upwards) {
    belief_ = network_.costs[v];
    std::array<int, 2> degree = {};
    for (int e : network_.incident[v]) {
      ++degree[network_.edges[e].Other(v) > v];
      for (int choice : choices_[v]) belief_[choice] += To(v, e, choice);
    }
    const double share = 1.0 / std::max({degree[0], degree[1], 1});
    for (int e : network_.incident[v]) {
      const Edge& edge = network_.edges[e];
      const int u = edge.Other(v);
      if ((u > v) != upwards) continue;
      double* message = &values_[Start(u, e)];
      double least = kForbidden;
      for (int other : choices_[u]) {
        double best = kForbidden;
        for (int choice : choices_[v]) {
          best = std::min(best, share * belief_[choice] - To(v, e, choice) +
                                    edge.Cost(v, choice, other));
        }
        least = std::min(least, message[other] = best);
      }
      for (int other : choices_[u]) message[other] -= least;
    }
  }

  const Network& network_;
  const Choices& choices_;
  std::vector<size_t> start_;
  std::vector<double> values_, belief_;
};

// The open choices of `v`, most promising last, given the variables before it.
std::vector<int> Rank(const Network& network, const Messages& messages,
                      const Domains& domains, const Assignment& assignment,
                      int v) {
  std::vector<int> ranked = domains.Open(v);
  std::vector<double> costs = network.costs[v];
  for (int e : network.incident[v]) {
    const Edge& edge = network.edges[e];
    const int u = edge.Other(v);
    for (int choice : ranked) {
      costs[choice] += u < v ? edge.Cost(v, choice, assignment[u])
                             : messages.To(v, e, choice);
    }
  }
  std::sort(ranked.begin(), ranked.end(), [&](int a, int b) {
    return Score{costs[b], b} < Score{costs[a], a};
  });
  return ranked;
}

// Finds an assignment with nothing forbidden, by backtracking.
bool Search(const Network& network, const Messages& messages, Domains& domains,
            Assignment& assignment) {
  struct Level {
    size_t mark;
    std::vector<int> untried;
  };
  std::vector<Level> levels;
  int backtracks = 0;
  for (int v = 0; v < network.size();) {
    if (v == static_cast<int>(levels.size())) {
      levels.push_back(
          {domains.Mark(), Rank(network, messages, domains, assignment, v)});
    }
    Level& level = levels.back();
    domains.Undo(level.mark);
    if (level.untried.empty()) {
      levels.pop_back();
      if (--v < 0 || ++backtracks > kMaxBacktracks) return false;
      continue;
    }
    assignment[v] = level.untried.back();
    level.untried.pop_back();
    if (domains.Choose(v, assignment[v])) ++v;
  }
  return true;
}

}  // namespace

Minimum Minimize(const Network& network) {
  Domains domains(network);
  if (!domains.Prune()) return {false, false, {}, domains.clash()};
  Choices choices;
  Assignment assignment;
  for (int v = 0; v < network.size(); ++v) {
    choices.push_back(domains.Open(v));
    assignment.push_back(choices[v][0]);
  }
  std::vector<int> times_held(network.size());
  EliminationPlan plan = PlanElimination(network, choices, times_held);
  if (plan.held.empty()) {
    Eliminate(network, choices, plan.order, assignment);
    if (Evaluate(network, assignment).cost < kForbidden) {
      return {true, true, assignment, {}};
    }
    // The search below will fail, and say where.
  }
  if (!Search(network, Messages(network, choices), domains, assignment)) {
    return {false, false, {}, domains.clash()};
  }
  // No round can make the assignment worse, since it is among those compared.
  for (int round = 0; round < kImprovementRounds; ++round) {
    if (round > 0) plan = PlanElimination(network, choices, times_held);
    Eliminate(network, choices, plan.order, assignment);
    for (int v : plan.held) ++times_held[v];
  }
  return {true, false, assignment, {}};
}

}  // namespace smalti::layout
