// What it takes to change a value's layout, read off which hardware axes move.

#ifndef SMALTI_MOSAIC_LAYOUT_RELAYOUT_H_
#define SMALTI_MOSAIC_LAYOUT_RELAYOUT_H_

#include <cstdint>
#include <vector>

#include "mosaic/layout/layout.h"

namespace smalti::layout {

// In order of expense. A relayout is of the dearest kind that it needs.
enum class RelayoutKind {
  kFree,        // Each new register is one of the old.
  kSelect,      // Registers are blended; no element changes position.
  kRepack,      // Elements change slot.
  kSublanes,    // Elements change sublane.
  kLanes,       // Elements change lane: a shuffle or a transpose.
  kWarps,       // Elements change warp, through shared memory.
  kImpossible,  // A dimension that varies would become uniform.
};

struct Relayout {
  RelayoutKind kind = RelayoutKind::kFree;
  // The axes along which elements travel; none travels along any other.
  std::vector<Axis> moved;
  // A rough count of instructions, for ranking. Infinite if impossible.
  double cost = 0;
};

// Takes time independent of the shape's size.
Relayout ClassifyRelayout(const Layout& from, const Layout& to,
                          const Shape& shape);

}  // namespace smalti::layout

#endif  // SMALTI_MOSAIC_LAYOUT_RELAYOUT_H_
