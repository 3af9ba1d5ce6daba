// Walks the ops in order. A result stays as its op left it, and each consumer
// starts from whichever of the value's buffers is nearest to what it needs.

#include "xla_spmd/planner/planner.h"

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include "xla_spmd/planner/propagation.h"

namespace smalti::spmd {
namespace {

// The interval of one dimension that each shard needs.
struct Window {
  int64_t stride = 0;
  int64_t offset = 0;
  int64_t length = 0;
  std::vector<Segment> segments;
  // The shards tile the whole dimension, so other ops can use the buffer too.
  bool tiles = true;
  Fill fill = Fill::kAny;
};

Window Tiles(int64_t chunk) { return {chunk, 0, chunk, {}, true, Fill::kAny}; }

struct Need {
  Sharding sharding;
  std::vector<Window> windows;
};

class Planner {
 public:
  explicit Planner(const Program& program)
      : program_(program),
        mesh_(program.mesh),
        router_(program.mesh),
        forms_(program.values.size()),
        scope_(program.values.size(), kNone) {}

  Plan Run() && {
    plan_.shardings = Propagate(program_);
    std::vector<Assignment> assignments =
        Assign(program_, router_, plan_.shardings, plan_.inherited);
    for (op_ = 0; op_ < static_cast<int>(program_.ops.size()); ++op_) {
      plan_.ops.push_back(PlanOp(std::move(assignments[op_])));
    }
    return std::move(plan_);
  }

 private:
  PlannedOp PlanOp(Assignment axes) {
    const Op& op = program_.ops[op_];
    const Rule& rule = program_.rules[op.rule];
    std::vector<int> buffers;
    for (int t = 0; t < op.num_operands; ++t) {
      // Work on a value from outside a loop is done once, ahead of the loop.
      before_ = op_;
      while (program_.ops[before_].parent != scope_[op.values[t]] &&
             program_.ops[before_].parent != kNone) {
        before_ = program_.ops[before_].parent;
      }
      buffers.push_back(Provide(op.values[t], NeedOf(op, t, axes)));
    }
    before_ = op_ + 1;
    const Partial partial = PartialOf(rule, axes);
    for (size_t t = op.num_operands; t < op.values.size(); ++t) {
      const int v = op.values[t];
      const Need made = NeedOf(op, t, axes);
      Buffer buffer{v, made.sharding, {}, {}};
      for (size_t d = 0; d < made.windows.size(); ++d) {
        buffer.shape.push_back(made.windows[d].length);
        buffer.fills.push_back(
            ResultFill(op, rule.tensors[t][d].factor, buffers));
      }
      buffers.push_back(plan_.buffers.size());
      plan_.buffers.push_back(std::move(buffer));
      scope_[v] = op.parent;
      forms_[v].push_back(Complete(buffers.back(), partial));
    }
    return {std::move(axes), std::move(buffers)};
  }

  Need NeedOf(const Op& op, int t, const Assignment& axes) const {
    const Rule& rule = program_.rules[op.rule];
    const Shape& shape = program_.values[op.values[t]].shape;
    Need need{TensorSharding(rule, t, axes), {}};
    for (size_t d = 0; d < shape.size(); ++d) {
      if (need.sharding[d].empty()) {
        need.windows.push_back(Tiles(shape[d]));
        continue;
      }
      const Dim& dim = rule.tensors[t][d];
      const int64_t shards = NumShards(mesh_, need.sharding[d]);
      const int64_t chunk =
          CeilDiv(rule.factors[dim.factor].size, shards) * dim.scale;
      Window w{chunk, dim.offset, chunk + dim.halo, dim.segments};
      w.tiles = !dim.offset && !dim.halo && !dim.reversed &&
                dim.segments.empty() && chunk * shards >= shape[d];
      if (dim.offset < 0 ||
          (shards - 1) * chunk + dim.offset + w.length > shape[d]) {
        w.fill = dim.fill;
      }
      if (dim.reversed) {
        w.stride = -chunk;
        w.offset = shape[d] - chunk;
      }
      need.windows.push_back(std::move(w));
    }
    return need;
  }

