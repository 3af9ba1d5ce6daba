// The layout algebra: where each element of an array lives in registers.
//
// A layout writes each coordinate of an element as a mixed-radix number, and
// gives each digit to a hardware axis. What is left above the last digit counts
// tiles, so one layout serves every shape of its rank. The notation below is
// ToString's: dimensions between commas, digits from most to least significant.
//
// SIMD. Eight lanes along the columns, unrolled over 6x2 registers:
//
//     (reg6, reg2 lane8)
//
//   A tile is 6x16. Column 29 = 1*16 + 1*8 + 5 is in the second tile, in the
//   second register of its row, at lane 5.
//
// TPU. A bf16 register packs two neighbouring rows into each 32-bit word:
//
//     (sublane8 slot2, lane128)
//
//   Row 5 = 2*2 + 1 is in sublane 2, slot 1. An *offset* is added to the
//   coordinate first, so x[3:] is the same registers, read as
//
//     (sublane8 slot2 +3, lane128)
//
// WGMMA. Two digits share the 32 lanes; `:4` is a digit's stride on its axis:
//
//     (warp4 reg2 lane8:4, lane4 slot2)
//
//   Element (27, 5) has 27 = 1*16 + 1*8 + 3 and 5 = 2*2 + 1: warp 1,
//   register 1, lane 3*4 + 2, slot 1.
//
// Replication. Whatever part of an axis no digit claims holds copies. Reducing
// the rows of WGMMA just drops their digits, which leaves the column layout:
//
//     (lane4 slot2) replicated(warp4 lane8:4)
//
//   Slots are the exception: a word has as many as its digits need.
//
// Implicit dimensions have size one and are absent from the value's shape. They
// claim digits, so that a TPU vector lies in one sublane, not in all eight:
//
//     (lane128) implicit(sublane8 +3)
//
// Two kinds of dimension have no digits. Along a *uniform* one, `*`, the value
// is constant and is held once; a splat is (*, *). A *folded* one, `..`, is
// flattened into the next, for a layout that runs across rows of any length:
//
//     (.., warp4 lane32 slot4)

#ifndef SMALTI_MOSAIC_LAYOUT_LAYOUT_H_
#define SMALTI_MOSAIC_LAYOUT_LAYOUT_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <ostream>
#include <string>
#include <tuple>
#include <vector>

namespace smalti::layout {

using Shape = std::vector<int64_t>;
using Index = std::vector<int64_t>;

enum class Axis { kRegister, kWarp, kSublane, kLane, kSlot };

// The axes within one register, outermost first.
inline constexpr std::array<Axis, 4> kPositionAxes = {
    Axis::kWarp, Axis::kSublane, Axis::kLane, Axis::kSlot};

const char* AxisName(Axis axis);

// One number for each axis.
struct PerAxis {
  int64_t& operator[](Axis axis) { return values[static_cast<int>(axis)]; }
  int64_t operator[](Axis axis) const { return values[static_cast<int>(axis)]; }
  std::array<int64_t, 5> values = {};
};

struct Digit {
  Axis axis;
  int64_t size;
  // A step of this digit moves `stride` along the axis. Registers have no
  // geometry, so theirs is ignored: they are numbered in row-major order.
  int64_t stride = 1;

  auto Key() const { return std::tie(axis, stride, size); }
  bool operator==(const Digit& other) const { return Key() == other.Key(); }
  bool operator<(const Digit& other) const { return Key() < other.Key(); }
};

struct Dim {
  enum class Kind { kDigits, kUniform, kFolded };

  std::vector<Digit> digits = {};  // Least significant first.
  int64_t offset = 0;
  Kind kind = Kind::kDigits;

  static Dim Uniform() { return {{}, 0, Kind::kUniform}; }
  static Dim Folded() { return {{}, 0, Kind::kFolded}; }
  bool uniform() const { return kind == Kind::kUniform; }
  bool folded() const { return kind == Kind::kFolded; }

  // The elements of one tile along this dimension.
  int64_t Extent() const;
  // The registers of one tile along this dimension.
  int64_t Registers() const;
  // The tiles that hold `size` elements.
  int64_t Tiles(int64_t size) const;
  // Joins neighbouring digits that count along an axis as one.
  void MergeDigits();
  // The canonical order of implicit dimensions, which must have digits.
  static bool OuterAxisFirst(const Dim& a, const Dim& b);

  auto Key() const { return std::tie(digits, offset, kind); }
  bool operator==(const Dim& other) const { return Key() == other.Key(); }
};

// The geometry of a register. A GPU's is one register of all 128 threads.
struct Hardware {
  int64_t warps = 1;
  int64_t sublanes = 1;
  int64_t lanes = 1;
};

// A position counts row-major over kPositionAxes.
struct Place {
  int64_t reg;
  int64_t position;

  bool operator==(const Place& other) const {
    return reg == other.reg && position == other.position;
  }
};

// An immutable value in canonical form: no digit of size one, neighbours that
// make one digit merged, offsets within a tile. Bad arguments, here and in the
// rest of this library, throw std::invalid_argument.
class Layout {
 public:
  Layout(std::vector<Dim> dims, Hardware hardware,
         std::vector<Dim> implicit = {});

  int rank() const { return static_cast<int>(dims_.size()); }
  const std::vector<Dim>& dims() const { return dims_; }
  const std::vector<Dim>& implicit() const { return implicit_; }
  Hardware hardware() const;
  // For Axis::kRegister, the registers of one tile.
  int64_t AxisSize(Axis axis) const { return sizes_[axis]; }
  int64_t Positions() const;
  // The parts of axes that hold copies.
  const std::vector<Digit>& replicated() const { return replicated_; }
  Shape TileShape() const;

  // The shape that the digits see: a folded dimension has size one, having
  // multiplied the next, and each implicit dimension adds a trailing one.
  Shape ImplicitShape(const Shape& shape) const;
  int64_t NumRegisters(const Shape& shape) const;
  // The positions, over all registers, that hold padding or a further copy.
  int64_t WastedPositions(const Shape& shape) const;

  // The first copy of an element.
  Place Locate(const Shape& shape, const Index& index) const;
  // Every copy of an element.
  std::vector<Place> LocateAll(const Shape& shape, const Index& index) const;
  // The element at a place, or nothing for padding. Its coordinate along a
  // uniform dimension is zero.
  std::optional<Index> ElementAt(const Shape& shape, Place place) const;

  std::string ToString() const;
  size_t Hash() const { return hash_; }
  bool operator==(const Layout& other) const;
  bool operator!=(const Layout& other) const { return !(*this == other); }

 private:
  void ClaimAxis(Axis axis);
  PerAxis Coordinates(int64_t position) const;
  int64_t Position(const PerAxis& coordinates) const;

  std::vector<Dim> dims_;
  std::vector<Dim> implicit_;
  std::vector<Digit> replicated_;
  PerAxis sizes_;
  size_t hash_ = 0;
};

struct LayoutHash {
  size_t operator()(const Layout& layout) const { return layout.Hash(); }
};

inline std::ostream& operator<<(std::ostream& out, const Layout& layout) {
  return out << layout.ToString();
}

}  // namespace smalti::layout

#endif  // SMALTI_MOSAIC_LAYOUT_LAYOUT_H_
