// Layout inference: gives each variable a layout, at least total cost.
//
// The caller states variables, pins and relations. The solver spreads candidate
// layouts to the variables that have none, prices every pair of candidates
// across each relation, and hands the numbers to Minimize.

#ifndef SMALTI_MOSAIC_LAYOUT_SOLVER_H_
#define SMALTI_MOSAIC_LAYOUT_SOLVER_H_

#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "mosaic/layout/layout.h"
#include "mosaic/layout/network.h"
#include "mosaic/layout/relation.h"

namespace smalti::layout {

// The caller's handle for a source location.
using Site = int;

// One side of a conflict, to be read after its location: "requires (lane8)".
struct Demand {
  Site site;
  std::string text;
};

struct Payment {
  int relation;
  double cost;
};

struct Solution {
  // Empty on success. Otherwise two demands that cannot both be met, or one if
  // a variable is left with no candidate at all.
  std::vector<Demand> conflict;
  std::vector<Layout> layouts;
  std::vector<Payment> relayouts;
  double cost = 0;
  bool optimal = false;  // Whether `cost` is proven least over the candidates.
};

class Solver {
 public:
  Solver() = default;
  // Links point into `rules_`.
  Solver(const Solver&) = delete;
  Solver& operator=(const Solver&) = delete;

  // `costs` has one entry for each candidate, or none. If `open`, or if there
  // are no candidates, the layouts that neighbours imply are candidates too:
  // at no cost, and last in a tie.
  int AddVariable(const std::vector<Layout>& candidates,
                  std::vector<double> costs, bool open, Site site);

  void Pin(int variable, const Layout& layout, Site site);

  // With no `weight` the relation must hold. Otherwise breaking it costs
  // `weight`; given the `shape` of the value that moves, `weight` times the
  // cost of that relayout.
  int Relate(int source, int target, const Relation& relation,
             std::optional<double> weight, const std::optional<Shape>& shape,
             Site site);

  Solution Solve();

 private:
  // Layouts and rules are interned: programs have many values and few of
  // either.
  using LayoutId = int;
  using Candidates = std::vector<LayoutId>;

  struct Variable {
    Candidates candidates;
    std::vector<double> costs;
    bool open;
    Site site;
    // The variable that its first candidate came from, to blame in its place.
    int origin;
  };
  struct Pinned {
    int variable;
    LayoutId layout;
    Site site;
  };
  struct Rule {
    Relation relation;
    bool hard;
    std::optional<Shape> shape;

    bool operator<(const Rule& other) const {
      return std::tie(relation, hard, shape) <
             std::tie(other.relation, other.hard, other.shape);
    }
  };
  struct Link {
    int source, target;
    const Rule* rule;
    double weight;
    Site site;
  };
  struct Priced;

  LayoutId Intern(const Layout& layout);
  void RequireVariable(int variable) const;
  std::vector<Demand> ApplyPins(std::vector<Variable>& variables) const;
  void Spread(std::vector<Variable>& variables);
  Table Price(const Rule& rule, const Candidates& sources,
              const Candidates& targets) const;
  void BuildNetwork(const std::vector<Variable>& variables,
                    Priced& priced) const;
  Demand Describe(const Variable& variable) const;
  std::vector<Demand> Blame(const std::vector<Variable>& variables,
                            const Priced& priced, const Clash& clash) const;

  std::vector<Layout> layouts_;
  std::unordered_map<Layout, LayoutId, LayoutHash> ids_;
  std::set<Rule> rules_;
  std::vector<Variable> variables_;
  std::vector<Pinned> pins_;
  std::vector<Link> links_;
};

}  // namespace smalti::layout

#endif  // SMALTI_MOSAIC_LAYOUT_SOLVER_H_
