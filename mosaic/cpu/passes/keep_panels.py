"""Keeps the panels that are packed from read-only operands, for later steps that need the same.

Each thread has slots for them, each tagged with where its panels came from. The loops around a
product only tell whether keeping is likely to pay, and which slot to try: the tag decides.

    tasks(8):  for(0, 4) ^(%k):  %panels = alloc();  nest();  matmul(%o, %a, %panels)
becomes
    %kept = alloc();  %tags = alloc()
    tasks(8):  for(0, 4) ^(%k):  if tag differs:  nest();  matmul(%o, %a, view(%kept, %k))
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.cpu.ops import Matmul, Nest, Position, Read, Tasks, Write
from smalti.mosaic.ir import dtypes, intervals, ops, rewrite
from smalti.mosaic.ir.builder import Builder

# For one product, and for a whole kernel: about one core's part of the last cache.
_ROOM_BYTES, _TOTAL_BYTES = 2 << 20, 4 << 20
_WORTHWHILE_BYTES = 4 << 10  # Of the panels.
_LONGEST_INDEX = 256  # How many values are followed back from where panels come from.

_Loops = tuple[ir.Region, ...]  # Their bodies, outermost first.


@dataclasses.dataclass
class _Plan:
  matmul: Matmul
  packing: Sequence[Nest]
  inputs: Sequence[ir.Value]  # The scalars that decide what is packed.
  counters: Sequence[ir.Value]  # These choose the slot.
  tag: ir.Value | None = None  # That slot's, once it is chosen.


def run(kernel: ir.Kernel) -> None:
  # The products of a kernel on one thread are shared between threads instead.
  if kernel.max_workers == 1 or not any(isinstance(op, Matmul) for op in kernel.body.walk()):
    return
  top, room = Builder(ir.Region(), kernel.loc), _TOTAL_BYTES
  plans: dict[ir.Op, _Plan] = {}
  slots: dict[ir.Op, int] = {}  # By the allocation of the panels.
  for plan in _plans(kernel):
    panels = plan.matmul.rhs
    size = panels.size * panels.dtype.itemsize
    if count := min(math.prod(map(_trips, plan.counters)), min(room, _ROOM_BYTES) // size):
      room -= count * size
      slots[memory.definition(panels)] = count
      plans |= dict.fromkeys([memory.definition(panels), *plan.packing, plan.matmul], plan)

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if (plan := plans.get(op)) is None:
      return None
    if op in slots:
      return [_choose_slot(top, b, plan, slots[op])]
    if op is plan.matmul:
      _pack_unless_kept(b, plan)
      return None
    return []

  if plans:
    rewrite.rewrite(kernel.body, visit)
    kernel.body.ops[:0] = top.region.ops


def _plans(kernel: ir.Kernel) -> Iterator[_Plan]:
  users, written = memory.users(kernel.body), memory.written_roots(kernel.body.walk())
  for region, loops in _regions(kernel.body, ()):
    nests = {inner: op for op in region.ops if isinstance(op, Nest) for inner in op.body.ops}
    own = {op.result for op in region.ops if isinstance(op, ops.Alloc)}
    for matmul in (op for op in region.ops if isinstance(op, Matmul) and op.rhs in own):
      panels = matmul.rhs
      others = [op for op in users[panels] if op is not matmul]
      is_large = panels.size * panels.dtype.itemsize > _WORTHWHILE_BYTES
      if is_large and memory.is_temporary(panels) and all(op in nests for op in others):
        packing = list(dict.fromkeys(nests[op] for op in others))
        if (inputs := _inputs(packing, panels, written)) is not None:
          if (counters := _counters_between_repeats(inputs, loops)) is not None:
            yield _Plan(matmul, packing, inputs, counters)


def _regions(region: ir.Region, loops: _Loops) -> Iterator[tuple[ir.Region, _Loops]]:
  """Those that run in the thread's own frame, each with the loops around it."""
  yield region, loops
  for op in region.ops:
    for inner in op.regions if isinstance(op, (Tasks, ops.For, ops.If)) else ():
      yield from _regions(inner, (*loops, inner) if op.repeats else loops)


