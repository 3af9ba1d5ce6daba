// Python bindings of the planner. `_planner.pyi` documents them.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <tuple>

#include "xla_spmd/planner/memory.h"
#include "xla_spmd/planner/planner.h"

namespace smalti::spmd {
namespace {

namespace py = pybind11;

template <typename T>
T Get(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

// Reads the dataclasses of `rule.py`.
Rule ToRule(py::handle source) {
  Rule rule;
  rule.priority = Get<Priority>(source, "priority");
  rule.padding = Get<Padding>(source, "padding");
  for (py::handle f : source.attr("factors")) {
    rule.factors.push_back(
        {Get<int64_t>(f, "size"), Get<Reduction>(f, "reduction")});
  }
  for (py::handle tensor : source.attr("tensors")) {
    std::vector<Dim>& dims = rule.tensors.emplace_back();
    for (py::handle d : tensor) {
      Dim& dim = dims.emplace_back();
      if (d.is_none()) continue;
      dim = {Get<int>(d, "factor"),     Get<int64_t>(d, "scale"),
             Get<int64_t>(d, "offset"), Get<int64_t>(d, "halo"),
             Get<bool>(d, "reversed"),  {},
             Get<Fill>(d, "fill"),      Get<bool>(d, "lends")};
      for (auto [from, to, count] :
           Get<std::vector<std::array<int64_t, 3>>>(d, "segments")) {
        dim.segments.push_back({from, to, count});
      }
    }
  }
  return rule;
}

Program ToProgram(
    Mesh mesh, py::list rules, std::vector<std::pair<Shape, int64_t>> values,
    std::vector<std::tuple<int, std::vector<int>, int, int, int>> ops,
    std::vector<std::tuple<int, int, Axes>> pins,
    std::vector<std::pair<int, int>> ties) {
  if (mesh.size() > kMaxAxes) throw py::value_error("too many mesh axes");
  Program program;
  program.mesh = std::move(mesh);
  for (py::handle rule : rules) program.rules.push_back(ToRule(rule));
  for (auto& [shape, size] : values) program.values.push_back({shape, size});
  for (auto& [rule, tensors, operands, parent, anchor] : ops) {
    program.ops.push_back({rule, tensors, operands, parent, anchor});
    const auto& dims = program.rules.at(rule).tensors;
    bool fits = dims.size() == tensors.size();
    for (size_t t = 0; fits && t < tensors.size(); ++t) {
      fits = dims[t].size() == program.values.at(tensors[t]).shape.size();
    }
    if (!fits) throw py::value_error("a sharding rule does not fit its op");
  }
  for (auto& [value, dim, axes] : pins) {
    program.pins.push_back({value, dim, axes});
  }
  for (auto [value, leader] : ties) program.ties.push_back({value, leader});
  return program;
}

std::vector<std::array<int64_t, 5>> Pieces(const Round& round) {
  std::vector<std::array<int64_t, 5>> pieces;
  for (const Piece& p : round.pieces) {
    pieces.push_back({p.sender, p.receiver, p.source, p.target, p.count});
  }
  return pieces;
}

std::vector<int64_t> SentWidths(const Exchange& exchange) {
  std::vector<int64_t> widths;
  for (const Round& round : exchange.rounds) {
    if (!round.local) widths.push_back(round.width);
  }
  return widths;
}

}  // namespace

PYBIND11_MODULE(_planner, m) {
  py::enum_<Reduction>(m, "Reduction")
      .value("NONE", Reduction::kNone)
      .value("SUM", Reduction::kSum)
      .value("PRODUCT", Reduction::kProduct)
      .value("MAX", Reduction::kMax)
      .value("MIN", Reduction::kMin)
      .value("AND", Reduction::kAnd)
      .value("OR", Reduction::kOr)
      .value("XOR", Reduction::kXor)
      .value("PICK", Reduction::kPick);
  py::enum_<Fill>(m, "Fill")
      .value("ANY", Fill::kAny)
      .value("ZERO", Fill::kZero)
      .value("ONE", Fill::kOne)
      .value("LOWEST", Fill::kLowest)
      .value("HIGHEST", Fill::kHighest)
      .value("ALL_BITS", Fill::kAllBits);
  py::enum_<Padding>(m, "Padding")
      .value("SCRAMBLES", Padding::kScrambles)
      .value("KEEPS_ZERO", Padding::kKeepsZero)
      .value("KEEPS", Padding::kKeeps);
  py::enum_<Priority>(m, "Priority")
      .value("PASS_THROUGH", Priority::kPassThrough)
      .value("CONTRACTION", Priority::kContraction)
      .value("BROADCAST", Priority::kBroadcast);
  py::enum_<StepKind>(m, "StepKind")
      .value("EXCHANGE", StepKind::kExchange)
      .value("PERMUTE", StepKind::kPermute)
      .value("ALL_TO_ALL", StepKind::kAllToAll)
      .value("REDUCE_SCATTER", StepKind::kReduceScatter)
      .value("ALL_REDUCE", StepKind::kAllReduce)
      .value("ALL_GATHER", StepKind::kAllGather)
      .value("BROADCAST", StepKind::kBroadcast)
      .value("MASK", StepKind::kMask);

  py::class_<Round>(m, "Round")
      .def_property_readonly("pieces", &Pieces)
      .def_readonly("width", &Round::width)
      .def_readonly("local", &Round::local)
      .def_readonly("source", &Round::source)
      .def_readonly("target", &Round::target);
  py::class_<Exchange, std::shared_ptr<Exchange>>(m, "Exchange")
      .def_readonly("rounds", &Exchange::rounds)
      .def_property_readonly("sent_widths", &SentWidths)
      .def_readonly("aligned", &Exchange::aligned);
  py::class_<Buffer>(m, "Buffer")
      .def_readonly("value", &Buffer::value)
      .def_readonly("sharding", &Buffer::sharding)
      .def_readonly("shape", &Buffer::shape)
      .def_readonly("fills", &Buffer::fills);
  py::class_<Step>(m, "Step")
      .def_readonly("kind", &Step::kind)
      .def_readonly("source", &Step::source)
      .def_readonly("target", &Step::target)
      .def_readonly("op", &Step::op)
      .def_readonly("before", &Step::before)
      .def_readonly("axes", &Step::axes)
      .def_readonly("dim", &Step::dim)
      .def_readonly("to_dim", &Step::to_dim)
      .def_readonly("reduction", &Step::reduction)
      .def_readonly("exchange", &Step::exchange)
      .def_readonly("fill", &Step::fill)
      .def_readonly("stride", &Step::stride)
      .def_readonly("offset", &Step::offset);
  py::class_<Program>(m, "Program").def(py::init(&ToProgram));
  py::class_<Plan>(m, "Plan")
      .def(py::init(&MakePlan))
      .def_readonly("steps", &Plan::steps)
      .def("sharding", [](const Plan& p, int v) { return p.shardings.at(v); })
      .def("inherited", [](const Plan& p, int v) { return p.inherited.at(v); })
      .def("buffer", [](const Plan& p, int b) { return p.buffers.at(b); })
      .def("axes", [](const Plan& p, int op) { return p.ops.at(op).axes; })
      .def("buffers",
           [](const Plan& p, int op) { return p.ops.at(op).buffers; });
  m.def("peak_bytes", &PeakBytes);
  m.def("permute_pairs", &PermutePairs);
}

}  // namespace smalti::spmd
