// A shortest-path search over shardings. Only moves that can lead to the goal
// are tried, so the search stays small on meshes of high rank.

#include "xla_spmd/planner/reshard.h"

#include <set>
#include <stdexcept>

namespace smalti::spmd {
namespace {

// Tie-breakers: fewer moves are better, and a gather also costs memory.
constexpr double kPerSlice = 1e-3;
constexpr double kPerCollective = 0.25;
constexpr double kGatherPenalty = 1.05;

struct State {
  Sharding sharding;
  Axes partial;
  Route route;
};

class Search {
 public:
  Search(const Mesh& mesh, const Shape& shape, const Sharding& goal,
         Reduction reduction)
      : mesh_(mesh), shape_(shape), goal_(goal), reduction_(reduction) {}

  Route Run(const Sharding& from, const Axes& partial) {
    std::set<std::pair<Sharding, Axes>> seen;
    frontier_.emplace(0, State{from, partial, {}});
    while (!frontier_.empty()) {
      const State state = std::move(frontier_.begin()->second);
      frontier_.erase(frontier_.begin());
      if (!seen.emplace(state.sharding, state.partial).second) continue;
      if (state.partial.empty() && state.sharding == goal_) return state.route;
      if (SliceTowardsGoal(state)) continue;
      if (!state.partial.empty()) {
        Reduce(state);
        continue;
      }
      SliceToPermute(state);
      Permute(state);
      for (int d = 0; d < Rank(); ++d) Unshard(state, d);
    }
    throw std::logic_error("no route between two shardings");
  }

 private:
  int Rank() const { return static_cast<int>(shape_.size()); }

  double Elements(const State& state) const {
    return NumElements(LocalShape(mesh_, shape_, state.sharding));
  }

  // Whether `dim` can take `more` and still be cut no finer than at the goal.
  bool Fits(const State& state, int dim, const Axes& more) const {
    const int64_t shards =
        NumShards(mesh_, state.sharding[dim]) * NumShards(mesh_, more);
    return NumShards(mesh_, goal_[dim]) % shards == 0;
  }

  static Sharding Joined(Sharding sharding, int dim, const Axes& axes) {
    sharding[dim].insert(sharding[dim].end(), axes.begin(), axes.end());
    return sharding;
  }

  // The axes of `allowed` that come next in `dim` of the goal.
  Axes Next(const State& state, int dim, AxisSet allowed) const {
    Axes axes = state.sharding[dim];
    AxisSet barred = ~allowed;
    Extend(axes, goal_[dim], barred);
    return {axes.begin() + state.sharding[dim].size(), axes.end()};
  }

  void Add(const State& from, Move move, double cost, Axes partial = {}) {
    State next{move.result, std::move(partial), from.route};
    next.route.cost +=
        cost + (move.kind == StepKind::kExchange ? kPerSlice : kPerCollective);
    next.route.moves.push_back(std::move(move));
    frontier_.emplace(next.route.cost, std::move(next));
  }

  // Such a slice is free and shrinks all that follows, so it is the only move.
  bool SliceTowardsGoal(const State& state) {
    const AxisSet unused = ~(SetOf(state.sharding) | SetOf(state.partial));
    for (int d = 0; d < Rank(); ++d) {
      const Axes axes = Next(state, d, unused);
      if (axes.empty()) continue;
      Add(state,
          {StepKind::kExchange, axes, d, kNone,
           Joined(state.sharding, d, axes)},
          0, state.partial);
      return true;
    }
    return false;
  }

  // Any unused axis of the right size will do, if a permute comes after.
  void SliceToPermute(const State& state) {
    const AxisSet used = SetOf(state.sharding);
    for (int d = 0; d < Rank(); ++d) {
      for (int axis = 0; axis < static_cast<int>(mesh_.size()); ++axis) {
        if ((used & Bit(axis)) || mesh_[axis] == 1 || !Fits(state, d, {axis})) {
          continue;
        }
        Add(state,
            {StepKind::kExchange,
             {axis},
             d,
             kNone,
             Joined(state.sharding, d, {axis})},
            0);
        return;
      }
    }
  }

