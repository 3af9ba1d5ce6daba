// Checks per-device buffers against a sharding, and puts them in device order.

#ifndef SMALTI_JAXLIB_EXT_ARRAYS_BUFFER_CHECK_H_
#define SMALTI_JAXLIB_EXT_ARRAYS_BUFFER_CHECK_H_

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace smalti::arrays {

using Shape = std::vector<int64_t>;

// What one addressable device of the sharding must hold.
struct Slot {
  int64_t device = 0;
  std::string device_name;
  Shape shape;
  // Slots with the same number are replicas.
  int64_t shard = 0;
};

// A buffer that the caller gave.
struct Buffer {
  int64_t device = 0;
  std::string device_name;
  Shape shape;
  std::string dtype;
  bool deleted = false;
  // If it is not an array on one device: what it is instead.
  std::string misfit;
};

// Whether the buffers at two positions hold the same bits.
using SameBits = std::function<bool(size_t, size_t)>;

// Returns, for each slot, the position of its buffer. Throws
// std::invalid_argument with a line for every fault.
//
// An empty `dtype` stands for the one that most buffers have. Replicas are
// compared if `same_bits` is given.
std::vector<size_t> Arrange(const std::vector<Slot>& slots,
                            const std::vector<Buffer>& buffers,
                            std::string dtype, const SameBits& same_bits = {});

}  // namespace smalti::arrays

#endif  // SMALTI_JAXLIB_EXT_ARRAYS_BUFFER_CHECK_H_
