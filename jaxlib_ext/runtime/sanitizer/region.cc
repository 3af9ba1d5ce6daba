#include "jaxlib_ext/runtime/sanitizer/region.h"

#include <algorithm>
#include <utility>

namespace smalti::runtime::sanitizer {
namespace {

// `stride` times an unknown in [low, high]: an index of one region, less an
// index of the other.
struct Term {
  int64_t stride;
  int64_t low;
  int64_t high;
};

int64_t FloorDivide(int64_t a, int64_t b) { return a / b - (a % b < 0); }

// Makes the first `count` terms, whose sum lies in [least, most], add up to
// `target`. Returns the first region's share of that sum. Taking the widest
// stride first leaves at most two candidates where the strides nest.
std::optional<int64_t> Solve(const Term* terms, size_t count, int64_t target,
                             int64_t least, int64_t most) {
  if (count == 0) return target == 0 ? std::optional<int64_t>(0) : std::nullopt;
  const auto [stride, low, high] = terms[count - 1];
  least -= low * stride;
  most -= high * stride;
  const int64_t last = std::min(high, FloorDivide(target - least, stride));
  for (int64_t x = std::max(low, -FloorDivide(most - target, stride));
       x <= last; ++x) {
    if (auto rest = Solve(terms, count - 1, target - x * stride, least, most)) {
      return *rest + std::max<int64_t>(x, 0) * stride;
    }
  }
  return std::nullopt;
}

}  // namespace

Region::Region(int64_t offset, std::vector<Dimension> dimensions)
    : begin_(offset), dimensions_(std::move(dimensions)) {
  int64_t span = 1;
  for (auto& [size, stride] : dimensions_) {
    if (stride < 0) {
      begin_ += (size - 1) * stride;
      stride = -stride;
    }
    span += (size - 1) * stride;
  }
  end_ = begin_ + span;
  std::sort(dimensions_.begin(), dimensions_.end(),
            [](Dimension a, Dimension b) { return a.stride < b.stride; });
  size_t kept = 0;
  for (const Dimension next : dimensions_) {
    if (next.size == 1 || next.stride == 0) continue;
    Dimension* inner = kept ? &dimensions_[kept - 1] : nullptr;
    if (inner && inner->size * inner->stride == next.stride) {
      inner->size *= next.size;
    } else {
      dimensions_[kept++] = next;
    }
  }
  dimensions_.resize(kept);
}

std::optional<int64_t> Region::Meet(const Region& other) const {
  if (end_ <= other.begin_ || other.end_ <= begin_) return std::nullopt;
  if (begin_ == other.begin_) return begin_;
  std::vector<Term> terms;
  const auto term = [&](int64_t stride) -> Term& {
    auto at = std::find_if(terms.begin(), terms.end(),
                           [&](const Term& t) { return t.stride >= stride; });
    if (at != terms.end() && at->stride == stride) return *at;
    return *terms.insert(at, {stride, 0, 0});
  };
  for (auto [size, stride] : dimensions_) term(stride).high += size - 1;
  for (auto [size, stride] : other.dimensions_) term(stride).low -= size - 1;
  const auto share = Solve(terms.data(), terms.size(), other.begin_ - begin_,
                           other.begin_ - other.end_ + 1, end_ - begin_ - 1);
  return share ? std::optional(begin_ + *share) : std::nullopt;
}

bool Region::Covers(const Region& other) const {
  if (other.begin_ < begin_ || end_ < other.end_) return false;
  const bool solid = dimensions_.size() == 1 && dimensions_[0].stride == 1;
  return solid || dimensions_ == other.dimensions_;
}

}  // namespace smalti::runtime::sanitizer
