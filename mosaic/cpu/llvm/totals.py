"""The running total of a reduction, in registers."""

import functools
from collections.abc import Callable, Sequence

from smalti.mosaic.cpu.llvm.builder import Function, Val
from smalti.mosaic.cpu.llvm.expression import Expr, where

_INFINITY, _SIGN = 0x7F800000, 0x80000000


class Total:
  def __init__(self, fn: Function, identity: Val, combine: Callable[[Val, Val], Val]) -> None:
    self._variable, self._combine = fn.variable(identity), combine

  def add(self, terms: Sequence[Val]) -> None:
    self._variable.set(functools.reduce(self._combine, [*terms, self._variable.get()]))

  def get(self) -> Val:
    return self._variable.get()


class ExtremumByBits:
  """The least or greatest of some f32, from three extrema of their bits as integers.

  x86 takes three slow instructions in a chain to heed NaNs and the signs of zeros. These three are
  quick and independent. Subnormals are left as they are.
  """

  def __init__(self, fn: Function, identity: Val, kind: str) -> None:
    self._fn, self._kind, start = fn, kind, Expr(fn, identity).bits().val
    self._variables = {name: fn.variable(start) for name in ("smax", "umin", "umax")}

  def add(self, terms: Sequence[Val]) -> None:
    for x in terms:
      for name, variable in self._variables.items():
        variable.set(Expr(self._fn, x).bits().intrinsic(name, Expr(self._fn, variable.get())).val)

  def get(self) -> Val:
    # Of the positive the greatest, of all the nearest to +0, and of the negative the least.
    top, inner, bottom = (Expr(self._fn, variable.get()) for variable in self._variables.values())
    if self._kind == "max":
      best = where(top.compare("sge", 0), top, inner)
      return where(bottom.compare("ugt", _SIGN | _INFINITY), bottom, best).as_float().val
    best = where(bottom.compare("uge", _SIGN), bottom, inner)
    return where(top.compare("sgt", _INFINITY), top, best).as_float().val
