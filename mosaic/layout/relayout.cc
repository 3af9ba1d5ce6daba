// Classifies a relayout by comparing the two layouts' digits on each axis.

#include "mosaic/layout/relayout.h"

#include <algorithm>
#include <limits>

#include "mosaic/layout/util.h"

namespace smalti::layout {
namespace {

struct Price {
  Axis axis;
  RelayoutKind kind;
  double per_register;
};

constexpr double kSelectPrice = 1;
constexpr Price kPrices[] = {{Axis::kSlot, RelayoutKind::kRepack, 2},
                             {Axis::kSublane, RelayoutKind::kSublanes, 3},
                             {Axis::kLane, RelayoutKind::kLanes, 8},
                             {Axis::kWarp, RelayoutKind::kWarps, 32}};

// A digit as a function of the coordinate i, 0 <= i < count, of the dimensions
// `first_dim` to `dim` flattened. It spans strides [low, high) of its axis.
struct Field {
  int first_dim, dim;
  int64_t count, offset, divisor, low, high;

  int64_t size() const { return high / low; }
  int64_t operator()(int64_t i) const {
    return (i + offset) / divisor % size();
  }
  bool constant() const {
    return offset / divisor == (offset + count - 1) / divisor;
  }
  bool SplitsAt(int64_t stride) const {
    return stride % low == 0 && high % stride == 0;
  }
  Field Part(int64_t from, int64_t to) const {
    return {first_dim, dim, count, offset, divisor * (from / low), from, to};
  }
};

std::vector<Field> Fields(const Layout& layout, const Shape& shape, Axis axis) {
  const Shape sizes = layout.ImplicitShape(shape);
  std::vector<Field> fields;
  for (int d = 0, first = 0; d < static_cast<int>(sizes.size()); ++d) {
    const Dim& dim = d < layout.rank() ? layout.dims()[d]
                                       : layout.implicit()[d - layout.rank()];
    int64_t divisor = 1;
    for (const Digit& digit : dim.digits) {
      if (digit.axis == axis) {
        fields.push_back({first, d, sizes[d], dim.offset, divisor, digit.stride,
                          digit.stride * digit.size});
      }
      divisor *= digit.size;
    }
    if (!dim.folded()) first = d + 1;
  }
  return fields;
}

// Whether two fields of one size are the same function.
bool Agree(const Field& a, const Field& b) {
  if (a(0) != b(0)) return false;
  if (a.constant() || b.constant()) return a.constant() && b.constant();
  if (a.dim != b.dim || a.first_dim != b.first_dim) return false;
  // Each counts up at regular steps, so the first two steps decide.
  const int64_t step = a.divisor - a.offset % a.divisor;
  if (step != b.divisor - b.offset % b.divisor) return false;
  return a.divisor == b.divisor ||
         step + std::min(a.divisor, b.divisor) >= a.count;
}

// Whether `others` put every element where `field` does, on its part of the
// axis.
bool Matched(const Field& field, const std::vector<Field>& others) {
  int64_t covered = 1;
  for (const Field& other : others) {
    const int64_t low = std::max(field.low, other.low);
    const int64_t high = std::min(field.high, other.high);
    if (low >= high) continue;
    for (int64_t stride : {low, high}) {
      if (!field.SplitsAt(stride) || !other.SplitsAt(stride)) return false;
    }
    if (!Agree(field.Part(low, high), other.Part(low, high))) return false;
    covered *= high / low;
  }
  return covered == field.size();
}

// Whether a field of the new layout puts elements of several old registers in
// one. It can only do so where the old layout, `held`, is replicated.
bool Blends(const Field& field, const std::vector<Field>& held,
            const Layout& from) {
  if (field.constant()) return false;
  if (std::all_of(from.dims().begin() + field.first_dim,
                  from.dims().begin() + field.dim + 1,
                  [](const Dim& dim) { return dim.uniform(); })) {
    return false;
  }
  // Only the low part of a digit varies over a short dimension.
  int64_t high = field.high;
  for (const Field& other : held) {
    if (field.low < other.high && other.high < high &&
        field.SplitsAt(other.high) && field.Part(other.high, high).constant()) {
      high = other.high;
    }
  }
  return !Matched(field.Part(field.low, high), held);
}

bool Possible(const Layout& from, const Layout& to, const Shape& shape) {
  for (int d = 0; d < to.rank(); ++d) {
    if (to.dims()[d].uniform() && !from.dims()[d].uniform() && shape[d] > 1) {
      return false;
    }
  }
  return true;
}

}  // namespace

Relayout ClassifyRelayout(const Layout& from, const Layout& to,
                          const Shape& shape) {
  const int64_t registers =
      std::max(from.NumRegisters(shape), to.NumRegisters(shape));
  Relayout result;
  if (registers == 0 || from == to) return result;
  if (!Possible(from, to, shape)) {
    return {
        RelayoutKind::kImpossible, {}, std::numeric_limits<double>::infinity()};
  }
  bool blends = false;
  for (const Price& price : kPrices) {
    const std::vector<Field> held = Fields(from, shape, price.axis);
    const std::vector<Field> wanted = Fields(to, shape, price.axis);
    bool moves = price.axis != Axis::kSlot &&
                 from.AxisSize(price.axis) != to.AxisSize(price.axis);
    for (const Field& field : held) moves |= !Matched(field, wanted);
    for (const Field& field : wanted) blends |= Blends(field, held, from);
    if (!moves) continue;
    result.kind = price.kind;
    result.moved.push_back(price.axis);
    result.cost += price.per_register * registers;
  }
  if (result.moved.empty() && blends) {
    return {RelayoutKind::kSelect, {}, kSelectPrice * registers};
  }
  return result;
}

}  // namespace smalti::layout
