// The minimiser against brute force, and on large graphs with a known answer.

#include "mosaic/layout/network.h"

#include <algorithm>
#include <deque>
#include <random>

#include "gtest/gtest.h"

namespace smalti::layout {
namespace {

struct Problem {
  // A table of random costs below 8, some forbidden.
  Table& Connect(int a, int b, int forbidden_percent) {
    Table& table = tables.emplace_back();
    table.columns = network.choices(b);
    for (int i = 0; i < network.choices(a) * table.columns; ++i) {
      const bool forbidden = Below(100) < forbidden_percent;
      table.costs.push_back(forbidden ? kForbidden : Below(8));
      table.forbids |= forbidden;
    }
    network.AddEdge({a, b, &table, 1});
    return table;
  }
  void AddVariable(int choices) {
    std::vector<double> costs(choices);
    for (double& cost : costs) cost = Below(4);
    network.AddVariable(costs);
  }
  int Below(int n) { return random() % n; }

  double Cost(const Assignment& x) const {
    double cost = 0;
    for (int v = 0; v < network.size(); ++v) cost += network.costs[v][x[v]];
    for (const Edge& e : network.edges) cost += e.table->at(x[e.a], x[e.b]);
    return cost;
  }
  double BruteForce() const {
    double least = kForbidden;
    for (Assignment x(network.size());;) {
      least = std::min(least, Cost(x));
      int v = 0;
      while (v < network.size() && ++x[v] == network.choices(v)) x[v++] = 0;
      if (v == network.size()) return least;
    }
  }

  std::mt19937 random;
  Network network = {};
  std::deque<Table> tables = {};
};

TEST(Minimize, AgreesWithBruteForce) {
  int infeasible = 0;
  for (unsigned seed = 0; seed < 400; ++seed) {
    Problem p{std::mt19937(seed)};
    const int n = 2 + p.Below(7);
    for (int v = 0; v < n; ++v) p.AddVariable(1 + p.Below(4));
    for (int i = p.Below(3 * n); i > 0; --i) {
      const int a = p.Below(n);
      p.Connect(a, (a + 1 + p.Below(n - 1)) % n, seed % 3 * 12);
    }
    const Minimum minimum = Minimize(p.network);
    infeasible += !minimum.feasible;
    EXPECT_EQ(minimum.optimal, minimum.feasible) << "seed " << seed;
    EXPECT_EQ(minimum.feasible ? p.Cost(minimum.assignment) : kForbidden,
              p.BruteForce())
        << "seed " << seed;
  }
  EXPECT_GT(infeasible, 20);
}

TEST(Minimize, IsExactOnLargeTrees) {
  Problem p{std::mt19937(1)};
  const int n = 3000;
  for (int v = 0; v < n; ++v) p.AddVariable(v % 50 ? 3 : 40);
  for (int v = 1; v < n; ++v) p.Connect(p.Below(v), v, 0);
  auto subtree = p.network.costs;
  for (int v = n - 1; v > 0; --v) {
    const Edge& edge = p.network.edges[v - 1];
    for (int i = 0; i < p.network.choices(edge.a); ++i) {
      double least = kForbidden;
      for (int j = 0; j < p.network.choices(v); ++j) {
        least = std::min(least, edge.table->at(i, j) + subtree[v][j]);
      }
      subtree[edge.a][i] += least;
    }
  }
  const Minimum minimum = Minimize(p.network);
  EXPECT_TRUE(minimum.optimal);
  EXPECT_EQ(p.Cost(minimum.assignment),
            *std::min_element(subtree[0].begin(), subtree[0].end()));
}

TEST(Minimize, MatchesAPlantedSolutionInWideGraphs) {
  for (unsigned seed = 0; seed < 6; ++seed) {
    Problem p{std::mt19937(seed)};
    const int n = 600;
    Assignment planted;
    for (int v = 0; v < n; ++v) {
      p.AddVariable(3);
      planted.push_back(p.Below(3));
    }
    for (int i = 0; i < 4 * n; ++i) {
      const int a = p.Below(n), b = (a + 1 + p.Below(n - 1)) % n;
      p.Connect(a, b, seed % 2 * 10).costs[planted[a] * 3 + planted[b]] = 0;
    }
    const Minimum minimum = Minimize(p.network);
    ASSERT_TRUE(minimum.feasible);
    EXPECT_FALSE(minimum.optimal);
    EXPECT_LE(p.Cost(minimum.assignment), p.Cost(planted)) << "seed " << seed;
  }
}

TEST(Minimize, GivesUpOnAHopelessSearch) {
  // Thirteen variables must all differ, among twelve choices.
  Table differ{12, std::vector<double>(144), true};
  for (int i = 0; i < 12; ++i) differ.costs[i * 13] = kForbidden;
  Network network;
  for (int a = 0; a < 13; ++a) {
    network.AddVariable(std::vector<double>(12));
    for (int b = 0; b < a; ++b) network.AddEdge({a, b, &differ, 1});
  }
  const Minimum minimum = Minimize(network);
  EXPECT_FALSE(minimum.feasible);
  EXPECT_GE(minimum.clash.edge, 0);
}

}  // namespace
}  // namespace smalti::layout
