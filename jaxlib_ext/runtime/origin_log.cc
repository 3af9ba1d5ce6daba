#include "jaxlib_ext/runtime/origin_log.h"

#include <functional>
#include <numeric>
#include <utility>

#include "jaxlib_ext/runtime/sanitizer/site.h"

namespace smalti::runtime {

int64_t OriginLog::Add(std::string place, std::vector<int64_t> shape) {
  const int64_t first = next_;
  next_ -= std::accumulate(shape.begin(), shape.end(), int64_t{1},
                           std::multiplies<>());
  tiles_[first] = {std::move(place), std::move(shape)};
  return first;
}

std::string OriginLog::Describe(int64_t number) const {
  if (number <= next_) return "";
  const auto& [first, tile] = *tiles_.lower_bound(number);
  if (tile.shape.empty()) return tile.place;
  return tile.place + ", at element " +
         sanitizer::IndexText(sanitizer::Unravel(first - number, tile.shape));
}

}  // namespace smalti::runtime
