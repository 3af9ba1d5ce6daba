// Arc consistency with blame.

#include "mosaic/layout/domains.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace smalti::layout {

Domains::Domains(const Network& network) : network_(network) {
  for (int v = 0; v < network.size(); ++v) {
    start_.push_back(open_.size());
    count_.push_back(network.choices(v));
    culprit_.push_back(v);
    open_.resize(open_.size() + network.choices(v), true);
  }
}

std::vector<int> Domains::Open(int v) const {
  std::vector<int> choices;
  for (int choice = 0; choice < network_.choices(v); ++choice) {
    if (IsOpen(v, choice)) choices.push_back(choice);
  }
  return choices;
}

bool Domains::Prune() {
  // The most constrained go first, so that they are the ones blamed.
  std::deque<int> all(network_.size());
  std::iota(all.begin(), all.end(), 0);
  const auto loose = std::stable_partition(
      all.begin(), all.end(), [&](int v) { return count_[v] == 1; });
  return Propagate({all.begin(), loose}) && Propagate({loose, all.end()});
}

bool Domains::Choose(int v, int choice) {
  if (count_[v] == 1) return true;
  for (int other : Open(v)) {
    if (other != choice) Close(v, other, v);
  }
  return Propagate({v});
}

void Domains::Close(int v, int choice, int culprit) {
  trail_.push_back({v, choice, std::exchange(culprit_[v], culprit)});
  open_[start_[v] + choice] = false;
  --count_[v];
}

void Domains::Undo(size_t mark) {
  for (; trail_.size() > mark; trail_.pop_back()) {
    const Closed& closed = trail_.back();
    open_[start_[closed.v] + closed.choice] = true;
    ++count_[closed.v];
    culprit_[closed.v] = closed.culprit;
  }
}

bool Domains::Propagate(std::deque<int> changed) {
  for (; !changed.empty(); changed.pop_front()) {
    const int u = changed.front();
    for (int e : network_.incident[u]) {
      const Edge& edge = network_.edges[e];
      if (!edge.table->forbids) continue;
      const int v = edge.Other(u), before = count_[v], culprit = culprit_[v];
      for (int choice = 0; choice < network_.choices(v); ++choice) {
        if (!IsOpen(v, choice)) continue;
        bool supported = false;
        for (int other = 0; other < network_.choices(u) && !supported;
             ++other) {
          supported =
              IsOpen(u, other) && edge.Cost(v, choice, other) < kForbidden;
        }
        if (!supported) Close(v, choice, culprit_[u]);
      }
      if (count_[v] == 0) {
        clash_ = {e, std::min(culprit, culprit_[u]),
                  std::max(culprit, culprit_[u])};
        return false;
      }
      if (count_[v] < before) changed.push_back(v);
    }
  }
  return true;
}

}  // namespace smalti::layout
