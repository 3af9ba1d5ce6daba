// Strided copies: smalti_copy of abi.h.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "jaxlib_ext/runtime/abi.h"
#include "jaxlib_ext/runtime/byte_range.h"

namespace smalti::runtime {
namespace {

using Address = uintptr_t;

struct Axis {
  int64_t size, dst_stride, src_stride;
};

// A copy with its axes of size 1 dropped and contiguous axes merged. Every axis
// left at least doubles the element count, so 64 of them are enough.
struct Plan {
  int rank = 0;
  Axis axes[64];  // The innermost first.
  int64_t run;    // The bytes that are contiguous on both sides.
};

// False if there is nothing to copy.
bool MakePlan(int64_t rank, int64_t itemsize, const int64_t* geometry,
              Plan& plan) {
  plan.run = itemsize;
  for (int64_t d = rank - 1; d >= 0; --d) {
    const Axis axis{geometry[d], geometry[rank + d], geometry[2 * rank + d]};
    if (axis.size <= 0) return false;
    if (axis.size == 1) continue;
    Axis* inner = plan.rank ? &plan.axes[plan.rank - 1] : nullptr;
    if (!inner && axis.dst_stride == plan.run && axis.src_stride == plan.run) {
      plan.run *= axis.size;
    } else if (inner && axis.dst_stride == inner->size * inner->dst_stride &&
               axis.src_stride == inner->size * inner->src_stride) {
      inner->size *= axis.size;
    } else {
      plan.axes[plan.rank++] = axis;
    }
  }
  if (plan.rank == 0) plan.axes[plan.rank++] = {1, 0, 0};
  return true;
}

template <typename CopyRun>
void ForEachRun(Address dst, Address src, const Plan& plan, int d,
                CopyRun copy_run) {
  const Axis axis = plan.axes[d];
  for (int64_t i = 0; i < axis.size; ++i) {
    if (d == 0) {
      copy_run(reinterpret_cast<char*>(dst), reinterpret_cast<char*>(src));
    } else {
      ForEachRun(dst, src, plan, d - 1, copy_run);
    }
    dst += axis.dst_stride;
    src += axis.src_stride;
  }
}

template <int kBytes>
void CopyFixedRuns(Address dst, Address src, const Plan& plan) {
  ForEachRun(dst, src, plan, plan.rank - 1,
             [](char* to, char* from) { std::memmove(to, from, kBytes); });
}

void CopyRuns(Address dst, Address src, const Plan& plan) {
  switch (plan.run) {
    case 1:
      return CopyFixedRuns<1>(dst, src, plan);
    case 2:
      return CopyFixedRuns<2>(dst, src, plan);
    case 4:
      return CopyFixedRuns<4>(dst, src, plan);
    case 8:
      return CopyFixedRuns<8>(dst, src, plan);
    default:
      ForEachRun(dst, src, plan, plan.rank - 1,
                 [run = plan.run](char* to, char* from) {
                   std::memmove(to, from, run);
                 });
  }
}

// Goes by way of a dense buffer if it could otherwise read what it has written.
void CopyUnaliased(Address dst, Address src, Footprint touched,
                   const Plan& plan) {
  const bool one_run = plan.axes[0].size == 1;
  if (one_run || !touched.written.Overlaps(touched.read)) {
    return CopyRuns(dst, src, plan);
  }
  Plan gather = plan, scatter = plan;
  int64_t bytes = plan.run;
  for (int d = 0; d < plan.rank; ++d) {
    gather.axes[d].dst_stride = scatter.axes[d].src_stride = bytes;
    bytes *= plan.axes[d].size;
  }
  std::vector<char> dense(bytes);
  CopyRuns(reinterpret_cast<Address>(dense.data()), src, gather);
  CopyRuns(dst, reinterpret_cast<Address>(dense.data()), scatter);
}

}  // namespace

void smalti_copy(char* dst, const char* src, int64_t rank, int64_t itemsize,
                 const int64_t* geometry) {
  Plan plan;
  if (!MakePlan(rank, itemsize, geometry, plan)) return;
  CopyUnaliased(reinterpret_cast<Address>(dst), reinterpret_cast<Address>(src),
                Footprint::Of(dst, src, rank, itemsize, geometry), plan);
}

}  // namespace smalti::runtime
