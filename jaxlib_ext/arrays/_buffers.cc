// Python binding of the buffer check. `_buffers.pyi` documents it.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "jaxlib_ext/arrays/buffer_check.h"

namespace smalti::arrays {
namespace {

namespace py = pybind11;

// Ids repeat across platforms, so devices are numbered as they are met.
class Devices {
 public:
  int64_t Number(py::handle device) {
    return numbers_.attr("setdefault")(device, py::len(numbers_))
        .cast<int64_t>();
  }

  static std::string Name(py::handle device) {
    return py::str("{} ({!r})").format(device, device);
  }

 private:
  py::dict numbers_;
};

Buffer Describe(py::handle array, Devices& devices) {
  Buffer buffer;
  const py::module_ jax = py::module_::import("jax");
  if (!py::isinstance(array, jax.attr("Array")) ||
      py::isinstance(array, jax.attr("core").attr("Tracer"))) {
    buffer.misfit = py::str("a value of type {}")
                        .format(py::type::handle_of(array).attr("__name__"));
    return buffer;
  }
  // Unlike `devices()`, the sharding can be read once the array is deleted.
  const py::list holders(array.attr("sharding").attr("device_set"));
  if (holders.size() != 1) {
    buffer.misfit = py::str("one on {}").format(holders);
    return buffer;
  }
  buffer.device = devices.Number(holders[0]);
  buffer.device_name = Devices::Name(holders[0]);
  buffer.shape = array.attr("shape").cast<Shape>();
  buffer.dtype = py::str(array.attr("dtype"));
  buffer.deleted = array.attr("is_deleted")().cast<bool>();
  return buffer;
}

py::list CheckAndArrange(
    py::list arrays,
    const std::vector<std::tuple<py::object, Shape, int64_t>>& expected,
    const std::string& dtype, py::object same_bits) {
  Devices devices;
  std::vector<Slot> slots;
  for (const auto& [device, shape, shard] : expected) {
    slots.push_back(
        {devices.Number(device), Devices::Name(device), shape, shard});
  }
  std::vector<Buffer> buffers;
  for (py::handle array : arrays) buffers.push_back(Describe(array, devices));
  SameBits compare;
  if (!same_bits.is_none()) {
    compare = [&](size_t a, size_t b) {
      return same_bits(arrays[a], arrays[b]).cast<bool>();
    };
  }
  py::list arranged;
  for (size_t n : Arrange(slots, buffers, dtype, compare)) {
    arranged.append(arrays[n]);
  }
  return arranged;
}

}  // namespace

PYBIND11_MODULE(_buffers, m) { m.def("check_and_arrange", &CheckAndArrange); }

}  // namespace smalti::arrays
