// Cuts a value into loops over register tiles, with masks at the edges.
//
// A store's value, mask and edge mask all go through one tiling, over the
// layout's implicit shape, so they cannot be cut differently at any rank.

#ifndef SMALTI_MOSAIC_LAYOUT_TILING_H_
#define SMALTI_MOSAIC_LAYOUT_TILING_H_

#include <cstdint>
#include <vector>

#include "mosaic/layout/layout.h"

namespace smalti::layout {

// `count` tiles along one dimension. Position p of the ith is the element
// `start + i * step + p`, and is live if `first <= p <= last`. `step` is the
// extent of a tile. Under an offset the first `start` is negative.
struct Run {
  int64_t start, count, step, first, last;

  auto Key() const { return std::tie(start, count, step, first, last); }
  bool operator==(const Run& other) const { return Key() == other.Key(); }
};

// For each dimension of `shape`, at most three runs: a partial head, whole
// tiles, a partial tail. A folded dimension has one step, and the next one runs
// over both. A uniform one steps by one element, on the same registers.
std::vector<std::vector<Run>> Tile(const Layout& layout, const Shape& shape);

}  // namespace smalti::layout

#endif  // SMALTI_MOSAIC_LAYOUT_TILING_H_
