// A place in a running kernel, kept until a report needs it in words.

#ifndef JAXLIB_EXT_RUNTIME_SANITIZER_SITE_H_
#define JAXLIB_EXT_RUNTIME_SANITIZER_SITE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "jaxlib_ext/runtime/format.h"

namespace smalti::runtime::sanitizer {

using Integers = std::vector<int64_t>;

struct Site {
  std::string Text() const {
    const std::string text = Format(format, values.data());
    return device < 0 ? text : text + " on device " + std::to_string(device);
  }

  const char* format = "";  // In the kernel's code, which outlives the call.
  Integers values;
  int64_t device = -1;  // If the call has several.
};

// The index in `shape` of the element that is `flat` in row-major order.
inline Integers Unravel(int64_t flat, const Integers& shape) {
  Integers index(shape.size());
  for (size_t d = shape.size(); d-- > 0; flat /= shape[d]) {
    index[d] = flat % shape[d];
  }
  return index;
}

inline std::string IndexText(const Integers& index) {
  std::string text;
  for (int64_t i : index) {
    text += (text.empty() ? "" : ", ") + std::to_string(i);
  }
  return "[" + text + "]";
}

}  // namespace smalti::runtime::sanitizer

#endif  // JAXLIB_EXT_RUNTIME_SANITIZER_SITE_H_
