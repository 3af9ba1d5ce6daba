// Minimises a sum of costs over variables and pairs of variables.
//
// This is the combinatorial core of layout inference, and knows no layouts.

#ifndef SMALTI_MOSAIC_LAYOUT_NETWORK_H_
#define SMALTI_MOSAIC_LAYOUT_NETWORK_H_

#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

namespace smalti::layout {

inline constexpr double kForbidden = std::numeric_limits<double>::infinity();

// The cost of each pair of choices at the ends of an edge.
struct Table {
  double at(int row, int column) const { return costs[row * columns + column]; }

  int columns = 0;
  std::vector<double> costs;
  bool forbids = false;  // Whether any cost is kForbidden.
};

// Rows of the table are choices of `a`. Tables are shared and not owned.
struct Edge {
  int Other(int v) const { return v == a ? b : a; }
  // The cost when the end `v` takes `choice` and the other takes `other`.
  double Cost(int v, int choice, int other) const {
    return weight *
           (v == a ? table->at(choice, other) : table->at(other, choice));
  }

  int a, b;  // Distinct.
  const Table* table;
  double weight;  // Positive.
};

struct Network {
  int size() const { return static_cast<int>(costs.size()); }
  int choices(int v) const { return static_cast<int>(costs[v].size()); }

  int AddVariable(std::vector<double> choice_costs) {
    costs.push_back(std::move(choice_costs));
    incident.emplace_back();
    return size() - 1;
  }
  void AddEdge(const Edge& edge) {
    incident[edge.a].push_back(edges.size());
    incident[edge.b].push_back(edges.size());
    edges.push_back(edge);
  }

  std::vector<std::vector<double>> costs;  // Of each choice of each variable.
  std::vector<std::vector<int>> incident;  // The edges at each variable.
  std::vector<Edge> edges;
};

using Assignment = std::vector<int>;

// Ties in cost go to the least sum of choices, so to earlier candidates.
struct Score {
  void operator+=(const Score& other) {
    cost += other.cost;
    order += other.order;
  }
  bool operator<(const Score& other) const {
    return cost != other.cost ? cost < other.cost : order < other.order;
  }

  double cost = 0;
  int64_t order = 0;
};

// Why there is no assignment: at `edge`, what is demanded of the variable
// `first` meets what is demanded of `second`.
struct Clash {
  int edge = -1, first = -1, second = -1;
};

struct Minimum {
  bool feasible = true;
  bool optimal = true;  // Whether the assignment is proven the cheapest.
  Assignment assignment;
  Clash clash;
};

// Exact on forests and wherever elimination stays narrow, which includes every
// small graph. Elsewhere it rounds a relaxation, then re-solves large narrow
// parts exactly. Deterministic, and near-linear in the size of the network.
// Every variable needs a choice.
Minimum Minimize(const Network& network);

}  // namespace smalti::layout

#endif  // SMALTI_MOSAIC_LAYOUT_NETWORK_H_