  Fill ResultFill(const Op& op, int factor,
                  const std::vector<int>& buffers) const {
    const Rule& rule = program_.rules[op.rule];
    if (rule.padding == Padding::kScrambles || factor == kNone) {
      return Fill::kAny;
    }
    std::optional<Fill> agreed;
    if (rule.padding == Padding::kKeepsZero) agreed = Fill::kZero;
    for (int t = 0; t < op.num_operands; ++t) {
      Fill fill = Fill::kAny;
      for (size_t d = 0; d < rule.tensors[t].size(); ++d) {
        if (rule.tensors[t][d].factor == factor) {
          fill = plan_.buffers[buffers[t]].fills[d];
        }
      }
      if (agreed && *agreed != fill) return Fill::kAny;
      agreed = fill;
    }
    return agreed.value_or(Fill::kAny);
  }

  // Combines partial results, scattering them where the value is sharded.
  int Complete(int buffer, const Partial& partial) {
    if (partial.axes.empty()) return buffer;
    const int v = plan_.buffers[buffer].value;
    AxisSet left = SetOf(partial.axes);
    for (const Move& move :
         router_
             .Find(ShapeOf(buffer), plan_.buffers[buffer].sharding,
                   plan_.shardings[v], partial)
             .moves) {
      buffer = Apply(buffer, move, partial.reduction);
      left &= ~SetOf(move.axes);
      if (!left) break;
    }
    return buffer;
  }

  // The buffer that is cheapest to reshard, and then needs the fewest windows
  // and masks.
  int Nearest(int value, const Need& need) {
    int nearest = kNone;
    std::pair<double, int> least{std::numeric_limits<double>::infinity(), 0};
    for (int form : forms_[value]) {
      const Buffer& buffer = plan_.buffers[form];
      std::pair<double, int> distance{
          router_.Find(ShapeOf(form), buffer.sharding, need.sharding).cost, 0};
      for (size_t d = 0; d < need.windows.size(); ++d) {
        const Window& w = need.windows[d];
        distance.second += 2 * (buffer.shape[d] != w.length) +
                           (w.fill != Fill::kAny && w.fill != buffer.fills[d]);
      }
      if (distance < least) std::tie(least, nearest) = {distance, form};
    }
    return nearest;
  }

  // Returns a buffer that meets `need`: reshards, cuts windows, then masks.
  int Provide(int value, const Need& need) {
    int buffer = Nearest(value, need);
    const std::vector<Move>& moves =
        router_
            .Find(ShapeOf(buffer), plan_.buffers[buffer].sharding,
                  need.sharding)
            .moves;
    const int rank = need.windows.size();
    std::vector<bool> done(rank);
    bool reusable = true;
    const auto advance = [&](int next) {
      if (next != buffer && reusable) forms_[value].push_back(next);
      buffer = next;
    };
    const auto cut = [&](int d) {
      reusable &= need.windows[d].tiles;
      advance(Cut(buffer, d, need.sharding[d], need.windows[d]));
      done[d] = true;
    };
    for (auto move = moves.begin(); move != moves.end(); ++move) {
      const int d = move->dim;
      // A dimension's last slice can cut the op's window straight away.
      if (move->kind == StepKind::kExchange &&
          std::all_of(move, moves.end(), [&](const Move& later) {
            return later.result[d] == need.sharding[d];
          })) {
        cut(d);
      } else {
        advance(Apply(buffer, *move, Reduction::kNone));
      }
    }
    for (int d = 0; d < rank; ++d) {
      if (!done[d]) cut(d);
    }
    for (int d = 0; d < rank; ++d) advance(Mask(buffer, d, need.windows[d]));
    return buffer;
  }

