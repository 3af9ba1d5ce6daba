// The canonical form of a layout, and its maps between elements and places.

#include "mosaic/layout/layout.h"

#include <algorithm>
#include <utility>

#include "mosaic/layout/util.h"

namespace smalti::layout {
namespace {

// Far above any hardware, and low enough that the copies can be listed.
constexpr int64_t kMaxPositions = 1 << 20;

void CheckAndDropUnitDigits(Dim& dim) {
  Require(dim.kind == Dim::Kind::kDigits || dim.digits.empty(),
          "a uniform or folded dimension cannot have digits");
  for (Digit& digit : dim.digits) {
    Require(digit.size > 0 && digit.stride > 0,
            "a digit's size and stride must be positive, got ", digit.size,
            " and ", digit.stride);
    if (digit.axis == Axis::kRegister) digit.stride = 1;
  }
  auto is_unit = [](const Digit& digit) { return digit.size == 1; };
  dim.digits.erase(
      std::remove_if(dim.digits.begin(), dim.digits.end(), is_unit),
      dim.digits.end());
  const int64_t extent = dim.Extent();
  dim.offset = (dim.offset % extent + extent) % extent;
}

// An implicit dimension fills one register, so only its position matters.
void DropRegisterDigits(Dim& dim) {
  Dim kept;
  int64_t rest = dim.offset;
  for (const Digit& digit : dim.digits) {
    if (digit.axis != Axis::kRegister) {
      kept.offset += rest % digit.size * kept.Extent();
      kept.digits.push_back(digit);
    }
    rest /= digit.size;
  }
  dim = std::move(kept);
}

// Adds the digits of `coordinate` to a place, and returns the tile it is in.
int64_t Scatter(const Dim& dim, int64_t coordinate, PerAxis& place) {
  int64_t rest = coordinate + dim.offset, reg = 0, registers = 1;
  for (const Digit& digit : dim.digits) {
    if (digit.axis == Axis::kRegister) {
      reg += rest % digit.size * registers;
      registers *= digit.size;
    } else {
      place[digit.axis] += rest % digit.size * digit.stride;
    }
    rest /= digit.size;
  }
  place[Axis::kRegister] = place[Axis::kRegister] * registers + reg;
  return dim.uniform() ? 0 : rest;
}

// The inverse of Scatter, so dimensions are taken in the opposite order.
int64_t Gather(const Dim& dim, int64_t tile, PerAxis& place) {
  int64_t coordinate = 0, extent = 1;
  for (const Digit& digit : dim.digits) {
    coordinate += place[digit.axis] / digit.stride % digit.size * extent;
    if (digit.axis == Axis::kRegister) place[digit.axis] /= digit.size;
    extent *= digit.size;
  }
  return tile * extent + coordinate - dim.offset;
}

std::string Describe(const Dim& dim) {
  if (dim.uniform()) return "*";
  if (dim.folded()) return "..";
  if (dim.digits.empty()) return "1";
  std::string text;
  for (auto digit = dim.digits.rbegin(); digit != dim.digits.rend(); ++digit) {
    if (!text.empty()) text += ' ';
    text += Concat(AxisName(digit->axis), digit->size);
    if (digit->stride != 1) text += Concat(':', digit->stride);
  }
  return dim.offset ? Concat(text, " +", dim.offset) : text;
}

std::string Describe(const std::vector<Dim>& dims) {
  std::string text;
  for (const Dim& dim : dims) {
    text += (text.empty() ? "" : ", ") + Describe(dim);
  }
  return "(" + text + ")";
}

}  // namespace

const char* AxisName(Axis axis) {
  static constexpr const char* kNames[] = {"reg", "warp", "sublane", "lane",
                                           "slot"};
  return kNames[static_cast<int>(axis)];
}

int64_t Dim::Extent() const {
  int64_t extent = 1;
  for (const Digit& digit : digits) extent = Multiply(extent, digit.size);
  return extent;
}

int64_t Dim::Registers() const {
  int64_t registers = 1;
  for (const Digit& digit : digits) {
    if (digit.axis == Axis::kRegister) registers *= digit.size;
  }
  return registers;
}

int64_t Dim::Tiles(int64_t size) const {
  if (size == 0) return 0;
  return uniform() ? 1 : (offset + size - 1) / Extent() + 1;
}

void Dim::MergeDigits() {
  std::vector<Digit> merged;
  for (const Digit& digit : digits) {
    Digit* low = merged.empty() ? nullptr : &merged.back();
    if (low && low->axis == digit.axis &&
        (digit.axis == Axis::kRegister ||
         digit.stride == low->stride * low->size)) {
      low->size *= digit.size;
    } else {
      merged.push_back(digit);
    }
  }
  digits = std::move(merged);
}

bool Dim::OuterAxisFirst(const Dim& a, const Dim& b) {
  return a.digits.back() < b.digits.back();
}

Layout::Layout(std::vector<Dim> dims, Hardware hardware,
               std::vector<Dim> implicit)
    : dims_(std::move(dims)) {
  Require(hardware.warps > 0 && hardware.sublanes > 0 && hardware.lanes > 0,
          "a register needs at least one warp, sublane and lane");
  sizes_.values = {1, hardware.warps, hardware.sublanes, hardware.lanes, 1};
  for (int d = 0; d < rank(); ++d) {
    CheckAndDropUnitDigits(dims_[d]);
    Require(!dims_[d].folded() || (d + 1 < rank() && !dims_[d + 1].uniform()),
            "dimension ", d, " has no dimension of digits to fold into");
    sizes_[Axis::kRegister] =
        Multiply(sizes_[Axis::kRegister], dims_[d].Registers());
  }
  for (Dim& dim : implicit) {
    CheckAndDropUnitDigits(dim);
    DropRegisterDigits(dim);
    if (!dim.digits.empty()) implicit_.push_back(std::move(dim));
  }
  for (Axis axis : kPositionAxes) ClaimAxis(axis);
  Require(Positions() <= kMaxPositions, "a register of ", Positions(),
          " positions is too large");

  for (auto* group : {&dims_, &implicit_}) {
    for (Dim& dim : *group) dim.MergeDigits();
  }
  std::sort(implicit_.begin(), implicit_.end(), Dim::OuterAxisFirst);

  auto mix = [&](int64_t value) { hash_ = (hash_ ^ value) * 0x100000001b3; };
  for (int64_t size : sizes_.values) mix(size);
  for (auto* group : {&dims_, &implicit_}) {
    for (const Dim& dim : *group) {
      mix(dim.offset * 4 + static_cast<int>(dim.kind));
      for (const Digit& digit : dim.digits) {
        mix(static_cast<int>(digit.axis) + digit.size * 8);
        mix(digit.stride);
      }
    }
  }
}

// Checks that the digits on `axis` nest, and records the gaps as replicated.
void Layout::ClaimAxis(Axis axis) {
  std::vector<Digit*> digits;
  for (auto* group : {&dims_, &implicit_}) {
    for (Dim& dim : *group) {
      for (Digit& digit : dim.digits) {
        if (digit.axis == axis) digits.push_back(&digit);
      }
    }
  }
  std::sort(digits.begin(), digits.end(),
            [](const Digit* a, const Digit* b) { return *b < *a; });
  if (axis == Axis::kSlot) {
    int64_t end = 1;
    for (auto digit = digits.rbegin(); digit != digits.rend(); ++digit) {
      Require((*digit)->stride % end == 0, "two slot digits overlap");
      end = Multiply((*digit)->stride, (*digit)->size);
      (*digit)->stride = sizes_[axis];
      sizes_[axis] *= (*digit)->size;
    }
    return;
  }
  int64_t limit = sizes_[axis];
  for (const Digit* digit : digits) {
    const int64_t end = Multiply(digit->stride, digit->size);
    Require(limit % end == 0, "the digit ", Describe(Dim{{*digit}}),
            " overlaps another or does not fit ", sizes_[axis], " ",
            AxisName(axis), "s");
    if (limit > end) replicated_.push_back({axis, limit / end, end});
    limit = digit->stride;
  }
  if (limit > 1) replicated_.push_back({axis, limit, 1});
}

Hardware Layout::hardware() const {
  return {sizes_[Axis::kWarp], sizes_[Axis::kSublane], sizes_[Axis::kLane]};
}

int64_t Layout::Positions() const {
  int64_t positions = 1;
  for (Axis axis : kPositionAxes) positions = Multiply(positions, sizes_[axis]);
  return positions;
}

Shape Layout::TileShape() const {
  Shape shape;
  for (const Dim& dim : dims_) shape.push_back(dim.Extent());
  return shape;
}

Shape Layout::ImplicitShape(const Shape& shape) const {
  Require(shape.size() == dims_.size(), "the layout ", *this, " has rank ",
          rank(), ", but the shape has rank ", shape.size());
  Shape result(dims_.size() + implicit_.size(), 1);
  int64_t folded = 1;
  for (int d = 0; d < rank(); ++d) {
    Require(shape[d] >= 0, "dimension ", d, " has the size ", shape[d]);
    folded = Multiply(folded, shape[d]);
    if (!dims_[d].folded()) result[d] = std::exchange(folded, 1);
  }
  Product(result);  // Rejects a shape whose flat indices would overflow.
  return result;
}

int64_t Layout::NumRegisters(const Shape& shape) const {
  const Shape sizes = ImplicitShape(shape);
  int64_t registers = sizes_[Axis::kRegister];
  for (int d = 0; d < rank(); ++d) {
    registers = Multiply(registers, dims_[d].Tiles(sizes[d]));
  }
  return registers;
}

int64_t Layout::WastedPositions(const Shape& shape) const {
  const int64_t positions = Multiply(NumRegisters(shape), Positions());
  int64_t distinct = 1;
  for (int d = 0; d < rank(); ++d) {
    distinct *= dims_[d].uniform() ? std::min<int64_t>(shape[d], 1) : shape[d];
  }
  return positions - distinct;
}

PerAxis Layout::Coordinates(int64_t position) const {
  PerAxis coordinates;
  for (size_t i = kPositionAxes.size(); i-- > 0;) {
    coordinates[kPositionAxes[i]] = position % sizes_[kPositionAxes[i]];
    position /= sizes_[kPositionAxes[i]];
  }
  return coordinates;
}

int64_t Layout::Position(const PerAxis& coordinates) const {
  int64_t position = 0;
  for (Axis axis : kPositionAxes) {
    position = position * sizes_[axis] + coordinates[axis];
  }
  return position;
}

Place Layout::Locate(const Shape& shape, const Index& index) const {
  const Shape sizes = ImplicitShape(shape);
  Require(index.size() == shape.size(), "the index has rank ", index.size(),
          ", but the shape has rank ", shape.size());
  PerAxis place;
  int64_t tile = 0, folded = 0;
  for (int d = 0; d < rank(); ++d) {
    Require(0 <= index[d] && index[d] < shape[d], "index ", index[d],
            " is out of bounds for dimension ", d, " of size ", shape[d]);
    folded = folded * shape[d] + index[d];
    if (dims_[d].folded()) continue;
    tile = Multiply(tile, dims_[d].Tiles(sizes[d])) +
           Scatter(dims_[d], std::exchange(folded, 0), place);
  }
  for (const Dim& dim : implicit_) Scatter(dim, 0, place);
  return {Multiply(tile, sizes_[Axis::kRegister]) + place[Axis::kRegister],
          Position(place)};
}

std::vector<Place> Layout::LocateAll(const Shape& shape,
                                     const Index& index) const {
  std::vector<Place> places = {Locate(shape, index)};
  for (const Digit& digit : replicated_) {
    PerAxis step;
    step[digit.axis] = digit.stride;
    std::vector<Place> copies;
    for (const Place& place : places) {
      for (int64_t i = 0; i < digit.size; ++i) {
        copies.push_back({place.reg, place.position + i * Position(step)});
      }
    }
    places = std::move(copies);
  }
  return places;
}

std::optional<Index> Layout::ElementAt(const Shape& shape, Place place) const {
  Require(0 <= place.reg && place.reg < NumRegisters(shape), "register ",
          place.reg, " is out of bounds");
  Require(0 <= place.position && place.position < Positions(), "position ",
          place.position, " is out of bounds");
  const Shape sizes = ImplicitShape(shape);
  PerAxis coordinates = Coordinates(place.position);
  coordinates[Axis::kRegister] = place.reg % sizes_[Axis::kRegister];
  for (const Dim& dim : implicit_) {
    if (Gather(dim, 0, coordinates) != 0) return std::nullopt;
  }
  Index index(rank());
  int64_t tile = place.reg / sizes_[Axis::kRegister], folded = 0;
  for (int d = rank() - 1; d >= 0; --d) {
    if (!dims_[d].folded()) {
      const int64_t tiles = dims_[d].Tiles(sizes[d]);
      folded = Gather(dims_[d], tile % tiles, coordinates);
      if (folded < 0 || folded >= sizes[d]) return std::nullopt;
      tile /= tiles;
    }
    index[d] = folded % shape[d];
    folded /= shape[d];
  }
  return index;
}

std::string Layout::ToString() const {
  std::string text = Describe(dims_);
  if (!implicit_.empty()) text += " implicit" + Describe(implicit_);
  if (!replicated_.empty()) {
    const Dim copies{{replicated_.rbegin(), replicated_.rend()}};
    text += " replicated(" + Describe(copies) + ")";
  }
  return text;
}

bool Layout::operator==(const Layout& other) const {
  return hash_ == other.hash_ && sizes_.values == other.sizes_.values &&
         dims_ == other.dims_ && implicit_ == other.implicit_;
}

}  // namespace smalti::layout