  void Reduce(const State& state) {
    const auto share = [&](const Axes& axes) {
      return Elements(state) * (1 - 1.0 / NumShards(mesh_, axes));
    };
    Add(state,
        {StepKind::kAllReduce, state.partial, kNone, kNone, state.sharding},
        2 * share(state.partial));
    if (reduction_ != Reduction::kSum && reduction_ != Reduction::kPick) return;
    for (int d = 0; d < Rank(); ++d) {
      const Axes axes = Next(state, d, SetOf(state.partial));
      if (axes.empty()) continue;
      Axes rest;
      for (int axis : state.partial) {
        if (!(SetOf(axes) & Bit(axis))) rest.push_back(axis);
      }
      Add(state,
          {StepKind::kReduceScatter, axes, d, kNone,
           Joined(state.sharding, d, axes)},
          share(axes), rest);
    }
  }

  void Permute(const State& state) {
    for (int d = 0; d < Rank(); ++d) {
      if (NumShards(mesh_, state.sharding[d]) != NumShards(mesh_, goal_[d])) {
        return;
      }
    }
    Add(state,
        {StepKind::kPermute, PermutedAxes(state.sharding, goal_), kNone, kNone,
         goal_},
        Elements(state));
  }

  // Takes minor axes off `dim`: to another dimension, or by gathering.
  void Unshard(const State& state, int dim) {
    const Axes& held = state.sharding[dim];
    for (size_t n = CommonPrefix(held, goal_[dim]); n < held.size(); ++n) {
      const Axes axes(held.begin() + n, held.end());
      const double group = NumShards(mesh_, axes);
      const double share = Elements(state) * (1 - 1 / group);
      Sharding rest = state.sharding;
      rest[dim].resize(n);
      if (shape_[dim] == 1) {
        Add(state, {StepKind::kBroadcast, axes, dim, kNone, rest}, 2 * share);
      } else {
        Add(state, {StepKind::kAllGather, axes, dim, kNone, rest},
            group * share * kGatherPenalty);
      }
      for (int to = 0; to < Rank(); ++to) {
        if (to == dim || !Fits(state, to, axes)) continue;
        Add(state, {StepKind::kAllToAll, axes, dim, to, Joined(rest, to, axes)},
            share);
      }
    }
  }

  const Mesh& mesh_;
  const Shape& shape_;
  const Sharding& goal_;
  const Reduction reduction_;
  std::multimap<double, State> frontier_;
};

}  // namespace

const Route& Router::Find(const Shape& shape, const Sharding& from,
                          const Sharding& to, const Partial& partial) {
  static const Route kStay;
  if (partial.axes.empty() && from == to) return kStay;
  const auto [it, is_new] =
      known_.try_emplace({shape, from, to, partial.axes, partial.reduction});
  if (is_new) {
    it->second =
        Search(mesh_, shape, to, partial.reduction).Run(from, partial.axes);
  }
  return it->second;
}

Axes PermutedAxes(const Sharding& from, const Sharding& to) {
  AxisSet set = 0;
  for (size_t d = 0; d < from.size(); ++d) {
    if (from[d] != to[d]) set |= SetOf(from[d]) | SetOf(to[d]);
  }
  Axes axes;
  for (int axis = 0; axis < kMaxAxes; ++axis) {
    if (set & Bit(axis)) axes.push_back(axis);
  }
  return axes;
}

std::vector<std::pair<int64_t, int64_t>> PermutePairs(const Mesh& mesh,
                                                      const Sharding& from,
                                                      const Sharding& to) {
  const Axes group = PermutedAxes(from, to);
  const int64_t size = NumShards(mesh, group);
  // Numbers what a device holds: its shard, then which copy of that shard.
  const auto held = [&](const Sharding& sharding, int64_t device) {
    Shape position(mesh.size());
    for (auto axis = group.rbegin(); axis != group.rend(); ++axis) {
      position[*axis] = device % mesh[*axis];
      device /= mesh[*axis];
    }
    int64_t number = 0;
    AxisSet left = SetOf(group);
    const auto take = [&](const Axes& axes) {
      for (int axis : axes) {
        if (left & Bit(axis)) number = number * mesh[axis] + position[axis];
        left &= ~Bit(axis);
      }
    };
    for (const Axes& axes : sharding) take(axes);
    take(group);
    return number;
  };
  std::vector<std::pair<int64_t, int64_t>> pairs(size);
  for (int64_t device = 0; device < size; ++device) {
    pairs[held(from, device)].first = device;
    pairs[held(to, device)].second = device;
  }
  return pairs;
}

}  // namespace smalti::spmd
