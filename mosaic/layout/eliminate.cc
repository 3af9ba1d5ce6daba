// Bucket elimination, in the order that keeps its tables smallest.

#include "mosaic/layout/eliminate.h"

#include <algorithm>
#include <cstdint>
#include <set>
#include <tuple>
#include <utility>

namespace smalti::layout {
namespace {

// A plan's tables share this many entries, so a small graph may have wide ones.
constexpr int64_t kTotalEntries = 1 << 20;
constexpr int64_t kEntriesPerVariable = 256;

// A score for each combination of choices of `scope`, the first varying
// fastest.
struct Factor {
  std::vector<int> scope;
  std::vector<Score> scores;
};

// The best choice of a variable for each combination of choices of `scope`.
struct Decision {
  std::vector<int> scope;
  std::vector<int> best;
};

// Adds up `bucket`, whose factors all include `v`, and minimises over `v`.
std::pair<Factor, Decision> MinimizeOut(int v, const std::vector<Score>& own,
                                        const std::vector<Factor>& bucket,
                                        const Choices& choices) {
  std::vector<int> scope;
  for (const Factor& factor : bucket) {
    for (int u : factor.scope) {
      if (u != v && std::count(scope.begin(), scope.end(), u) == 0) {
        scope.push_back(u);
      }
    }
  }
  // Each factor's stride for each variable of the scope, then for `v`.
  const size_t width = scope.size() + 1;
  std::vector<int64_t> strides(bucket.size() * width), base(bucket.size());
  for (size_t f = 0; f < bucket.size(); ++f) {
    int64_t stride = 1;
    for (int u : bucket[f].scope) {
      const size_t i = std::find(scope.begin(), scope.end(), u) - scope.begin();
      strides[f * width + i] = stride;
      stride *= choices[u].size();
    }
  }
  int64_t entries = 1;
  for (int u : scope) entries *= choices[u].size();

  Factor result{scope, std::vector<Score>(entries)};
  Decision decision{scope, std::vector<int>(entries)};
  std::vector<int> counter(scope.size());
  for (int64_t entry = 0; entry < entries; ++entry) {
    for (size_t c = 0; c < own.size(); ++c) {
      Score score = own[c];
      for (size_t f = 0; f < bucket.size(); ++f) {
        score += bucket[f].scores[base[f] + c * strides[f * width + width - 1]];
      }
      if (c == 0 || score < result.scores[entry]) {
        result.scores[entry] = score;
        decision.best[entry] = c;
      }
    }
    // Counts up like an odometer, and moves each factor's position along.
    for (size_t i = 0; i < scope.size(); ++i) {
      const int size = choices[scope[i]].size();
      const int step = counter[i] + 1 < size ? 1 : 1 - size;
      counter[i] += step;
      for (size_t f = 0; f < bucket.size(); ++f) {
        base[f] += step * strides[f * width + i];
      }
      if (step == 1) break;
    }
  }
  return {std::move(result), std::move(decision)};
}

}  // namespace

EliminationPlan PlanElimination(const Network& network, const Choices& choices,
                                const std::vector<int>& times_held) {
  auto is_free = [&](int v) { return choices[v].size() > 1; };
  std::vector<std::set<int>> neighbours(network.size());
  for (const Edge& edge : network.edges) {
    if (!is_free(edge.a) || !is_free(edge.b)) continue;
    neighbours[edge.a].insert(edge.b);
    neighbours[edge.b].insert(edge.a);
  }
  int64_t free = 1;
  for (int v = 0; v < network.size(); ++v) free += is_free(v);
  const int64_t limit = std::max(kEntriesPerVariable, kTotalEntries / free);

  // The front is the next to eliminate and the back the next to hold. Later
  // variables go first, so that earlier ones get the first pick in a tie.
  using Key = std::tuple<int64_t, int, size_t, int>;
  auto key = [&](int v) -> Key {
    // A leaf's table is no larger than its edge's, so it is always affordable.
    int64_t entries = 0;
    if (neighbours[v].size() > 1) {
      entries = choices[v].size();
      for (auto u = neighbours[v].begin();
           u != neighbours[v].end() && entries <= limit; ++u) {
        entries *= choices[*u].size();
      }
    }
    return {std::min(entries, limit + 1), -times_held[v],
            entries ? neighbours[v].size() : 0, -v};
  };
  std::set<Key> queue;
  std::vector<Key> keys(network.size());
  for (int v = 0; v < network.size(); ++v) {
    if (is_free(v)) queue.insert(keys[v] = key(v));
  }

  EliminationPlan plan;
  while (!queue.empty()) {
    const bool affordable = std::get<0>(*queue.begin()) <= limit;
    const int v = -std::get<3>(affordable ? *queue.begin() : *queue.rbegin());
    queue.erase(keys[v]);
    (affordable ? plan.order : plan.held).push_back(v);
    for (int u : neighbours[v]) {
      if (affordable) {
        neighbours[u].insert(neighbours[v].begin(), neighbours[v].end());
        neighbours[u].erase(u);
      }
      neighbours[u].erase(v);
      auto node = queue.extract(keys[u]);
      node.value() = keys[u] = key(u);
      queue.insert(std::move(node));
    }
  }
  return plan;
}

void Eliminate(const Network& network, const Choices& choices,
               const std::vector<int>& order, Assignment& assignment) {
  std::vector<int> turn(network.size(), -1);
  for (size_t i = 0; i < order.size(); ++i) turn[order[i]] = i;

  std::vector<std::vector<Factor>> buckets(order.size());
  std::vector<Decision> decisions;
  for (int v : order) {
    std::vector<Factor> bucket = std::move(buckets[turn[v]]);
    std::vector<Score> own;
    for (int choice : choices[v]) {
      own.push_back({network.costs[v][choice], choice});
    }
    for (int e : network.incident[v]) {
      const Edge& edge = network.edges[e];
      const int u = edge.Other(v);
      if (turn[u] < 0) {
        for (size_t c = 0; c < own.size(); ++c) {
          own[c].cost += edge.Cost(v, choices[v][c], assignment[u]);
        }
      } else if (turn[u] > turn[v]) {
        Factor& factor = bucket.emplace_back(Factor{{v, u}, {}});
        factor.scores.reserve(choices[u].size() * own.size());
        for (int other : choices[u]) {
          for (int choice : choices[v]) {
            factor.scores.push_back({edge.Cost(v, choice, other), 0});
          }
        }
      }
    }
    auto [factor, decision] = MinimizeOut(v, own, bucket, choices);
    decisions.push_back(std::move(decision));
    if (factor.scope.empty()) continue;
    int next = order.size();
    for (int u : factor.scope) next = std::min(next, turn[u]);
    buckets[next].push_back(std::move(factor));
  }

  // Each decision depends only on variables that were eliminated after it.
  std::vector<int> picked(network.size());
  for (size_t i = order.size(); i-- > 0;) {
    int64_t entry = 0, stride = 1;
    for (int u : decisions[i].scope) {
      entry += picked[u] * stride;
      stride *= choices[u].size();
    }
    const int v = order[i];
    picked[v] = decisions[i].best[entry];
    assignment[v] = choices[v][picked[v]];
  }
}

}  // namespace smalti::layout