  int Apply(int buffer, const Move& move, Reduction reduction) {
    const int64_t group = NumShards(mesh_, move.axes);
    const bool gathers =
        move.kind == StepKind::kAllGather || move.kind == StepKind::kAllToAll;
    const bool splits = move.kind == StepKind::kExchange ||
                        move.kind == StepKind::kReduceScatter ||
                        move.kind == StepKind::kAllToAll;
    const int split = move.kind == StepKind::kAllToAll ? move.to_dim : move.dim;
    if (splits) {
      const int64_t chunk =
          CeilDiv(ShapeOf(buffer)[split], NumShards(mesh_, move.result[split]));
      if (move.kind == StepKind::kExchange) {
        return Cut(buffer, split, move.result[split], Tiles(chunk));
      }
      // Uneven shards do not nest: ceil(n / a) is not b * ceil(n / (a * b)).
      buffer = Cut(buffer, split, plan_.buffers[buffer].sharding[split],
                   Tiles(chunk * group));
    }
    Buffer next = plan_.buffers[buffer];
    next.sharding = move.result;
    next.fills.assign(next.fills.size(), Fill::kAny);
    if (gathers) next.shape[move.dim] *= group;
    if (splits) next.shape[split] /= group;
    Step& step =
        AddStep(move.kind, buffer, std::move(next), move.axes, move.dim);
    step.to_dim = move.to_dim;
    step.reduction = reduction;
    return step.target;
  }

  // Gives each shard its window of `dim`. `axes` extend the buffer's own.
  int Cut(int buffer, int dim, Axes axes, const Window& window) {
    Buffer next = plan_.buffers[buffer];
    if (window.tiles && next.shape[dim] == window.length &&
        next.sharding[dim] == axes) {
      return buffer;
    }
    ExchangeRequest request;
    request.shards = NumShards(mesh_, axes);
    request.copies = request.shards / NumShards(mesh_, next.sharding[dim]);
    request.chunk = next.shape[dim];
    request.step = window.stride;
    request.offset = window.offset;
    request.length = window.length;
    request.segments = window.segments;
    if (request.segments.empty()) {
      request.segments = {{0, 0, ShapeOf(buffer)[dim]}};
    }
    std::shared_ptr<Exchange>& exchange = exchanges_[request];
    if (!exchange) exchange = std::make_shared<Exchange>(PlanExchange(request));
    next.sharding[dim] = axes;
    next.shape[dim] = window.length;
    next.fills.assign(next.fills.size(), Fill::kAny);
    Step& step =
        AddStep(StepKind::kExchange, buffer, std::move(next), axes, dim);
    step.exchange = exchange;
    return step.target;
  }

  int Mask(int buffer, int dim, const Window& window) {
    if (window.fill == Fill::kAny ||
        window.fill == plan_.buffers[buffer].fills[dim]) {
      return buffer;
    }
    Buffer next = plan_.buffers[buffer];
    // The corners belong to the padding of other dimensions too.
    for (Fill& fill : next.fills) {
      if (fill != window.fill) fill = Fill::kAny;
    }
    next.fills[dim] = window.fill;
    const Axes axes = next.sharding[dim];
    Step& step = AddStep(StepKind::kMask, buffer, std::move(next), axes, dim);
    step.fill = window.fill;
    step.stride = window.stride;
    step.offset = window.offset;
    return step.target;
  }

  Step& AddStep(StepKind kind, int source, Buffer target, const Axes& axes,
                int dim) {
    Step& step = plan_.steps.emplace_back();
    step.kind = kind;
    step.source = source;
    step.target = plan_.buffers.size();
    step.op = op_;
    step.before = before_;
    step.axes = axes;
    step.dim = dim;
    plan_.buffers.push_back(std::move(target));
    return step;
  }

  const Shape& ShapeOf(int buffer) const {
    return program_.values[plan_.buffers[buffer].value].shape;
  }

  const Program& program_;
  const Mesh& mesh_;
  Router router_;
  Plan plan_;
  // For each value: its buffers that any op may use, and its op's parent.
  std::vector<std::vector<int>> forms_;
  std::vector<int> scope_;
  std::map<ExchangeRequest, std::shared_ptr<Exchange>> exchanges_;
  int op_ = 0;
  int before_ = 0;
};

}  // namespace

Plan MakePlan(const Program& program) { return Planner(program).Run(); }

}  // namespace smalti::spmd
