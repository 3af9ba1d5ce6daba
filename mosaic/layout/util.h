// Argument checks and index arithmetic shared by the layout library.

#ifndef SMALTI_MOSAIC_LAYOUT_UTIL_H_
#define SMALTI_MOSAIC_LAYOUT_UTIL_H_

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace smalti::layout {

template <typename... Parts>
std::string Concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

template <typename... Parts>
void Require(bool condition, const Parts&... message) {
  if (!condition) throw std::invalid_argument(Concat(message...));
}

// Leaves room to add any two results, so that sums need no check.
inline int64_t Multiply(int64_t a, int64_t b) {
  int64_t product;
  Require(!__builtin_mul_overflow(a, b, &product) && product < int64_t{1} << 60,
          "a size is too large: ", a, " * ", b);
  return product;
}

inline int64_t Product(const std::vector<int64_t>& sizes) {
  int64_t product = 1;
  for (int64_t size : sizes) product = Multiply(product, size);
  return product;
}

}  // namespace smalti::layout

#endif  // SMALTI_MOSAIC_LAYOUT_UTIL_H_
