// Turns variables, pins and relations into a network of costs, and back.

#include "mosaic/layout/solver.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "mosaic/layout/relayout.h"
#include "mosaic/layout/util.h"

namespace smalti::layout {
namespace {

// Bounds the work where a program has very many layouts. Hard relations get
// more room than payable ones, since a missing candidate there is a conflict.
constexpr size_t kMaxCandidates = 24;
constexpr size_t kMaxRequiredCandidates = 128;

// The ceiling keeps every sum of costs finite, as infinity means forbidden.
void RequireCost(double cost) {
  Require(0 <= cost && cost <= 1e100,
          "a cost or weight must be finite and not negative, got ", cost);
}

}  // namespace

Solver::LayoutId Solver::Intern(const Layout& layout) {
  const auto [entry, added] = ids_.try_emplace(layout, layouts_.size());
  if (added) layouts_.push_back(layout);
  return entry->second;
}

void Solver::RequireVariable(int variable) const {
  Require(0 <= variable && variable < static_cast<int>(variables_.size()),
          "there is no variable ", variable);
}

int Solver::AddVariable(const std::vector<Layout>& candidates,
                        std::vector<double> costs, bool open, Site site) {
  if (costs.empty()) costs.resize(candidates.size());
  Require(costs.size() == candidates.size(), "got ", costs.size(),
          " costs for ", candidates.size(), " candidates");
  for (double cost : costs) RequireCost(cost);
  const int id = variables_.size();
  Variable variable{{}, std::move(costs), open || candidates.empty(), site, id};
  for (const Layout& layout : candidates) {
    variable.candidates.push_back(Intern(layout));
  }
  variables_.push_back(std::move(variable));
  return id;
}

void Solver::Pin(int variable, const Layout& layout, Site site) {
  RequireVariable(variable);
  pins_.push_back({variable, Intern(layout), site});
}

int Solver::Relate(int source, int target, const Relation& relation,
                   std::optional<double> weight,
                   const std::optional<Shape>& shape, Site site) {
  RequireVariable(source);
  RequireVariable(target);
  if (weight) RequireCost(*weight);
  const Rule& rule = *rules_.insert({relation, !weight, shape}).first;
  links_.push_back({source, target, &rule, weight.value_or(1), site});
  return links_.size() - 1;
}

Demand Solver::Describe(const Variable& variable) const {
  std::string text = variable.open ? "can take " : "requires ";
  for (size_t i = 0; i < variable.candidates.size(); ++i) {
    text += (i ? " or " : "") + layouts_[variable.candidates[i]].ToString();
  }
  return {variable.site, text};
}

std::vector<Demand> Solver::ApplyPins(std::vector<Variable>& variables) const {
  for (const Pinned& pin : pins_) {
    Variable& variable = variables[pin.variable];
    Variable pinned{{pin.layout}, {0}, false, pin.site, pin.variable};
    const Candidates& known = variable.candidates;
    const auto found = std::find(known.begin(), known.end(), pin.layout);
    if (found != known.end()) {
      pinned.costs[0] = variable.costs[found - known.begin()];
    } else if (!variable.open) {
      return {Describe(variable), Describe(pinned)};
    }
    variable = std::move(pinned);
  }
  return {};
}

void Solver::Spread(std::vector<Variable>& variables) {
  // The links through which each variable can reach an open one.
  std::vector<std::vector<std::pair<const Link*, bool>>> outlets(
      variables.size());
  for (const Link& link : links_) {
    if (variables[link.target].open) {
      outlets[link.source].push_back({&link, true});
    }
    if (variables[link.source].open) {
      outlets[link.target].push_back({&link, false});
    }
  }
  std::map<std::tuple<const Rule*, bool, LayoutId>, std::optional<LayoutId>>
      memo;
  auto imply = [&](const Rule* rule, bool forward, LayoutId id) {
    const auto [entry, added] = memo.try_emplace({rule, forward, id});
    if (added) {
      const auto layout = forward ? rule->relation.Forward(layouts_[id])
                                  : rule->relation.Backward(layouts_[id]);
      if (layout) entry->second = Intern(*layout);
    }
    return entry->second;
  };

  // Breadth first, so that the nearest origin comes first among candidates.
  std::deque<std::pair<int, LayoutId>> queue;
  for (size_t v = 0; v < variables.size(); ++v) {
    if (outlets[v].empty()) continue;
    for (LayoutId id : variables[v].candidates) queue.push_back({v, id});
  }
  for (; !queue.empty(); queue.pop_front()) {
    const auto [v, id] = queue.front();
    for (const auto& [link, forward] : outlets[v]) {
      const int u = forward ? link->target : link->source;
      Candidates& known = variables[u].candidates;
      if (known.size() >=
          (link->rule->hard ? kMaxRequiredCandidates : kMaxCandidates)) {
        continue;
      }
      const std::optional<LayoutId> implied = imply(link->rule, forward, id);
      if (!implied || std::count(known.begin(), known.end(), *implied)) {
        continue;
      }
      if (known.empty()) variables[u].origin = variables[v].origin;
      known.push_back(*implied);
      variables[u].costs.push_back(0);
      queue.push_back({u, *implied});
    }
  }
}

Table Solver::Price(const Rule& rule, const Candidates& sources,
                    const Candidates& targets) const {
  auto price = [&](const Layout& source, const Layout& target) -> double {
    if (rule.relation.Holds(source, target)) return 0;
    if (rule.hard) return kForbidden;
    if (!rule.shape) return 1;
    const auto repair = rule.relation.Repair(source, target);
    if (!repair) return kForbidden;
    return ClassifyRelayout(repair->first, repair->second, *rule.shape).cost;
  };
  Table table;
  table.columns = targets.size();
  for (LayoutId source : sources) {
    for (LayoutId target : targets) {
      table.costs.push_back(price(layouts_[source], layouts_[target]));
      table.forbids |= table.costs.back() == kForbidden;
    }
  }
  return table;
}

// The network, and what it takes to read its answer as the caller's.
struct Solver::Priced {
  Network network;
  // What the edges point to. Neither container moves its elements.
  std::map<std::tuple<const Rule*, int, int>, Table> tables;
  std::deque<Table> identities;
  std::vector<const Table*> prices;  // Of each link.
  std::vector<Site> sites;           // Of each edge.
  std::vector<int> owners;  // The variable that each of the network's is for.
};

void Solver::BuildNetwork(const std::vector<Variable>& variables,
                          Priced& priced) const {
  Network& network = priced.network;
  // Variables with the same candidates are of one kind, and share tables.
  std::map<Candidates, int> distinct;
  std::vector<int> kinds;
  for (const Variable& variable : variables) {
    priced.owners.push_back(network.AddVariable(variable.costs));
    kinds.push_back(distinct.try_emplace(variable.candidates, distinct.size())
                        .first->second);
  }
  for (const Link& link : links_) {
    const Candidates& sources = variables[link.source].candidates;
    const auto [entry, added] = priced.tables.try_emplace(
        {link.rule, kinds[link.source], kinds[link.target]});
    Table& table = entry->second;
    if (added) {
      table = Price(*link.rule, sources, variables[link.target].candidates);
    }
    priced.prices.push_back(&table);
    if (link.weight == 0) continue;
    int target = link.target;
    if (target == link.source) {
      // An edge needs two ends, so this one goes to a twin of the variable
      // that must agree with it.
      priced.identities.push_back(
          Price({Relation::Same(), true, {}}, sources, sources));
      priced.owners.push_back(target);
      target = network.AddVariable(std::vector<double>(sources.size()));
      network.AddEdge({link.source, target, &priced.identities.back(), 1});
    }
    network.AddEdge({link.source, target, &table, link.weight});
    priced.sites.resize(network.edges.size(), link.site);
  }
}

std::vector<Demand> Solver::Blame(const std::vector<Variable>& variables,
                                  const Priced& priced,
                                  const Clash& clash) const {
  const int first = variables[priced.owners[clash.first]].origin;
  const int second = variables[priced.owners[clash.second]].origin;
  if (first != second) {
    return {Describe(variables[first]), Describe(variables[second])};
  }
  return {
      Describe(variables[first]),
      {priced.sites[clash.edge], "closes a cycle that changes that layout"}};
}

Solution Solver::Solve() {
  Solution solution;
  std::vector<Variable> variables = variables_;
  solution.conflict = ApplyPins(variables);
  if (!solution.conflict.empty()) return solution;
  Spread(variables);
  for (const Variable& variable : variables) {
    if (variable.candidates.empty()) {
      solution.conflict = {
          {variable.site, "has a value whose layout nothing determines"}};
      return solution;
    }
  }

  Priced priced;
  BuildNetwork(variables, priced);
  const Minimum minimum = Minimize(priced.network);
  if (!minimum.feasible) {
    solution.conflict = Blame(variables, priced, minimum.clash);
    return solution;
  }
  const Assignment& chosen = minimum.assignment;
  solution.optimal = minimum.optimal;
  for (size_t v = 0; v < variables.size(); ++v) {
    solution.layouts.push_back(layouts_[variables[v].candidates[chosen[v]]]);
    solution.cost += variables[v].costs[chosen[v]];
  }
  for (size_t i = 0; i < links_.size(); ++i) {
    const Link& link = links_[i];
    const double price =
        priced.prices[i]->at(chosen[link.source], chosen[link.target]);
    if (price == 0) continue;
    const double cost = link.weight == 0 ? 0 : link.weight * price;
    solution.relayouts.push_back({static_cast<int>(i), cost});
    solution.cost += cost;
  }
  return solution;
}

}  // namespace smalti::layout