def _inputs(
  packing: Sequence[Nest], panels: ir.Value, written: set[ir.Value]
) -> list[ir.Value] | None:
  """The scalars that decide what the nests write, if nothing else does."""
  found: set[ir.Value] = set()
  for nest in packing:
    for op in nest.body.ops:
      if isinstance(op, (Read, Write)):
        base, where = memory.locate(op.ref)
        is_fixed = base.made_by(ops.Operand) and base not in written
        if not (is_fixed if isinstance(op, Read) else base is panels and op.mask is None):
          return None
        found.update(x for start in where.starts for x, _ in start.terms)
      elif not isinstance(op, (ops.Constant, ops.Elementwise, Position)):
        return None
    found.update(x for x in nest.body.captures() if not (x.is_ref or x.made_by(ops.Constant)))
  return sorted(found, key=lambda x: x.serial)


def _counters_between_repeats(inputs: Sequence[ir.Value], loops: _Loops) -> list[ir.Value] | None:
  """Those of the loops inside the innermost one whose next step may well have equal `inputs`.

  Quotients and conditions seldom change from one step to the next, so they are not followed.
  """
  moving, pending = set[ir.Value](), list(inputs)
  while pending:
    if (x := pending.pop()) in moving:
      continue
    moving.add(x)
    if len(moving) > _LONGEST_INDEX or (x.op and x.op.regions):
      return None
    if select := ops.computing(x, "select"):
      pending += select.args[1:]
    elif x.op and not ops.computing(x, "div"):
      pending += x.op.operands
  for depth in reversed(range(len(loops))):
    if moving.isdisjoint(loops[depth].args):
      return [loop.args[0] for loop in loops[depth + 1 :]]
  return None


def _trips(counter: ir.Value) -> int:
  return max(1, min(intervals.of(counter)[1] + 1, _ROOM_BYTES))


def _choose_slot(top: Builder, b: Builder, plan: _Plan, slots: int) -> ir.Value:
  """Where there are too few, the last one serves all the later steps."""
  panels, counters = plan.matmul.rhs, plan.counters
  slot = b.ravel([b.index(i) for i in counters], [_trips(i) for i in counters])
  slot = b.clamp(slot, 0, slots - 1)
  plan.tag = b.at(_zeros(top, (slots, 1 + len(plan.inputs))), slot)
  return b.at(top.alloc((slots, *panels.shape), panels.dtype), slot)


def _zeros(b: Builder, shape: ir.Shape) -> ir.Value:
  ref = b.alloc(shape, dtypes.I64)
  with b.inside(ir.Region()) as body:
    b.op(Write(ref, b.const(0, dtypes.I64)))
  b.op(Nest(shape, body))
  return ref


def _pack_unless_kept(b: Builder, plan: _Plan) -> None:
  assert plan.tag is not None
  words = [b.index(1), *(_word(b, x) for x in plan.inputs)]  # The first is 0 in an empty slot.
  tag = {b.at(plan.tag, i): word for i, word in enumerate(words)}
  is_kept = b.all([b.apply("eq", b.load(cell), word) for cell, word in tag.items()])
  with b.when(b.apply("not", is_kept)):
    b.region.ops += plan.packing
    for cell, word in tag.items():
      b.store(cell, word)
  sources = memory.read_roots(op for nest in plan.packing for op in nest.body.ops)
  plan.matmul.upcoming = [
    x if sources.isdisjoint(memory.roots(x)) else _unless(b, is_kept, x)
    for x in plan.matmul.upcoming
  ]


def _word(b: Builder, x: ir.Value) -> ir.Value:
  if x.dtype.is_float and x.dtype.bits < 8:  # No integer is as wide as each of these.
    x = b.convert(x, dtypes.F32)
  return b.index(b.bitcast(x, dtypes.unsigned(x.dtype.bits)) if x.dtype.is_float else x)


def _unless(b: Builder, is_kept: ir.Value, upcoming: ir.Value) -> ir.Value:
  """Where these panels were kept, so were the next. Then a single row is prefetched, in vain."""
  row = b.slice(upcoming, [0, 0], upcoming.shape, ((None, 0), (1, 1)))
  return b.value(ops.Choose(is_kept, row, upcoming), upcoming.type)
