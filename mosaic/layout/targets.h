// The layouts of CPUs, TPUs and GPUs, as values of the one algebra.

#ifndef SMALTI_MOSAIC_LAYOUT_TARGETS_H_
#define SMALTI_MOSAIC_LAYOUT_TARGETS_H_

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "mosaic/layout/layout.h"

namespace smalti::layout {

inline constexpr Hardware kTpuRegister = {1, 8, 128};
inline constexpr Hardware kWarpgroup = {4, 1, 32};

// `lane_dim` lies along the lanes, and `tile[d]` registers are unrolled along
// dimension d. With no lane dimension, each element fills a register.
Layout Simd(int rank, std::optional<int> lane_dim, int64_t lanes,
            const Shape& tile);

// The dimension whose neighbouring elements are in neighbouring lanes. A layout
// of one lane has none.
std::optional<int> LaneDim(const Layout& layout);

// The registers of one tile along each dimension.
Shape RegisterTile(const Layout& layout);

// Which of a TPU register's two dimensions the value lacks.
enum class Implicit { kNone, kMinor, kSecondMinor, kBoth };

struct TpuOptions {
  int bitwidth = 32;
  // Of the rows and the columns; nothing means replicated.
  std::array<std::optional<int64_t>, 2> offsets = {0, 0};
  // By default, only what the rank demands: a vector is a row.
  std::optional<Implicit> implicit = std::nullopt;
  // The rows of a tile, by default all that fit. With fewer, a register holds
  // several tiles of 128 columns.
  std::optional<int64_t> rows = std::nullopt;
  int64_t sublanes = kTpuRegister.sublanes;
};

Layout Tpu(int rank, const TpuOptions& options = {});

// The accumulator of Hopper's tensor cores. Its row and column forms are
// Reduce(layout, {1}) and Reduce(layout, {0}).
Layout Wgmma();

// The flattened value, dealt to the threads `vector` elements at a time.
Layout Strided(const Shape& shape, int64_t vector);

// One element, held everywhere.
Layout Splat(int rank, Hardware hardware = kWarpgroup);

// A warpgroup's layout from nested tiles, the way Mosaic GPU states one. Each
// tile splits the trailing dimensions into counts of tiles, then the tile. A
// negative entry of `warp_dims` or `lane_dims` indexes the resulting shape from
// its end, and a positive one replicates that many times.
Layout Tiled(int rank, const std::vector<Shape>& tiles,
             const std::vector<int>& warp_dims,
             const std::vector<int>& lane_dims, int vector_dim);

}  // namespace smalti::layout

#endif  // SMALTI_MOSAIC_LAYOUT_TARGETS_H_
