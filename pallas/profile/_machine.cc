// Python bindings of the machine; _machine.pyi documents them.

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>
#include <memory>
#include <tuple>

#include "pallas/profile/machine.h"

namespace smalti::profile {
namespace {

namespace py = pybind11;

template <typename T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;
using HoldTuple = std::tuple<int32_t, double, double>;
using CostTuple = std::tuple<double, double, std::vector<HoldTuple>>;

template <typename Item, typename T>
std::vector<Item> Items(const Array<T>& array) {
  std::vector<Item> items(array.nbytes() / sizeof(Item));
  if (!items.empty()) {
    std::memcpy(items.data(), array.data(), items.size() * sizeof(Item));
  }
  return items;
}

std::unique_ptr<Machine> Make(const Array<int32_t>& code,
                              const Array<int64_t>& registers,
                              const Array<int64_t>& memory,
                              const std::vector<CostTuple>& costs,
                              int32_t units, int32_t sites, size_t max_events) {
  Program program{Items<Instruction>(code),
                  Items<int64_t>(registers),
                  Items<int64_t>(memory),
                  {},
                  units,
                  sites};
  for (const auto& [each, latency, holds] : costs) {
    Cost& cost = program.costs.emplace_back(Cost{each, latency, {}});
    for (const auto& [unit, fixed, per_quantity] : holds) {
      cost.holds.push_back({unit, fixed, per_quantity});
    }
  }
  return std::make_unique<Machine>(std::move(program), max_events);
}

py::list Tallies(const std::vector<Tally>& tallies) {
  py::list list;
  for (const Tally& t : tallies) {
    list.append(py::make_tuple(t.count, t.quantity, t.time));
  }
  return list;
}

py::list Events(const Machine& machine) {
  py::list list;
  for (const Event& e : machine.events()) {
    list.append(py::make_tuple(e.agent, e.what, e.start, e.end, e.quantity));
  }
  return list;
}

py::list Agents(const Machine& machine) {
  py::list list;
  for (const Origin& o : machine.origins()) {
    list.append(py::make_tuple(o.parent, o.pc, o.index));
  }
  return list;
}

}  // namespace

PYBIND11_MODULE(_machine, m) {
  m.attr("UNKNOWN") = kUnknown;
#define X(name) #name,
  m.attr("OPCODES") = std::vector<std::string>{SMALTI_OPCODES(X)};
#undef X
  py::class_<Machine>(m, "Machine")
      .def(py::init(&Make))
      .def("advance", &Machine::Advance,
           py::call_guard<py::gil_scoped_release>())
      .def("time", &Machine::time)
      .def("tasks", [](const Machine& self) { return Tallies(self.tasks()); })
      .def("sites", [](const Machine& self) { return Tallies(self.sites()); })
      .def("events", &Events)
      .def("agents", &Agents);
}

}  // namespace smalti::profile
