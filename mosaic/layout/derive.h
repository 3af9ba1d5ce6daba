// The layouts of values derived from another without moving an element.
//
// Each function gives nothing where no layout describes the result in place,
// as when it would take a folded dimension apart.

#ifndef SMALTI_MOSAIC_LAYOUT_DERIVE_H_
#define SMALTI_MOSAIC_LAYOUT_DERIVE_H_

#include <optional>
#include <vector>

#include "mosaic/layout/layout.h"

namespace smalti::layout {

// For each dimension of one value, the matching dimension of another, if any.
using DimMap = std::vector<std::optional<int>>;

// Dimension i of the result is dimension `dims[i]` of `layout`, or uniform. The
// digits of dimensions left out become replicated. The next three are cases.
std::optional<Layout> Remap(const Layout& layout, const DimMap& dims);

// Dimension i of the result is dimension `permutation[i]`.
std::optional<Layout> Transpose(const Layout& layout,
                                const std::vector<int>& permutation);

// Every position that took part in the reduction holds its result.
std::optional<Layout> Reduce(const Layout& layout, const std::vector<int>& dims,
                             bool keepdims = false);

// Dimension i becomes dimension `dims[i]` of `rank`, and the new ones are
// uniform. This is one valid result among many: any layout that reduces to
// `layout` is as free, which is why inference cannot run forwards here.
std::optional<Layout> Broadcast(const Layout& layout, int rank,
                                const std::vector<int>& dims);

// Splits and joins digits. Registers may be renumbered, but none changes.
std::optional<Layout> Reshape(const Layout& layout, const Shape& from,
                              const Shape& to);

}  // namespace smalti::layout

#endif  // SMALTI_MOSAIC_LAYOUT_DERIVE_H_
