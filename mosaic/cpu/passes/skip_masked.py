"""Marks the parts of a dot that a mask will discard, so that they need not be computed.

Zeros stand in for those parts. The kernel cannot tell, if all that it does with the dot is:

- to select something else in their place;
- to add a number so large that it swallows them, and they are small;
- to multiply them by zeros for another dot, which ignores a zero's sign, and they are finite.

The last two hold if the operands are of moderate size, which is checked as the kernel runs.

    select(%mask, dot(%q, %k), -inf)
becomes
    %cells = alloc();  store(%cells, reduce(reshape(%mask)) {kind='or'})
    select(%mask, partial_dot(%q, %k, %cells), -inf)
"""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from smalti.mosaic import ir
from smalti.mosaic.cpu import cost, dot_plans
from smalti.mosaic.cpu.llvm.target import Target
from smalti.mosaic.cpu.ops import CELL_ROWS, PartialDot, Tasks
from smalti.mosaic.ir import builder, dtypes, ops, rewrite
from smalti.mosaic.ir.builder import Builder

# In multiply-adds: of a dot, and of all its runs, for the sake of the time to compile.
_WORTH_LOOKING, _WORTH_COMPILING = 1 << 19, 1 << 30
# A dot of moderate operands is below 2^63 at any depth that fits in memory. Scaled by this much, it
# is still less than half of the last place of a huge number.
_MODERATE, _MOST_SCALE, _HUGE = 2.0**16, 2.0**8, 2.0**98
_FARTHEST = 16  # How many operations may lie between a dot and its mask.

_Users = Mapping[ir.Value, Sequence[ir.Op | None]]  # None stands for a region's yield.


@dataclasses.dataclass(frozen=True)
class _Gate:
  """Where a dot's only use ends in a mask."""

  dot: ops.Dot
  between: Sequence[ir.Op]  # Elementwise operations, each the only user of the one before.
  op: ops.Elementwise
  mask: ir.Value
  passes: Literal["eq", "ne"]  # How it compares with zero where an element may get through.
  needs_moderation: bool


def run(kernel: ir.Kernel, target: Target) -> None:
  dots = list(_large_dots(kernel.body, 1))
  users = _users(kernel.body) if dots else {}
  gates: dict[ir.Op, _Gate] = {}
  moved: set[ir.Op] = set()  # A mask may be made after its dot, which then has to wait for it.
  for dot, neighbours in dots:
    gate = _gate(dot, users, neighbours)
    if gate and not any(op in moved or op in gates for op in (*gate.between, gate.op)):
      gates[gate.op] = gate
      moved.update([dot, *gate.between])

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if op in moved:
      return op.results
    if gate := gates.get(op):
      dot, b.loc = gate.dot, gate.dot.loc
      width = dot_plans.plan(target, dot.lhs, dot.rhs, dot.result.dtype).tile.tile_shape[1]
      cells = _cells(b, gate, width)
      partial = b.value(PartialDot(dot.lhs, dot.rhs, wanted=cells), dot.result.type)
      for later in (*gate.between, op):
        later.replace_operands({dot.result: partial})
      b.region.ops += gate.between
    return None

  if gates:
    rewrite.rewrite(kernel.body, visit)


def _large_dots(region: ir.Region, runs: int) -> Iterator[tuple[ops.Dot, set[ir.Op]]]:
  """Each with the operations of its region."""
  here = set(region.ops)
  for op in region.ops:
    if isinstance(op, ops.Dot) and op.result.rank == 2 and op.result.dtype is dtypes.F32:
      work = op.result.size * op.lhs.shape[1]
      if work >= _WORTH_LOOKING and work * runs >= _WORTH_COMPILING:
        yield op, here
    count = op.stop if isinstance(op, ops.For) else None
    count = op.count if isinstance(op, (Tasks, ops.Fork)) else count
    for inner in op.regions:
      yield from _large_dots(inner, runs * (cost.trips(count) if count else 1))


