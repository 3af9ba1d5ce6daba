// Derived layouts: dimension maps, slices and reshapes.

#include "mosaic/layout/derive.h"

#include <algorithm>
#include <utility>

#include "mosaic/layout/util.h"

namespace smalti::layout {
namespace {

// Where each of `rank` dimensions stands in `dims`.
DimMap Invert(const DimMap& dims, int rank) {
  Require(rank >= 0, "the rank ", rank, " is negative");
  DimMap inverse(rank);
  for (size_t i = 0; i < dims.size(); ++i) {
    if (!dims[i]) continue;
    Require(0 <= *dims[i] && *dims[i] < rank, "dimension ", *dims[i],
            " is out of bounds for rank ", rank);
    Require(!inverse[*dims[i]], "dimension ", *dims[i], " is given twice");
    inverse[*dims[i]] = i;
  }
  return inverse;
}

// A dimension of a layout with the size that it has in a value.
struct Sized {
  Dim dim;
  int64_t size;
};

// Leading register digits only group tiles, and would obstruct a reshape.
Dim WithoutUnrolling(Dim dim) {
  while (!dim.digits.empty() && dim.digits.back().axis == Axis::kRegister) {
    dim.digits.pop_back();
  }
  dim.offset %= dim.Extent();
  return dim;
}

// One dimension for several, which needs all but the first to have no padding.
std::optional<Dim> Join(const std::vector<Sized>& parts) {
  Dim joined;
  for (size_t i = parts.size(); i-- > 0;) {
    if (parts[i].dim.uniform() != parts[0].dim.uniform()) return std::nullopt;
    const Dim dim = WithoutUnrolling(parts[i].dim);
    joined.offset = Multiply(dim.offset, joined.Extent());
    joined.digits.insert(joined.digits.end(), dim.digits.begin(),
                         dim.digits.end());
    if (i == 0) break;
    if (dim.offset != 0 || parts[i].size % dim.Extent() != 0) {
      return std::nullopt;
    }
    const int64_t tiles = parts[i].size / dim.Extent();
    if (tiles == 1) continue;
    joined.digits.push_back({Axis::kRegister, tiles});
  }
  if (parts[0].dim.uniform()) return Dim::Uniform();
  joined.MergeDigits();
  return WithoutUnrolling(joined);
}

// Takes a dimension of `size` off the least significant end of `dim`.
std::optional<Dim> SplitOff(Dim& dim, int64_t size) {
  if (dim.uniform()) return dim;
  if (dim.offset % size != 0) return std::nullopt;
  dim.offset /= size;
  Dim minor;
  while (size > 1 && !dim.digits.empty()) {
    Digit& digit = dim.digits.front();
    if (size % digit.size == 0) {
      size /= digit.size;
      minor.digits.push_back(digit);
      dim.digits.erase(dim.digits.begin());
    } else if (digit.size % size == 0) {
      minor.digits.push_back({digit.axis, size, digit.stride});
      digit.size /= size;
      digit.stride *= std::exchange(size, 1);
    } else {
      return std::nullopt;
    }
  }
  return WithoutUnrolling(minor);
}

// Lays `parts` out over the dimensions `targets` of `to`, of equal product.
bool Regroup(const std::vector<Sized>& parts, const std::vector<int>& targets,
             const Shape& to, std::vector<Dim>& dims) {
  if (parts.size() == 1 && targets.size() == 1) {
    dims[targets[0]] = parts[0].dim;
    return true;
  }
  const std::optional<Dim> joined = Join(parts);
  if (!joined) return false;
  Dim rest = *joined;
  for (size_t i = targets.size() - 1; i > 0; --i) {
    if (std::optional<Dim> minor = SplitOff(rest, to[targets[i]])) {
      dims[targets[i]] = *std::move(minor);
      continue;
    }
    std::fill(dims.begin() + targets.front(), dims.begin() + targets.back(),
              Dim::Folded());
    dims[targets.back()] = *joined;
    return true;
  }
  dims[targets[0]] = rest;
  return true;
}

// Gives `units` to the dimensions of size one in `to`, innermost first. Those
// that are left over become implicit.
void PlaceUnits(const Layout& layout, const Shape& to, std::vector<Dim>& units,
                std::vector<Dim>& dims) {
  const bool splat = std::all_of(layout.dims().begin(), layout.dims().end(),
                                 [](const Dim& dim) { return dim.uniform(); });
  std::stable_sort(units.begin(), units.end(), Dim::OuterAxisFirst);
  for (size_t d = to.size(); d-- > 0;) {
    if (to[d] != 1 || dims[d].folded()) continue;
    if (!units.empty()) {
      dims[d] = std::move(units.back());
      units.pop_back();
    } else if (splat) {
      dims[d] = Dim::Uniform();
    }
  }
}

}  // namespace

std::optional<Layout> Remap(const Layout& layout, const DimMap& dims) {
  const DimMap inverse = Invert(dims, layout.rank());
  // A folded dimension and the next must go together, or stay side by side.
  for (int d = 0; d < layout.rank(); ++d) {
    if (!layout.dims()[d].folded() || (!inverse[d] && !inverse[d + 1])) {
      continue;
    }
    if (!inverse[d] || inverse[d + 1] != *inverse[d] + 1) return std::nullopt;
  }
  std::vector<Dim> result;
  for (const std::optional<int>& d : dims) {
    result.push_back(d ? layout.dims()[*d] : Dim::Uniform());
  }
  return Layout(std::move(result), layout.hardware(), layout.implicit());
}

std::optional<Layout> Transpose(const Layout& layout,
                                const std::vector<int>& permutation) {
  Require(permutation.size() == layout.dims().size(), "a permutation of ",
          permutation.size(), " dimensions does not fit ", layout);
  return Remap(layout, DimMap(permutation.begin(), permutation.end()));
}

std::optional<Layout> Reduce(const Layout& layout, const std::vector<int>& dims,
                             bool keepdims) {
  const DimMap reduced = Invert({dims.begin(), dims.end()}, layout.rank());
  DimMap kept;
  for (int d = 0; d < layout.rank(); ++d) {
    if (!reduced[d]) {
      kept.push_back(d);
    } else if (keepdims) {
      kept.push_back(std::nullopt);
    }
  }
  return Remap(layout, kept);
}

std::optional<Layout> Broadcast(const Layout& layout, int rank,
                                const std::vector<int>& dims) {
  Require(dims.size() == layout.dims().size(), "a broadcast of ", dims.size(),
          " dimensions does not fit ", layout);
  return Remap(layout, Invert({dims.begin(), dims.end()}, rank));
}

std::optional<Layout> Reshape(const Layout& layout, const Shape& from,
                              const Shape& to) {
  const Shape sizes = layout.ImplicitShape(from);
  for (int64_t size : to) Require(size >= 0, "a size cannot be ", size);
  Require(Product(from) == Product(to), "cannot reshape ", Product(from),
          " elements to ", Product(to));
  if (from == to) return layout;
  std::vector<Dim> dims(to.size());
  if (Product(to) == 0) return Layout(std::move(dims), layout.hardware());

  // Dimensions of size one, implicit or not, can stand for each other.
  std::vector<Sized> sources;
  std::vector<Dim> units = layout.implicit();
  for (int d = 0; d < layout.rank(); ++d) {
    if (sizes[d] > 1) {
      sources.push_back({layout.dims()[d], sizes[d]});
    } else if (!layout.dims()[d].digits.empty()) {
      units.push_back(layout.dims()[d]);
    }
  }
  // Regroups each shortest run of old and new dimensions of equal product.
  std::vector<Sized> parts;
  std::vector<int> targets;
  int64_t taken = 1, needed = 1;
  auto source = sources.begin();
  for (size_t d = 0; d < to.size(); ++d) {
    if (to[d] == 1) continue;
    targets.push_back(d);
    for (needed *= to[d]; taken < needed; taken *= (source++)->size) {
      parts.push_back(*source);
    }
    if (taken > needed) continue;
    if (!Regroup(parts, targets, to, dims)) return std::nullopt;
    parts.clear();
    targets.clear();
  }
  PlaceUnits(layout, to, units, dims);
  return Layout(std::move(dims), layout.hardware(), std::move(units));
}

}  // namespace smalti::layout
