"""A TPU's part in layout inference.

Layouts are solved as if every element were a word, since a conversion repacks its operand anyway.
`packed` then gives the layout at a value's own width.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence

from smalti.mosaic import ir, layout
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import ops
from smalti.mosaic.layout import Implicit, Layout, constraints
from smalti.pallas.check.tiles import LANES


class _Tpu(constraints.Chip):
  def __init__(self, kernel: ir.Kernel, sublanes: int) -> None:
    self._sublanes = sublanes
    self._layout = functools.partial(layout.tpu, sublanes=sublanes)
    # The matrix unit takes its right-hand side transposed for nothing.
    self._latched = {op.rhs for op in kernel.body.walk() if isinstance(op, ops.Dot)}

  def defaults(self, x: ir.Value) -> Sequence[Layout]:
    return [self._layout(x.rank)]

  def splat(self, x: ir.Value) -> Layout:
    return self._layout(x.rank, offsets=(None, None))

  def demands(self, op: ir.Op) -> Iterable[tuple[ir.Value, Layout]]:
    if isinstance(op, (ops.Load, ops.Store)) and not memory.is_temporary(op.ref):
      x = op.result if isinstance(op, ops.Load) else op.value
      if x.rank:
        yield x, self._layout(x.rank, offsets=_offsets(op.ref, self._sublanes))
    elif isinstance(op, ops.Dot):
      for x in (*op.operands, op.result):
        if not (x in self._latched and x.made_by(ops.Transpose)):
          yield x, self._layout(x.rank)
    elif isinstance(op, ops.Transpose) and op.result not in self._latched:
      yield op.result, self._layout(op.result.rank)


def _offsets(ref: ir.Value, sublanes: int) -> tuple[int, int]:
  """Where in a tile of memory a window begins. A single row is loaded into the first sublane."""
  _, where = memory.locate(ref)
  found = [0, 0]
  for i, (dim, _), unit in zip((1, 0), where.axes[::-1], (LANES, sublanes)):
    if dim == len(where.starts) - 2 + i:
      found[i] = where.starts[dim].constant % unit
  return found[0], found[1]


def infer(kernel: ir.Kernel, sublanes: int) -> constraints.Layouts:
  return constraints.infer(kernel, _Tpu(kernel, sublanes))


def packed(words: Layout, bits: int, sublanes: int) -> Layout:
  """The layout of narrower elements that corresponds to `words`."""
  if bits in (1, 32, 64):
    return words
  starts = (None, 0, *(dim.offset for dim in words.dims[-2:]))
  implicits = [Implicit.NONE] * (words.rank > 1) + [Implicit.SECOND_MINOR, Implicit.MINOR]
  for rows, columns, implicit in itertools.product(starts, starts, implicits):
    if (rows or 0) < sublanes:
      if (
        layout.tpu(words.rank, offsets=(rows, columns), implicit=implicit, sublanes=sublanes)
        == words
      ):
        return layout.tpu(
          words.rank, bits, offsets=(rows, columns), implicit=implicit, sublanes=sublanes
        )
  return words
