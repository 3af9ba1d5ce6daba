// Python bindings of the runtime; _runtime.pyi describes them.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>

#include "jaxlib_ext/runtime/abi.h"
#include "jaxlib_ext/runtime/execution.h"
#include "jaxlib_ext/runtime/handlers.h"
#include "jaxlib_ext/runtime/host.h"
#include "jaxlib_ext/runtime/interrupt.h"
#include "jaxlib_ext/runtime/kernel.h"
#include "jaxlib_ext/runtime/sanitizer/probes.h"

namespace smalti::runtime {

namespace py = pybind11;

namespace {

// See set_interrupt_policy and set_host_function in _runtime.pyi.
py::handle on_interrupt, on_callback;

// Has the main thread raise `exception` as soon as it runs Python code again.
void RaiseLater(py::object exception) {
  Py_AddPendingCall(
      [](void* argument) {
        const auto raised =
            py::reinterpret_steal<py::object>(static_cast<PyObject*>(argument));
        PyErr_SetObject(py::type::handle_of(raised).ptr(), raised.ptr());
        return -1;
      },
      exception.release().ptr());
}

// `raised` is what the signal's handler has raised, if it has run and did.
bool AskInterruptPolicy(py::object raised) {
  // A second signal may interrupt the policy itself.
  while (true) {
    try {
      // On the main thread this runs the program's handler.
      if (PyErr_CheckSignals() < 0) throw py::error_already_set();
      const bool stops = on_interrupt(static_cast<bool>(raised)).cast<bool>();
      if (raised) RaiseLater(raised);
      return stops;
    } catch (py::error_already_set& error) {
      if (std::exchange(raised, error.value())) break;
    }
  }
  RaiseLater(raised);
  return true;
}

bool InterruptStopsKernels() {
  const py::gil_scoped_acquire gil;
  return AskInterruptPolicy({});
}

Outcome CallPython(int64_t table, int64_t index, std::string& data) {
  const py::gil_scoped_acquire gil;
  try {
    const py::object result = on_callback(table, index, py::bytes(data));
    data = result.cast<std::string>();
    if (py::isinstance<py::bytes>(result)) return std::nullopt;
    return Failure{Failure::kKernel, data};
  } catch (py::error_already_set& error) {
    const Failure failure{Failure::kInterrupted, error.what()};
    AskInterruptPolicy(error.value());
    return failure;
  }
}

std::shared_ptr<Execution> ExecutionOf(const std::string& bytes) {
  Execution::Id id;
  if (bytes.size() != sizeof(id)) throw py::value_error("no execution's id");
  std::memcpy(&id, bytes.data(), sizeof(id));
  return Execution::Get(id);
}

}  // namespace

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
  m.def("register_kernel",
        [](std::string key, std::string name, uintptr_t entry,
           int64_t arena_bytes, ArenaRanges zeroed, int64_t max_workers,
           bool collective, std::vector<size_t> awaited) {
          return RegisterKernel({key, name, reinterpret_cast<Main>(entry),
                                 arena_bytes, std::move(zeroed), max_workers,
                                 collective, std::move(awaited)});
        });
  m.def("find_kernel", &FindKernel);
  m.def("take_dead_entries", &TakeDeadEntries);
  m.def("abi_symbols", &AbiSymbols);
  m.def("race_found", &sanitizer::RaceFound);
  m.def("set_max_threads", &SetMaxThreads);
  m.def("set_interrupt_policy", [](py::object policy) {
    if (policy.is_none()) return SetInterruptPolicy(nullptr);
    on_interrupt = policy.release();
    SetInterruptPolicy(&InterruptStopsKernels);
  });
  m.def("set_host_function", [](py::object function) {
    if (function.is_none()) return SetHostFunction(nullptr);
    on_callback = function.release();
    SetHostFunction(&CallPython);
  });
  m.def("stop_signalled_kernels", &InterruptWatch::StopSignalled);
  m.attr("EXECUTION_ID_BYTES") = sizeof(Execution::Id);
  m.def("execution_has_failed", [](const std::string& id) {
    return ExecutionOf(id)->first_stopped() < 0;
  });
  m.def("fail_execution", [](const std::string& id, std::string message) {
    ExecutionOf(id)->FailAll({Failure::kKernel, std::move(message)});
  });
  m.def("live_executions", &Execution::LiveCount);
  m.def("handlers", [] {
    const Handlers handlers = GetHandlers();
    py::dict capsules;
    capsules["type_id"] = py::capsule(handlers.site_type_id);
    capsules["type_info"] = py::capsule(handlers.site_type_info);
    capsules["instantiate"] = py::capsule(handlers.instantiate);
    capsules["execute"] = py::dict();
    for (const auto& [target, handler] : handlers.execute) {
      capsules["execute"][target.c_str()] = py::capsule(handler);
    }
    return capsules;
  });
}

}  // namespace smalti::runtime
