// Every fault is collected before any is reported, so one error shows them all.

#include "jaxlib_ext/arrays/buffer_check.h"

#include <map>
#include <sstream>
#include <stdexcept>
#include <utility>

namespace smalti::arrays {
namespace {

// As Python prints a tuple.
std::string Show(const Shape& shape) {
  std::string text = "(";
  for (size_t d = 0; d < shape.size(); ++d) {
    text += (d ? ", " : "") + std::to_string(shape[d]);
  }
  return text + (shape.size() == 1 ? ",)" : ")");
}

std::string CommonestDtype(const std::vector<Buffer>& buffers) {
  std::map<std::string, int> counts;
  for (const Buffer& buffer : buffers) {
    if (buffer.misfit.empty()) ++counts[buffer.dtype];
  }
  std::string commonest;
  for (const Buffer& buffer : buffers) {
    if (counts[buffer.dtype] > counts[commonest]) commonest = buffer.dtype;
  }
  return commonest;
}

class Faults {
 public:
  template <typename... Parts>
  void Add(const Parts&... parts) {
    ((text_ << "\n  ") << ... << parts);
    ++count_;
  }

  int count() const { return count_; }

  void ThrowIfAny() const {
    if (count_ == 0) return;
    throw std::invalid_argument("the buffers do not fit the sharding:" +
                                text_.str());
  }

 private:
  std::ostringstream text_;
  int count_ = 0;
};

void CheckBuffer(const Slot& slot, const Buffer& buffer,
                 const std::string& dtype, Faults& faults) {
  if (buffer.deleted) {
    faults.Add(slot.device_name,
               ": expected a live buffer, found a deleted one");
  }
  if (buffer.shape != slot.shape) {
    faults.Add(slot.device_name, ": expected shape ", Show(slot.shape),
               ", found ", Show(buffer.shape));
  }
  if (buffer.dtype != dtype) {
    faults.Add(slot.device_name, ": expected dtype ", dtype, ", found ",
               buffer.dtype);
  }
}

}  // namespace

std::vector<size_t> Arrange(const std::vector<Slot>& slots,
                            const std::vector<Buffer>& buffers,
                            std::string dtype, const SameBits& same_bits) {
  if (dtype.empty()) dtype = CommonestDtype(buffers);
  Faults faults;
  if (buffers.size() != slots.size()) {
    faults.Add("expected ", slots.size(),
               " buffers, one for each addressable device, found ",
               buffers.size());
  }

  std::map<int64_t, std::vector<size_t>> on_device;
  for (const Slot& slot : slots) on_device[slot.device];
  for (size_t n = 0; n < buffers.size(); ++n) {
    const Buffer& buffer = buffers[n];
    const auto found = on_device.find(buffer.device);
    if (!buffer.misfit.empty()) {
      faults.Add("arrays[", n, "]: expected an array on one device, found ",
                 buffer.misfit);
    } else if (found == on_device.end()) {
      faults.Add(buffer.device_name, ": expected no buffer, as it is not an ",
                 "addressable device of the sharding, found arrays[", n, "]");
    } else {
      found->second.push_back(n);
    }
  }

  std::vector<size_t> order;
  std::map<int64_t, size_t> first_replica;
  for (const Slot& slot : slots) {
    const std::vector<size_t>& held = on_device[slot.device];
    const int before = faults.count();
    if (held.empty()) {
      faults.Add(slot.device_name, ": missing: expected a buffer of shape ",
                 Show(slot.shape), ", found none");
    } else if (held.size() > 1) {
      faults.Add(slot.device_name, ": repeated: expected one buffer, found ",
                 held.size());
    }
    for (size_t n : held) CheckBuffer(slot, buffers[n], dtype, faults);
    if (faults.count() > before) continue;
    order.push_back(held[0]);
    const auto [first, is_first] = first_replica.emplace(slot.shard, held[0]);
    if (same_bits && !is_first && !same_bits(first->second, held[0])) {
      faults.Add(slot.device_name, ": expected the values of its replica on ",
                 buffers[first->second].device_name, ", found different ones");
    }
  }
  faults.ThrowIfAny();
  return order;
}

}  // namespace smalti::arrays
