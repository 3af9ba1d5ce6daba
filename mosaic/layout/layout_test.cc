// The algebra's worked examples, its canonical form and its derived layouts.

#include "mosaic/layout/layout.h"

#include <stdexcept>

#include "gtest/gtest.h"
#include "mosaic/layout/derive.h"
#include "mosaic/layout/relayout.h"
#include "mosaic/layout/targets.h"
#include "mosaic/layout/tiling.h"

namespace smalti::layout {
namespace {

using Runs = std::vector<Run>;

// Blackwell's accumulator: four 8x8 blocks to a warp.
Layout Tcgen05() {
  const Dim rows{{{Axis::kLane, 8, 4}, {Axis::kRegister, 4}, {Axis::kWarp, 4}}};
  return Layout({rows, Wgmma().dims()[1]}, kWarpgroup);
}

RelayoutKind Kind(const Layout& from, const Layout& to, const Shape& shape) {
  return ClassifyRelayout(from, to, shape).kind;
}

TEST(Layout, HeaderExamples) {
  const Layout simd = Simd(2, 1, 8, {6, 2});
  EXPECT_EQ(simd.ToString(), "(reg6, reg2 lane8)");
  EXPECT_EQ(simd.Locate({6, 32}, {0, 29}), (Place{12 + 1, 5}));
  const Layout bf16 = Tpu(2, {16});
  EXPECT_EQ(bf16.Locate({16, 128}, {5, 0}), (Place{0, 2 * 128 * 2 + 1}));
  EXPECT_EQ(Tpu(2, {16, {3, 0}}).ToString(), "(sublane8 slot2 +3, lane128)");
  EXPECT_EQ(Wgmma().ToString(), "(warp4 reg2 lane8:4, lane4 slot2)");
  EXPECT_EQ(Wgmma().Locate({64, 8}, {27, 5}), (Place{1, (32 + 14) * 2 + 1}));
  EXPECT_EQ(Reduce(Wgmma(), {0})->ToString(),
            "(lane4 slot2) replicated(warp4 lane8:4)");
  EXPECT_EQ(Tpu(1, {32, {3, 0}}).ToString(), "(lane128) implicit(sublane8 +3)");
  EXPECT_EQ(Strided({192, 40}, 4).ToString(), "(.., warp4 lane32 slot4)");
}

TEST(Layout, SpellingsOfOneMapAreEqual) {
  const Layout split(
      {Dim{{{Axis::kLane, 2}, {Axis::kRegister, 1}, {Axis::kLane, 4, 2}}, 11}},
      {1, 1, 8});
  const Layout whole({Dim{{{Axis::kLane, 8}}, 3}}, {1, 1, 8});
  EXPECT_EQ(split, whole);
  EXPECT_EQ(split.Hash(), whole.Hash());
  EXPECT_NE(whole, Simd(1, 0, 8, {1}));
}

TEST(Layout, RejectsBadArguments) {
  const Dim lanes{{{Axis::kLane, 8}}};
  EXPECT_THROW(Layout({lanes, lanes}, {1, 1, 64}), std::invalid_argument);
  EXPECT_THROW(Layout({lanes}, {1, 1, 12}), std::invalid_argument);
  EXPECT_THROW(Layout({Dim::Folded()}, {}), std::invalid_argument);
  EXPECT_THROW(Simd(2, 2, 8, {1, 1}), std::invalid_argument);
  EXPECT_THROW(Simd(1, 0, 8, {0}), std::invalid_argument);
  EXPECT_THROW(Tpu(2, {24}), std::invalid_argument);
  EXPECT_THROW(Transpose(Wgmma(), {0, 0}), std::invalid_argument);
  EXPECT_THROW(Reshape(Wgmma(), {64, 8}, {64}), std::invalid_argument);
  EXPECT_THROW(Wgmma().NumRegisters({64}), std::invalid_argument);
  EXPECT_THROW(Wgmma().NumRegisters({1LL << 40, 1LL << 40}),
               std::invalid_argument);
  EXPECT_THROW(Wgmma().Locate({64, 8}, {64, 0}), std::invalid_argument);
}

TEST(Layout, CountsRegistersAndWaste) {
  EXPECT_EQ(Tpu(2).NumRegisters({192, 40}), 24);
  EXPECT_EQ(Tpu(2).WastedPositions({192, 40}), 192 * 88);
  EXPECT_EQ(Tpu(2, {16}).NumRegisters({192, 40}), 12);
  EXPECT_EQ(Tpu(2, {32, {1, 0}}).NumRegisters({8, 128}), 2);
  EXPECT_EQ(Tpu(1, {32, {0, 0}, {}, 1}).NumRegisters({1024}), 1);
  EXPECT_EQ(Splat(2).NumRegisters({512, 512}), 1);
  EXPECT_EQ(Tpu(2).NumRegisters({0, 128}), 0);
}

TEST(Derive, ColumnsAreEqualAndRowsAreNot) {
  EXPECT_EQ(*Reduce(Wgmma(), {0}), *Reduce(Tcgen05(), {0}));
  EXPECT_NE(*Reduce(Wgmma(), {1}), *Reduce(Tcgen05(), {1}));
}

TEST(Derive, TpuForms) {
  EXPECT_EQ(*Reduce(Tpu(2), {0}, true), Tpu(2, {32, {std::nullopt, 0}}));
  EXPECT_EQ(*Reshape(Tpu(2), {1, 300}, {300}), Tpu(1));
  EXPECT_EQ(*Reshape(Tpu(1), {300}, {1, 300}), Tpu(2));
  EXPECT_EQ(*Reshape(Tpu(2), {300, 1}, {300}),
            Tpu(1, {32, {0, 0}, Implicit::kMinor}));
  EXPECT_EQ(*Reshape(Tpu(0), {}, {1, 1}), Tpu(2));
  EXPECT_EQ(*Reshape(Tpu(3), {5, 16, 40}, {80, 40}), Tpu(2));
  EXPECT_EQ(*Reshape(Tpu(2), {80, 40}, {5, 16, 40}), Tpu(3));
  EXPECT_FALSE(Reshape(Tpu(3), {5, 7, 128}, {35, 128}).has_value());
}

TEST(Derive, FoldedDimensionsStayTogether) {
  const Layout strided = Strided({192, 40}, 4);
  EXPECT_FALSE(Transpose(strided, {1, 0}).has_value());
  EXPECT_FALSE(Reduce(strided, {1}).has_value());
  EXPECT_EQ(*Reduce(strided, {0, 1}), Splat(0));
  EXPECT_EQ(*Reshape(strided, {192, 40}, {7680}), Strided({7680}, 4));
}

TEST(Tiling, HeadBodyAndTail) {
  const Layout layout({Dim{{{Axis::kLane, 8}}, 3}}, {1, 1, 8});
  EXPECT_EQ(Tile(layout, {8007})[0],
            (Runs{{-3, 1, 8, 3, 7}, {5, 1000, 8, 0, 7}, {8005, 1, 8, 0, 1}}));
  EXPECT_EQ(Tile(layout, {2})[0], (Runs{{-3, 1, 8, 3, 4}}));
  EXPECT_TRUE(Tile(layout, {0})[0].empty());
}

TEST(Relayout, Kinds) {
  EXPECT_EQ(Kind(Simd(2, 1, 8, {6, 2}), Simd(2, 1, 8, {1, 4}), {64, 64}),
            RelayoutKind::kFree);
  EXPECT_EQ(Kind(Splat(2), Wgmma(), {64, 64}), RelayoutKind::kFree);
  EXPECT_EQ(
      Kind(*Broadcast(*Reduce(Wgmma(), {0}), 2, {1}), Tcgen05(), {128, 64}),
      RelayoutKind::kFree);
  EXPECT_EQ(Kind(Simd(1, {}, 8, {1}), Simd(1, 0, 8, {1}), {8}),
            RelayoutKind::kSelect);
  EXPECT_EQ(Kind(Tpu(2), Tpu(2, {32, {3, 0}}), {16, 128}),
            RelayoutKind::kSublanes);
  EXPECT_EQ(Kind(Simd(2, 1, 8, {1, 1}), Simd(2, 0, 8, {1, 1}), {8, 8}),
            RelayoutKind::kLanes);
  EXPECT_EQ(Kind(Wgmma(), Tcgen05(), {128, 8}), RelayoutKind::kWarps);
  EXPECT_EQ(Kind(Wgmma(), Splat(2), {64, 8}), RelayoutKind::kImpossible);
}

}  // namespace
}  // namespace smalti::layout
