"""Cuts a long region into functions, since LLVM's time grows faster than a function's length.

The values that pass from one part to a later one wait in slots on the stack, so that no function
holds more of them than it uses.
"""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.cpu.llvm.builder import Function, Val
from smalti.mosaic.cpu.llvm.frame import Frame

_LONGEST = 256  # In operations.


def parts(region: ir.Region) -> list[list[ir.Op]]:
  found: list[list[ir.Op]] = [[]]
  length = 0
  for op in region.ops:
    if length + (own := _length(op)) > _LONGEST and found[-1]:
      found.append([])
      length = 0
    found[-1].append(op)
    length += own
  return found


def _length(op: ir.Op) -> int:
  """What `op` adds to the function that it is in."""
  if op.is_outlined:
    return 4
  inner = (sum(map(_length, region.ops)) for region in op.regions)
  return 1 + sum(n if n <= _LONGEST else n // _LONGEST for n in inner) if op.regions else 1


class Slots:
  """Gives each value that is saved eight bytes for each of its registers."""

  def __init__(self, frame: Frame) -> None:
    self._saved = Frame(frame.fn, frame.target)  # Only for the form of each value.
    self._first: dict[ir.Value, int] = {}
    self.count = 0

  def save(self, frame: Frame, address: Val, values: Sequence[ir.Value]) -> None:
    for value in values:
      self._saved.values[value], self._first[value] = frame.values[value], self.count
      for register in frame.registers([value]):
        frame.fn.store(register, frame.fn.offset(address, self.count, 8))
        self.count += 1

  def restore(self, fn: Function, address: Val, values: Sequence[ir.Value]) -> Frame:
    received = (
      fn.load(register.type, fn.offset(address, self._first[value] + i, 8))
      for value in values
      for i, register in enumerate(self._saved.registers([value]))
    )
    return self._saved.passed_to(fn, values, received)
