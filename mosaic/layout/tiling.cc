// The runs of tiles that hold a value.

#include "mosaic/layout/tiling.h"

#include <algorithm>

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

}  // namespace

std::vector<std::vector<Run>> Tile(const Layout& layout, const Shape& shape) {
  const Shape sizes = layout.ImplicitShape(shape);
  std::vector<std::vector<Run>> runs;
  for (int d = 0; d < layout.rank(); ++d) {
    runs.push_back(Runs(layout.dims()[d], sizes[d]));
  }
  return runs;
}

}  // namespace smalti::layout