def _users(body: ir.Region) -> _Users:
  users: dict[ir.Value, list[ir.Op | None]] = collections.defaultdict(list)
  for region in body.regions():
    for op in region.ops:
      for x in op.operands:
        users[x].append(op)
    for x in region.yields:
      users[x].append(None)
  return users


def _gate(dot: ops.Dot, users: _Users, neighbours: set[ir.Op]) -> _Gate | None:
  x, between = dot.result, list[ir.Op]()
  scale, offset = 1.0, False  # So far `x` is the dot times this, and perhaps plus something.
  while len(users[x]) == 1 and len(between) < _FARTHEST:
    if not (isinstance(op := users[x][0], ops.Elementwise) and op in neighbours):
      break
    other, is_small = op.args[-1] if op.args[0] is x else op.args[0], scale <= _MOST_SCALE
    if op.kind == "select" and op.args[0] is not x:
      return _Gate(dot, between, op, op.args[0], "ne" if op.args[1] is x else "eq", False)
    if op.kind == "add" and is_small and not offset and (choice := ops.computing(other, "select")):
      for side in (1, 2):
        if _magnitude(choice.args[side]) >= _HUGE:
          return _Gate(dot, between, op, choice.args[0], "ne" if side == 2 else "eq", True)
    if op.kind == "mul" and is_small and dot_plans.is_masked(other) and _only_for_dots(op, users):
      return _Gate(dot, between, op, other, "ne", True)
    if op.kind in ("add", "sub") and not offset:
      offset = True
    elif op.kind == "mul" and not offset and _magnitude(other) >= 0:
      scale *= max(1, _magnitude(other))
    else:
      scale = float("inf")
    x, between = op.result, [*between, op]
  return None


def _magnitude(x: ir.Value) -> float:
  """Of a constant. Otherwise NaN, which fails every comparison."""
  constant = (builder.splat_source(x) or x).made_by(ops.Constant)
  return abs(float(constant.value)) if constant else float("nan")


def _only_for_dots(op: ir.Op, users: _Users, limit: int = 8) -> bool:
  """Whether the zeros that `op` makes stay zeros, whatever their sign, until dots take them."""

  def is_blind(user: ir.Op | None) -> bool:
    if isinstance(user, ops.Elementwise):
      is_wide = user.result.dtype.is_float and user.result.dtype.bits >= 16
      return user.kind in ("mul", "convert") and is_wide and _only_for_dots(user, users, limit - 1)
    if isinstance(user, ops.Transpose):
      return _only_for_dots(user, users, limit - 1)
    return isinstance(user, ops.Dot)

  return limit > 0 and all(map(is_blind, users[op.result]))


def _cells(b: Builder, gate: _Gate, width: int) -> ir.Value:
  """A flag for each cell of the dot that is needed, as those that overhang it always are."""
  mask, (m, n) = gate.mask, gate.dot.result.shape
  rows, columns = m // CELL_ROWS, n // width
  cells = b.alloc((-(-m // CELL_ROWS), -(-n // width)), dtypes.BOOL)
  b.store(cells, b.const(1, dtypes.BOOL, cells.shape))
  if not rows * columns:
    return cells
  # Causal masks, windows and padding all show in one of two corners, so other blocks cost nothing.
  corners = [b.apply(gate.passes, b.at(mask, *at), 0) for at in ((0, n - 1), (m - 1, 0))]
  with b.when(b.apply("not", b.all(corners))):
    operands = (gate.dot.lhs, gate.dot.rhs) if gate.needs_moderation else ()
    with b.when(b.all([_is_moderate(b, x) for x in operands])):
      axes = ((0, CELL_ROWS), (0, 1), (1, width), (1, 1))
      by_cell = b.slice(mask, [0, 0], (rows, CELL_ROWS, columns, width), axes)
      wanted = b.reduce("or", b.apply(gate.passes, by_cell, 0), [1, 3])
      b.store(b.slice(cells, [0, 0], (rows, columns)), wanted)
  return cells


def _is_moderate(b: Builder, x: ir.Value) -> ir.Value:
  return b.reduce("and", b.apply("lt", b.apply("abs", b.convert(x, dtypes.F32)), _MODERATE), [0, 1])
