"""Emits a `matmul`: a tile of accumulators stays in registers along the whole contraction."""

import itertools

from smalti.mosaic import ir, layout
from smalti.mosaic.llvm import builder, nest, views
from smalti.mosaic.llvm.builder import Function, Val
from smalti.mosaic.llvm.frame import Frame

_UNROLL = 2


def emit(frame: Frame, op: ir.Op) -> None:
  frame.outline("matmul", list(dict.fromkeys(op.operands)), lambda inner: _emit(inner, op))


def _multiply_add(fn: Function, a: Val, b: Val, total: Val) -> Val:
  if total.type.scalar in ("float", "double"):
    return fn.intrinsic("fmuladd", a, b, total)
  return fn.binary("add", total, fn.binary("mul", a, b))


def _emit(frame: Frame, op: ir.Op) -> None:
  fn, (out, lhs, rhs) = frame.fn, map(frame.view, op.operands)
  lanes, (_, depth, width) = op["layout"].lanes, rhs.shape
  type = builder.register_type(out.dtype, lanes)

  def tile(patch: nest.Patch) -> None:
    (row, column), (height, breadth) = patch.origin, patch.extents
    panel = column // width if isinstance(column, int) else fn.binary("udiv", column, width)
    left, right = lhs.moved(fn, [row, 0]), rhs.moved(fn, [panel, 0, 0])
    places = list(itertools.product(range(height), range(0, breadth, lanes)))
    totals = {place: fn.variable(builder.const(type, 0)) for place in places}

    def steps(first: views.Int, count: int) -> None:
      a, b = left.moved(fn, [0, first]), right.moved(fn, [0, first, 0])
      for k in range(count):
        columns = {
          j: views.load_vector(fn, b.moved(fn, [0, k, j]), 2, lanes, lanes)
          for j in range(0, breadth, lanes)
        }
        for i in range(height):
          x = fn.splat(views.load_scalar(fn, a.moved(fn, [i, k])), lanes)
          for j, y in columns.items():
            totals[i, j].set(_multiply_add(fn, x, y, totals[i, j].get()))

    rest = depth % _UNROLL
    if depth > rest:
      with fn.loop(0, depth - rest, _UNROLL) as k:
        steps(k, _UNROLL)
    steps(depth - rest, rest)

    corner = out.moved(fn, patch.origin)
    for i, j in places:
      here, live, total = corner.moved(fn, [i, j]), min(lanes, breadth - j), totals[i, j].get()
      if op["accumulate"]:
        before = views.load_vector(fn, here, 1, lanes, live)
        total = fn.binary("fadd" if out.dtype.is_float else "add", before, total)
      views.store_vector(fn, here, 1, total, live)

  runs = layout.tile(op["layout"], out.shape)
  nest.for_each_patch(fn, runs, (0, 1), nest.Patch((0, 0), (0, 0)), tile)
