// Relations, in terms of derived layouts.

#include "mosaic/layout/relation.h"

#include <algorithm>

#include "mosaic/layout/targets.h"
#include "mosaic/layout/util.h"

namespace smalti::layout {
namespace {

bool IsAccessedAlongLanes(const Layout& buffer, const Layout& loop,
                          const DimMap& dims) {
  Require(dims.size() == buffer.dims().size(), "an access of ", dims.size(),
          " dimensions does not fit ", buffer);
  for (const std::optional<int>& d : dims) {
    Require(!d || (0 <= *d && *d < loop.rank()), "the loop nest ", loop,
            " has no dimension ", d.value_or(0));
  }
  const std::optional<int> lanes = LaneDim(loop), stored = LaneDim(buffer);
  if (!lanes || std::count(dims.begin(), dims.end(), lanes) == 0) return true;
  return stored && dims[*stored] == lanes;
}

}  // namespace

Relation Relation::Same() { return Relation(Kind::kSame); }

Relation Relation::Transposed(const std::vector<int>& permutation) {
  Relation relation(Kind::kTranspose);
  relation.dims_ = permutation;
  return relation;
}

Relation Relation::Reduced(const std::vector<int>& dims, bool keepdims) {
  Relation relation(Kind::kReduce);
  relation.dims_ = dims;
  relation.keepdims_ = keepdims;
  return relation;
}

Relation Relation::Broadcasted(DimMap dims) {
  Relation relation(Kind::kBroadcast);
  relation.map_ = std::move(dims);
  return relation;
}

Relation Relation::Reshaped(Shape from, Shape to) {
  Relation relation(Kind::kReshape);
  relation.from_ = std::move(from);
  relation.to_ = std::move(to);
  return relation;
}

Relation Relation::Accessed(DimMap dims) {
  Relation relation(Kind::kAccess);
  relation.map_ = std::move(dims);
  return relation;
}

std::optional<Layout> Relation::Forward(const Layout& source) const {
  switch (kind_) {
    case Kind::kSame:
      return source;
    case Kind::kTranspose:
      return Transpose(source, dims_);
    case Kind::kReduce:
      return Reduce(source, dims_, keepdims_);
    case Kind::kReshape:
      return Reshape(source, from_, to_);
    default:
      return std::nullopt;
  }
}

std::optional<Layout> Relation::Backward(const Layout& target) const {
  switch (kind_) {
    case Kind::kSame:
      return target;
    case Kind::kTranspose:
      return Broadcast(target, dims_.size(), dims_);
    case Kind::kReshape:
      return Reshape(target, to_, from_);
    case Kind::kBroadcast:
    case Kind::kAccess:
      return Remap(target, map_);
    default:
      return std::nullopt;
  }
}

bool Relation::Holds(const Layout& source, const Layout& target) const {
  if (kind_ == Kind::kAccess) return IsAccessedAlongLanes(source, target, map_);
  if (kind_ == Kind::kBroadcast &&
      source == Splat(map_.size(), target.hardware())) {
    return true;
  }
  return Forward(source) == target || Backward(target) == source;
}

std::optional<std::pair<Layout, Layout>> Relation::Repair(
    const Layout& source, const Layout& target) const {
  if (kind_ == Kind::kReduce) {
    if (auto reduced = Forward(source)) return std::pair(*reduced, target);
  } else if (auto wanted = Backward(target)) {
    return std::pair(source, *wanted);
  }
  return std::nullopt;
}

}  // namespace smalti::layout
