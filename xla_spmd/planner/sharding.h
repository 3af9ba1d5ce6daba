// Meshes, and how an array's dimensions are spread over their axes.

#ifndef SMALTI_XLA_SPMD_PLANNER_SHARDING_H_
#define SMALTI_XLA_SPMD_PLANNER_SHARDING_H_

#include <algorithm>
#include <cstdint>
#include <vector>

namespace smalti::spmd {

using Shape = std::vector<int64_t>;

// The size of each mesh axis.
using Mesh = std::vector<int64_t>;

// Positions in the mesh, major first.
using Axes = std::vector<int>;

// The axes of each dimension. No axis appears twice.
using Sharding = std::vector<Axes>;

// One bit for each mesh axis.
using AxisSet = uint64_t;
inline constexpr int kMaxAxes = 64;

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline AxisSet Bit(int axis) { return AxisSet{1} << axis; }

inline AxisSet SetOf(const Axes& axes) {
  AxisSet set = 0;
  for (int axis : axes) set |= Bit(axis);
  return set;
}

inline AxisSet SetOf(const Sharding& sharding) {
  AxisSet set = 0;
  for (const Axes& axes : sharding) set |= SetOf(axes);
  return set;
}

inline int64_t NumShards(const Mesh& mesh, const Axes& axes) {
  int64_t count = 1;
  for (int axis : axes) count *= mesh[axis];
  return count;
}

inline size_t CommonPrefix(const Axes& a, const Axes& b) {
  size_t n = 0;
  while (n < a.size() && n < b.size() && a[n] == b[n]) ++n;
  return n;
}

inline bool IsPrefix(const Axes& prefix, const Axes& axes) {
  return CommonPrefix(prefix, axes) == prefix.size();
}

// Grows `axes` towards `goal`, up to the first axis in `used`, and adds what it
// takes to `used`. Returns whether it grew.
inline bool Extend(Axes& axes, const Axes& goal, AxisSet& used) {
  if (!IsPrefix(axes, goal)) return false;
  const size_t before = axes.size();
  while (axes.size() < goal.size() && !(used & Bit(goal[axes.size()]))) {
    axes.push_back(goal[axes.size()]);
    used |= Bit(axes.back());
  }
  return axes.size() > before;
}

inline int64_t NumElements(const Shape& shape) {
  int64_t count = 1;
  for (int64_t size : shape) count *= size;
  return count;
}

// A dimension of n over k shards holds ceil(n / k) on each, padded at the end.
inline Shape LocalShape(const Mesh& mesh, Shape shape,
                        const Sharding& sharding) {
  for (size_t d = 0; d < shape.size(); ++d) {
    shape[d] = CeilDiv(shape[d], NumShards(mesh, sharding[d]));
  }
  return shape;
}

}  // namespace smalti::spmd

#endif  // SMALTI_XLA_SPMD_PLANNER_SHARDING_H_
