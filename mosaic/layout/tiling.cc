// The loop form and the listed form of a value's registers.

#include "mosaic/layout/tiling.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "mosaic/layout/util.h"

namespace smalti::layout {
namespace {

std::vector<Run> Runs(const Dim& dim, int64_t size) {
  std::vector<Run> runs;
  if (size == 0) return runs;
  const int64_t step = dim.Extent();
  int64_t start = -dim.offset;
  if (start < 0) {
    runs.push_back({start, 1, step, -start, std::min(step, size - start) - 1});
    start += step;
  }
  if (const int64_t whole = (size - start) / step; whole > 0) {
    runs.push_back({start, whole, step, 0, step - 1});
    start += whole * step;
  }
  if (start < size) runs.push_back({start, 1, step, 0, size - start - 1});
  return runs;
}

bool IsFirstCopy(const Layout& layout, int64_t position) {
  const PerAxis coordinates = layout.Coordinates(position);
  for (const Digit& digit : layout.replicated()) {
    if (coordinates[digit.axis] / digit.stride % digit.size != 0) return false;
  }
  return true;
}

}  // namespace

std::vector<std::vector<Run>> Tile(const Layout& layout, const Shape& shape) {
  const Shape sizes = layout.ImplicitShape(shape);
  std::vector<std::vector<Run>> runs;
  for (int d = 0; d < layout.rank(); ++d) {
    runs.push_back(Runs(layout.dims()[d], sizes[d]));
  }
  return runs;
}

void RequireListable(const Layout& layout, int64_t rows) {
  Require(Multiply(rows, layout.Positions()) <= 1 << 26, rows,
          " registers are too many to list; use the loop form");
}

RegisterList ListRegisters(const Layout& layout, const Shape& shape,
                           const std::optional<Shape>& bounds) {
  const Shape& limits = bounds ? *bounds : shape;
  Require(limits.size() == shape.size(), "the bounds have rank ", limits.size(),
          ", but the shape has rank ", shape.size());
  // The same places, with a tile for each step along a uniform dimension.
  std::vector<Dim> dims = layout.dims();
  for (Dim& dim : dims) {
    if (dim.uniform()) dim = Dim{};
  }
  const Layout spread(std::move(dims), layout.hardware(), layout.implicit());
  const int64_t rows = spread.NumRegisters(shape);
  RequireListable(layout, rows);

  const Shape sizes = layout.ImplicitShape(shape);
  Shape steps, tiles;
  for (int d = 0; d < layout.rank(); ++d) {
    steps.push_back(spread.dims()[d].Tiles(sizes[d]));
    tiles.push_back(layout.dims()[d].Tiles(sizes[d]));
  }
  const int64_t per_tile = layout.AxisSize(Axis::kRegister);
  RegisterList list;
  for (int64_t row = 0; row < rows; ++row) {
    Index tile = Unflatten(row / per_tile, steps);
    for (int d = 0; d < layout.rank(); ++d) tile[d] %= tiles[d];
    list.registers.push_back(Flatten(tile, tiles) * per_tile + row % per_tile);
    for (int64_t position = 0; position < layout.Positions(); ++position) {
      const auto index = spread.ElementAt(shape, {row, position});
      list.elements.push_back(index ? Flatten(*index, shape) : -1);
      list.mask.push_back(index && IsFirstCopy(layout, position) &&
                          std::equal(index->begin(), index->end(),
                                     limits.begin(), std::less<>()));
    }
  }
  return list;
}

}  // namespace smalti::layout
