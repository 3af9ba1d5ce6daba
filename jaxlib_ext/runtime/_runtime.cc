// Python bindings of the runtime; _runtime.pyi describes them.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "jaxlib_ext/runtime/abi.h"
#include "jaxlib_ext/runtime/handlers.h"
#include "jaxlib_ext/runtime/kernel.h"
#include "jaxlib_ext/runtime/rendezvous.h"
#include "jaxlib_ext/runtime/sanitizer/probes.h"

namespace smalti::runtime {

namespace py = pybind11;

PYBIND11_MODULE(_runtime, m) {
  py::class_<Kernel, std::shared_ptr<Kernel>>(m, "Kernel")
      .def_property_readonly("entry",
                             [](const Kernel& kernel) {
                               return reinterpret_cast<uintptr_t>(kernel.main);
                             })
      .def_readonly("name", &Kernel::name)
      .def_readonly("arena_bytes", &Kernel::arena_bytes)
      .def_readonly("max_workers", &Kernel::max_workers)
      .def_readonly("collective", &Kernel::collective);
  m.def("register_kernel", [](std::string key, std::string name,
                              uintptr_t entry, int64_t arena_bytes,
                              int64_t zeroed_bytes, int64_t max_workers,
                              bool collective) {
    return RegisterKernel({key, name, reinterpret_cast<Main>(entry),
                           arena_bytes, zeroed_bytes, max_workers, collective});
  });
  m.def("find_kernel", &FindKernel);
  m.def("take_dead_entries", &TakeDeadEntries);
  m.def("abi_symbols", &AbiSymbols);
  m.def("race_found", &sanitizer::RaceFound);
  m.def("set_max_threads", &SetMaxThreads);
  m.def("set_rendezvous_patience", [](int64_t milliseconds) {
    SetRendezvousPatience(std::chrono::milliseconds(milliseconds));
  });
  m.def("handlers", [] {
    const Handlers handlers = GetHandlers();
    py::dict capsules;
    capsules["type_id"] = py::capsule(handlers.site_type_id);
    capsules["type_info"] = py::capsule(handlers.site_type_info);
    capsules["instantiate"] = py::capsule(handlers.instantiate);
    capsules["execute"] = py::capsule(handlers.execute);
    capsules["execute_sharded"] = py::capsule(handlers.execute_sharded);
    capsules["execute_collective"] = py::capsule(handlers.execute_collective);
    return capsules;
  });
}

}  // namespace smalti::runtime
