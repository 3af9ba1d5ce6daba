"""Evaluates the intervals of integers again, given more than the builder knew of some."""

from collections.abc import Mapping, Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import intervals, ops


class Ranges:
  """Gives the interval of any integer or boolean, if each of `assumed` lies in its own."""

  def __init__(self, assumed: Mapping[ir.Value, intervals.Interval]) -> None:
    self._found = dict(assumed)
    self._from_data: set[ir.Value] = set()

  def __call__(self, value: ir.Value) -> intervals.Interval:
    pending = [value]  # An explicit stack, because unrolled kernels make long chains.
    while pending:
      x = pending.pop()
      if x not in self._found:
        inputs = _inputs(x)
        if missing := [v for v in inputs if v not in self._found]:
          pending += [x, *missing]
        else:
          self._evaluate(x, inputs)
    return self._found[value]

  def assume_anew(
    self, assumed: Mapping[ir.Value, intervals.Interval], dependents: Sequence[ir.Value]
  ) -> None:
    """Forgets only `dependents`, which must include all that follows from `assumed`."""
    for x in dependents:
      self._found.pop(x, None)
    self._from_data.difference_update(dependents)
    self._found.update(assumed)

  def depends_on_data(self, value: ir.Value) -> bool:
    """Whether memory, or arithmetic on floats, has a say in `value`."""
    self(value)
    return value in self._from_data

  def _evaluate(self, x: ir.Value, inputs: Sequence[ir.Value]) -> None:
    op, ranges, found = x.op, [self._found[v] for v in inputs], None
    if inputs:
      found = (
        intervals.infer(op.kind, ranges, x.dtype) if isinstance(op, ops.Elementwise) else ranges[0]
      )
    self._found[x] = found or intervals.of(x)
    is_data = x.known is None and not inputs and isinstance(op, _DATA)
    if is_data or not self._from_data.isdisjoint(inputs):
      self._from_data.add(x)


_DATA = (ops.Reading, ops.SemaphoreRead, ops.Elementwise)


def _inputs(x: ir.Value) -> Sequence[ir.Value]:
  """The integers that `x` follows from, if it follows from such alone."""
  op = x.made_by(ops.Elementwise, ops.Annotate) if x.known is None else None
  return op.operands if op and not any(v.dtype.is_float for v in op.operands) else ()
