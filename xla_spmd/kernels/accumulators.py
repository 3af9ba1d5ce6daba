"""Runs a part of the steps along which a kernel only accumulates.

The kernel keeps its global positions, so only the first device starts its accumulators and only the
last copies them out. So every other device starts them at the identity, and each gives its
accumulators for results, unrounded. The plan then reduces those.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.extend.core import JaxprEqn

from smalti.jaxlib_ext.jaxprs.grids import Accumulation
from smalti.xla_spmd.device import elements
from smalti.xla_spmd.jaxprs import evaluate
from smalti.xla_spmd.planner._planner import Reduction

_REDUCTIONS = {"add": Reduction.SUM, "max": Reduction.MAX, "min": Reduction.MIN}


@dataclasses.dataclass(frozen=True)
class Accumulators:
  axes: Sequence[int]
  reduction: Reduction
  # For each result: the numbers, among the body's refs, of its block and of its accumulator.
  pairs: Sequence[tuple[int, int]]
  dtypes: Sequence[Any]  # For each result, that of its accumulator.

  @staticmethod
  def of(found: Accumulation, refs: Sequence[Any], first_output: int) -> "Accumulators":
    """`refs` are the types of the body's refs."""
    pairs = list(enumerate(found.accumulators, first_output))
    dtypes = [refs[n].dtype for n in found.accumulators]
    return Accumulators(found.axes, _REDUCTIONS[found.kind], pairs, dtypes)

  def step(
    self,
    body: Callable[[evaluate.Override], None],
    refs: Sequence[Any],
    grid: Sequence[int],
    local: Mapping[int, Any],
    positions: Mapping[int, Any],
  ) -> None:
    """Runs `body` at the step `local` of this device's `grid`: `positions` in the whole."""

    def is_at(indices: Mapping[int, Any], where: Callable[[int], int]) -> Any:
      return functools.reduce(jnp.logical_and, (indices[a] == where(a) for a in self.axes))

    own = [refs[block] for block, total in self.pairs if block == total]
    copies = [(refs[block], refs[total]) for block, total in self.pairs if block != total]
    starts = is_at(local, lambda _: 0)
    pl.when(starts)(lambda: self._clear([total for _, total in copies]))
    # An output that the kernel forgets to start must be as undefined as on one device.
    pl.when(starts & ~is_at(positions, lambda _: 0))(lambda: self._clear(own))

    def drop_copies(eqn: JaxprEqn, args: list[Any]) -> list[Any] | None:
      if args and any(args[0] is block for block, _ in copies):
        avals: list[Any] = [var.aval for var in eqn.outvars]
        return [elements.zeros(aval.shape, aval.dtype) for aval in avals]
      return None

    body(drop_copies)

    @pl.when(is_at(local, lambda axis: grid[axis] - 1))
    def _() -> None:
      for block, total in copies:
        if elements.is_scalar_cell(block):
          block[(0,) * block.ndim] = total[(0,) * total.ndim]
        else:
          block[...] = total[...].reshape(block.shape)

  def _clear(self, refs: Sequence[Any]) -> None:
    for ref in refs:
      identity = elements.fill_value(elements.IDENTITY[self.reduction], ref.dtype)
      elements.fill(ref, identity)
