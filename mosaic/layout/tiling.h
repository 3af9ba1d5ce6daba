// Cuts a value into registers with masks: as loops, or register by register.
//
// A store's value, mask and edge mask all go through one tiling, over the
// layout's implicit shape, so they cannot be cut differently at any rank.

#ifndef SMALTI_MOSAIC_LAYOUT_TILING_H_
#define SMALTI_MOSAIC_LAYOUT_TILING_H_

#include <cstdint>
#include <optional>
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

// The same tiles, listed: a row for each register of each tile.
struct RegisterList {
  // The register of each row; it repeats only along uniform dimensions.
  std::vector<int64_t> registers;
  // Rows by positions: the element's row-major index, or -1 for padding.
  std::vector<int64_t> elements;
  // Rows by positions: what a store writes. That is the first copy of each
  // element within the bounds.
  std::vector<uint8_t> mask;
};

// `bounds` is the part of `shape` that exists, as in a block at an array's
// edge.
RegisterList ListRegisters(const Layout& layout, const Shape& shape,
                           const std::optional<Shape>& bounds = std::nullopt);

// Throws unless `rows` registers are few enough to list.
void RequireListable(const Layout& layout, int64_t rows);

}  // namespace smalti::layout

#endif  // SMALTI_MOSAIC_LAYOUT_TILING_H_
