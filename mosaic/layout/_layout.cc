// Python bindings of the layout library; _layout.pyi documents them.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "mosaic/layout/derive.h"
#include "mosaic/layout/layout.h"
#include "mosaic/layout/relation.h"
#include "mosaic/layout/relayout.h"
#include "mosaic/layout/solver.h"
#include "mosaic/layout/targets.h"
#include "mosaic/layout/tiling.h"

namespace smalti::layout {
namespace {

namespace py = pybind11;
using namespace py::literals;

template <typename T>
py::tuple Tuple(const std::vector<T>& items) {
  return py::tuple(py::cast(items, py::return_value_policy::copy));
}

py::tuple RegisterShape(const Layout& layout) {
  Shape shape;
  for (Axis axis : kPositionAxes) shape.push_back(layout.AxisSize(axis));
  return Tuple(shape);
}

void BindParts(py::module_& m) {
  py::enum_<Axis>(m, "Axis")
      .value("REGISTER", Axis::kRegister)
      .value("WARP", Axis::kWarp)
      .value("SUBLANE", Axis::kSublane)
      .value("LANE", Axis::kLane)
      .value("SLOT", Axis::kSlot);
  py::class_<Digit>(m, "Digit")
      .def(py::init<Axis, int64_t, int64_t>(), "axis"_a, "size"_a,
           "stride"_a = 1)
      .def_readonly("axis", &Digit::axis)
      .def_readonly("size", &Digit::size)
      .def_readonly("stride", &Digit::stride);
  py::class_<Dim>(m, "Dim")
      .def(py::init<std::vector<Digit>, int64_t>(), "digits"_a = py::tuple(),
           "offset"_a = 0)
      .def_static("uniform", &Dim::Uniform)
      .def_static("folded", &Dim::Folded)
      .def_property_readonly("digits",
                             [](const Dim& d) { return Tuple(d.digits); })
      .def_readonly("offset", &Dim::offset)
      .def_property_readonly("is_uniform", &Dim::uniform)
      .def_property_readonly("is_folded", &Dim::folded);
}

void BindLayout(py::module_& m) {
  using L = const Layout&;
  using S = const Shape&;
  py::class_<Layout>(m, "Layout")
      .def(py::init([](std::vector<Dim> dims, std::vector<Dim> implicit,
                       int64_t warps, int64_t sublanes, int64_t lanes) {
             return Layout(dims, {warps, sublanes, lanes}, implicit);
           }),
           "dims"_a, "implicit"_a = py::tuple(), py::kw_only(), "warps"_a = 1,
           "sublanes"_a = 1, "lanes"_a = 1)
      .def_property_readonly("rank", &Layout::rank)
      .def_property_readonly("dims", [](L l) { return Tuple(l.dims()); })
      .def_property_readonly("implicit",
                             [](L l) { return Tuple(l.implicit()); })
      .def_property_readonly("replicated",
                             [](L l) { return Tuple(l.replicated()); })
      .def_property_readonly("lane_dim", &LaneDim)
      .def_property_readonly("lanes",
                             [](L l) { return l.AxisSize(Axis::kLane); })
      .def_property_readonly("register_tile",
                             [](L l) { return Tuple(RegisterTile(l)); })
      .def_property_readonly("tile_shape",
                             [](L l) { return Tuple(l.TileShape()); })
      .def_property_readonly("register_shape", &RegisterShape)
      .def_property_readonly("positions", &Layout::Positions)
      .def("num_registers", &Layout::NumRegisters, "shape"_a)
      .def("wasted_positions", &Layout::WastedPositions, "shape"_a)
      .def(
          "locate",
          [](L l, S shape, const Index& index) {
            py::list places;
            for (const Place& place : l.LocateAll(shape, index)) {
              places.append(py::make_tuple(place.reg, place.position));
            }
            return places;
          },
          "shape"_a, "index"_a)
      .def(
          "element_at",
          [](L l, S shape, int64_t reg, int64_t position) -> py::object {
            const auto index = l.ElementAt(shape, {reg, position});
            if (!index) return py::none();
            return Tuple(*index);
          },
          "shape"_a, "register"_a, "position"_a)
      .def("transpose", &Transpose, "permutation"_a)
      .def("reduce", &Reduce, "dims"_a, "keepdims"_a = false)
      .def("broadcast", &Broadcast, "rank"_a, "dims"_a)
      .def("reshape", &Reshape, "old_shape"_a, "new_shape"_a)
      .def("__eq__", &Layout::operator==, py::is_operator())
      .def("__hash__", &Layout::Hash)
      .def("__str__", &Layout::ToString)
      .def("__repr__", [](L l) { return "Layout" + l.ToString(); });
}

void BindTargets(py::module_& m) {
  py::enum_<Implicit>(m, "Implicit")
      .value("NONE", Implicit::kNone)
      .value("MINOR", Implicit::kMinor)
      .value("SECOND_MINOR", Implicit::kSecondMinor)
      .value("BOTH", Implicit::kBoth);
  m.def("simd", &Simd, "rank"_a, "lane_dim"_a, "lanes"_a, "tile"_a);
  m.def(
      "tpu",
      [](int rank, int bitwidth, decltype(TpuOptions::offsets) offsets,
         std::optional<Implicit> implicit, std::optional<int64_t> rows,
         int64_t sublanes) {
        return Tpu(rank, {bitwidth, offsets, implicit, rows, sublanes});
      },
      "rank"_a, "bitwidth"_a = 32, py::kw_only(),
      "offsets"_a = py::make_tuple(0, 0), "implicit"_a = py::none(),
      "rows"_a = py::none(), "sublanes"_a = kTpuRegister.sublanes);
  m.def("wgmma", &Wgmma);
  m.def("strided", &Strided, "shape"_a, "vector"_a);
  m.def("splat", [](int rank) { return Splat(rank); }, "rank"_a);
  m.def("tiled", &Tiled, "rank"_a, "tiles"_a, "warp_dims"_a, "lane_dims"_a,
        "vector_dim"_a);
}

void BindTiling(py::module_& m) {
  m.def("tile", [](const Layout& layout, const Shape& shape) {
    py::list dims;
    for (const std::vector<Run>& runs : Tile(layout, shape)) {
      py::list tuples;
      for (const Run& run : runs) tuples.append(run.Key());
      dims.append(tuples);
    }
    return dims;
  });
  py::enum_<RelayoutKind>(m, "RelayoutKind")
      .value("FREE", RelayoutKind::kFree)
      .value("SELECT", RelayoutKind::kSelect)
      .value("REPACK", RelayoutKind::kRepack)
      .value("SUBLANES", RelayoutKind::kSublanes)
      .value("LANES", RelayoutKind::kLanes)
      .value("WARPS", RelayoutKind::kWarps)
      .value("IMPOSSIBLE", RelayoutKind::kImpossible);
  py::class_<Relayout>(m, "Relayout")
      .def_readonly("kind", &Relayout::kind)
      .def_property_readonly("moved",
                             [](const Relayout& r) { return Tuple(r.moved); })
      .def_readonly("cost", &Relayout::cost);
  m.def("classify_relayout", &ClassifyRelayout, "old"_a, "new"_a, "shape"_a);
}

void BindSolver(py::module_& m) {
  py::class_<Relation>(m, "Relation")
      .def_static("same", &Relation::Same)
      .def_static("transposed", &Relation::Transposed, "permutation"_a)
      .def_static("reduced", &Relation::Reduced, "dims"_a, "keepdims"_a = false)
      .def_static("broadcast", &Relation::Broadcasted, "dims"_a)
      .def_static("reshaped", &Relation::Reshaped, "old_shape"_a, "new_shape"_a)
      .def_static("accessed", &Relation::Accessed, "dims"_a)
      .def("holds", &Relation::Holds, "source"_a, "target"_a)
      .def("repair", &Relation::Repair, "source"_a, "target"_a);
  py::class_<Solver>(m, "Solver")
      .def(py::init<>())
      .def("add_variable", &Solver::AddVariable)
      .def("pin", &Solver::Pin)
      .def("relate", &Solver::Relate)
      .def("solve", [](Solver& solver) {
        const Solution solution = solver.Solve();
        py::list conflict, paid;
        for (const Demand& demand : solution.conflict) {
          conflict.append(py::make_tuple(demand.site, demand.text));
        }
        for (const Payment& payment : solution.relayouts) {
          paid.append(py::make_tuple(payment.relation, payment.cost));
        }
        return py::make_tuple(conflict, Tuple(solution.layouts), paid,
                              solution.cost, solution.optimal);
      });
}

}  // namespace

PYBIND11_MODULE(_layout, m) {
  BindParts(m);
  BindLayout(m);
  BindTargets(m);
  BindTiling(m);
  BindSolver(m);
}

}  // namespace smalti::layout
