"""Finds the ends of a contraction that can be left out, because a tile's rows are zero there.

A causal or padding mask leaves such zeros. Their products add nothing, unless the other factor is
infinite or NaN, so that is looked for first.
"""

import contextlib
import dataclasses
import math

from smalti.mosaic.cpu.llvm import builder, views
from smalti.mosaic.cpu.llvm.builder import I1, Function, Type, Val, i64
from smalti.mosaic.cpu.llvm.views import View

GRAIN = 8  # So many steps of the contraction are left out at a time.


class Trimmer:
  """For one product with `panels`, whose depth is a multiple of `GRAIN`."""

  def __init__(self, fn: Function, panels: View) -> None:
    self.fn, self.panels, self.depth = fn, panels, panels.shape[1]
    self.inspected, self.finite = (fn.variable(builder.const(I1, 0)) for _ in range(2))

  def needed(self, rows: View, height: int) -> tuple[Val, Val]:
    """The range of steps that `height` rows of the left-hand side need."""
    fn = self.fn
    start, stop = fn.variable(i64(0)), fn.variable(i64(self.depth))
    for end, step, inside in (stop, -GRAIN, -GRAIN), (start, GRAIN, 0):
      again, done = fn.label(), fn.label()
      fn.jump(again, then_start=again)
      fn.branch(fn.compare("slt", start.get(), stop.get()), fn.label(), done)
      first = fn.binary("add", end.get(), inside)
      fn.branch(self._is_zero(rows, height, first), fn.label(), done)
      end.set(fn.binary("add", end.get(), step))
      fn.jump(again, then_start=done)
    trimmed = fn.compare("slt", fn.binary("sub", stop.get(), start.get()), self.depth)
    with fn.when(fn.binary("and", trimmed, fn.binary("xor", self.inspected.get(), 1))):
      self.finite.set(self._are_panels_finite())
      self.inspected.set(builder.const(I1, 1))
    finite = self.finite.get()
    return fn.select(finite, start.get(), i64(0)), fn.select(finite, stop.get(), i64(self.depth))

  def _is_zero(self, rows: View, height: int, first: Val) -> Val:
    corner = rows.moved(self.fn, [0, first])
    window = dataclasses.replace(corner, shape=(height, GRAIN))
    if rows.strides[0] == 1:
      window = dataclasses.replace(corner, shape=window.shape[::-1], strides=rows.strides[::-1])
    return self.fn.compare("eq", _largest_magnitude(self.fn, window), 0)

  def _are_panels_finite(self) -> Val:
    largest = _largest_magnitude(self.fn, self.panels)
    as_float = self.fn.cast("bitcast", largest, builder.register_type(self.panels.dtype))
    return self.fn.compare("olt", as_float, math.inf)


def _largest_magnitude(fn: Function, view: View) -> Val:
  """As bits, which order floats as their magnitudes do, with NaN above infinity."""
  *outer, width = view.shape
  bits = Type(f"i{view.dtype.bits}", 1 << (width - 1).bit_length())
  largest = fn.variable(builder.const(bits, 0))
  with contextlib.ExitStack() as loops:
    row = view.moved(fn, [loops.enter_context(fn.loop(0, n)) for n in outer])
    x = fn.cast("bitcast", views.load_vector(fn, row, len(outer), bits.lanes, width), bits)
    magnitude = fn.binary("and", x, (1 << view.dtype.bits - 1) - 1)
    largest.set(fn.intrinsic("smax", largest.get(), magnitude))
  return fn.call(f"llvm.vector.reduce.smax.{bits.suffix}", Type(bits.scalar), largest.get())
