// Constructors for each target's layouts.

#include "mosaic/layout/targets.h"

#include <algorithm>
#include <utility>

#include "mosaic/layout/derive.h"
#include "mosaic/layout/util.h"

namespace smalti::layout {
namespace {

std::vector<Dim> Dims(int rank, const Dim& dim = {}) {
  Require(0 <= rank && rank <= 64, "a rank cannot be ", rank);
  return std::vector<Dim>(rank, dim);
}

}  // namespace

Layout Simd(int rank, std::optional<int> lane_dim, int64_t lanes,
            const Shape& tile) {
  std::vector<Dim> dims = Dims(rank);
  Require(tile.size() == dims.size(), "a register tile of rank ", tile.size(),
          " does not fit rank ", rank);
  if (lane_dim) {
    Require(0 <= *lane_dim && *lane_dim < rank, "lane dimension ", *lane_dim,
            " is out of bounds for rank ", rank);
    dims[*lane_dim].digits.push_back({Axis::kLane, lanes});
  }
  for (int d = 0; d < rank; ++d) {
    dims[d].digits.push_back({Axis::kRegister, tile[d]});
  }
  return Layout(std::move(dims), {1, 1, lanes});
}

std::optional<int> LaneDim(const Layout& layout) {
  for (int d = 0; d < layout.rank(); ++d) {
    for (const Digit& digit : layout.dims()[d].digits) {
      if (digit.axis == Axis::kLane && digit.stride == 1) return d;
    }
  }
  return std::nullopt;
}

Shape RegisterTile(const Layout& layout) {
  Shape tile;
  for (const Dim& dim : layout.dims()) tile.push_back(dim.Registers());
  return tile;
}

Layout Tpu(int rank, const TpuOptions& options) {
  Require(options.bitwidth > 0 && 32 % options.bitwidth == 0,
          "a TPU register cannot hold elements of ", options.bitwidth, " bits");
  Require(options.sublanes > 0, "a TPU register cannot have ", options.sublanes,
          " sublanes");
  Hardware hardware = kTpuRegister;
  hardware.sublanes = options.sublanes;
  const int64_t packing = 32 / options.bitwidth;
  const int64_t capacity = hardware.sublanes * packing;
  const int64_t rows = options.rows.value_or(capacity);
  Require(rows > 0 && capacity % rows == 0, "a tile's rows must divide ",
          capacity, ", got ", rows);
  // The rows take the low slots and sublanes, and the columns take the rest.
  const int64_t slots = std::min(rows, packing), sublanes = rows / slots;
  const std::array<Dim, 2> tiled = {
      Dim{{{Axis::kSlot, slots}, {Axis::kSublane, sublanes}}},
      Dim{{{Axis::kLane, kTpuRegister.lanes},
           {Axis::kSlot, packing / slots, slots},
           {Axis::kSublane, hardware.sublanes / sublanes, sublanes}}}};

  const Implicit lacks =
      options.implicit.value_or(rank == 0   ? Implicit::kBoth
                                : rank == 1 ? Implicit::kSecondMinor
                                            : Implicit::kNone);
  const std::array<bool, 2> is_implicit = {
      lacks == Implicit::kSecondMinor || lacks == Implicit::kBoth,
      lacks == Implicit::kMinor || lacks == Implicit::kBoth};
  const int needed = !is_implicit[0] + !is_implicit[1];
  Require(rank >= needed, "a value of rank ", rank,
          " needs more implicit dimensions to fill a TPU register");
  std::vector<Dim> dims = Dims(rank - needed), implicit;
  for (int i = 0; i < 2; ++i) {
    const std::optional<int64_t> offset = options.offsets[i];
    (is_implicit[i] ? implicit : dims)
        .push_back(offset ? Dim{tiled[i].digits, *offset} : Dim::Uniform());
  }
  return Layout(std::move(dims), hardware, std::move(implicit));
}

Layout Wgmma() {
  // A warp holds two 8x8 blocks of each tile, one below the other.
  const Dim rows{{{Axis::kLane, 8, 4}, {Axis::kRegister, 2}, {Axis::kWarp, 4}}};
  const Dim columns{{{Axis::kSlot, 2}, {Axis::kLane, 4}}};
  return Layout({rows, columns}, kWarpgroup);
}

Layout Strided(const Shape& shape, int64_t vector) {
  const Dim flat{{{Axis::kSlot, vector}, {Axis::kLane, 32}, {Axis::kWarp, 4}}};
  for (int64_t size : shape) Require(size >= 0, "a size cannot be ", size);
  // A vector can always be reshaped in place, at worst by folding.
  return Reshape(Layout({flat}, kWarpgroup), {Product(shape)}, shape).value();
}

Layout Splat(int rank, Hardware hardware) {
  return Layout(Dims(rank, Dim::Uniform()), hardware);
}

Layout Tiled(int rank, const std::vector<Shape>& tiles,
             const std::vector<int>& warp_dims,
             const std::vector<int>& lane_dims, int vector_dim) {
  std::vector<Dim> dims = Dims(rank);
  Require(!tiles.empty() && tiles[0].size() <= dims.size(),
          "the tiles do not fit rank ", rank);
  // The tiled shape. Each dimension's digits come most significant first.
  std::vector<std::pair<int, Digit>> shape;
  for (size_t i = 0; i < tiles[0].size(); ++i) {
    const int d = rank - tiles[0].size() + i;
    shape.push_back({d, {Axis::kRegister, tiles[0][i]}});
  }
  for (size_t level = 1; level < tiles.size(); ++level) {
    const Shape& tile = tiles[level];
    Require(tile.size() <= tiles[level - 1].size(), "tile ", level,
            " has a higher rank than the one before");
    const size_t base = shape.size() - tile.size();
    for (size_t i = 0; i < tile.size(); ++i) {
      auto& [d, digit] = shape[base + i];
      Require(tile[i] > 0 && digit.size % tile[i] == 0, "tile ", level,
              " does not divide the one before");
      digit.size /= tile[i];
      shape.push_back({d, {Axis::kRegister, tile[i]}});
    }
  }
  auto assign = [&](Axis axis, const std::vector<int>& entries) {
    int64_t stride = 1;
    for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
      if (*entry > 0) {
        stride = Multiply(stride, *entry);
        continue;
      }
      Require(*entry < 0 && *entry >= -static_cast<int>(shape.size()),
              "the tiled shape has no dimension ", *entry);
      Digit& digit = shape.end()[*entry].second;
      Require(digit.axis == Axis::kRegister, "tiled dimension ", *entry,
              " is given twice");
      digit = {axis, digit.size, stride};
      stride = Multiply(stride, digit.size);
    }
    return stride;
  };
  Require(vector_dim < 0, "the vector dimension must be negative");
  assign(Axis::kSlot, {vector_dim});
  const Hardware hardware = {assign(Axis::kWarp, warp_dims), 1,
                             assign(Axis::kLane, lane_dims)};
  for (auto entry = shape.rbegin(); entry != shape.rend(); ++entry) {
    dims[entry->first].digits.push_back(entry->second);
  }
  return Layout(std::move(dims), hardware);
}

}  // namespace smalti::layout
