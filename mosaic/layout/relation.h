// The constraints that operations put on the layouts of two values.
//
// This is all that the solver knows of operations or targets.

#ifndef SMALTI_MOSAIC_LAYOUT_RELATION_H_
#define SMALTI_MOSAIC_LAYOUT_RELATION_H_

#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "mosaic/layout/derive.h"
#include "mosaic/layout/layout.h"

namespace smalti::layout {

// A relation between the layouts of a source and a target.
class Relation {
 public:
  static Relation Same();
  // Dimension i of the target is dimension `permutation[i]` of the source.
  static Relation Transposed(const std::vector<int>& permutation);
  // The target is the source reduced along `dims`.
  static Relation Reduced(const std::vector<int>& dims, bool keepdims = false);
  // Dimension i of the source is dimension `dims[i]` of the target, or is
  // stretched. The target determines the source, and never the reverse.
  static Relation Broadcasted(DimMap dims);
  static Relation Reshaped(Shape from, Shape to);
  // The source is a buffer in memory, and the target a loop nest whose
  // dimension `dims[i]` indexes the buffer's dimension i. Memory makes register
  // tiles and lane counts irrelevant: the relation holds if the loop's lanes
  // run along the buffer's lane dimension, or along none of its dimensions.
  static Relation Accessed(DimMap dims);

  bool Holds(const Layout& source, const Layout& target) const;

  // The layout that one side implies for the other, if it implies one.
  std::optional<Layout> Forward(const Layout& source) const;
  std::optional<Layout> Backward(const Layout& target) const;

  // The layouts before and after the relayout that reconciles the two sides.
  // It applies to the source; for a reduction, to the target.
  std::optional<std::pair<Layout, Layout>> Repair(const Layout& source,
                                                  const Layout& target) const;

  bool operator<(const Relation& other) const { return Key() < other.Key(); }

 private:
  enum class Kind { kSame, kTranspose, kReduce, kBroadcast, kReshape, kAccess };

  explicit Relation(Kind kind) : kind_(kind) {}

  Kind kind_;
  std::vector<int> dims_;
  DimMap map_;
  bool keepdims_ = false;
  Shape from_, to_;

  std::tuple<const Kind&, const std::vector<int>&, const DimMap&, const bool&,
             const Shape&, const Shape&>
  Key() const {
    return std::tie(kind_, dims_, map_, keepdims_, from_, to_);
  }
};

}  // namespace smalti::layout

#endif  // SMALTI_MOSAIC_LAYOUT_RELATION_H_
