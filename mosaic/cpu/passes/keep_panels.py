"""Keeps the panels that are packed from read-only operands, for later steps that need the same.

Each thread has slots for them, each tagged with where its panels came from. The loops around a
product only tell whether keeping is likely to pay, and which slot to try: the tag decides.

    tasks(8):  for(0, 4) ^(%k):  %panels = alloc();  nest();  matmul(%o, %a, %panels)
becomes
    %kept = alloc();  %tags = alloc()
    tasks(8):  for(0, 4) ^(%k):  if tag differs:  nest();  matmul(%o, %a, view(%kept, %k))
"""

import math
from collections.abc import Iterable, Iterator, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.cpu.ops import Matmul, Nest, Position, Read, Tasks, Write
from smalti.mosaic.ir import dtypes, intervals, ops, rewrite
from smalti.mosaic.ir.builder import Builder

# For one product, and for a whole kernel: about one core's part of the last cache.
_ROOM_BYTES, _TOTAL_BYTES = 2 << 20, 4 << 20
_WORTHWHILE_BYTES = 4 << 10  # Of the panels.

_Loops = tuple[ir.Region, ...]  # Their bodies, outermost first.


def run(kernel: ir.Kernel) -> None:
  if kernel.max_workers == 1:  # Its products are shared between threads instead.
    return
  keeper = _Keeper(kernel)
  for region, loops in list(_regions(kernel.body, ())):
    keeper.keep_in(region, loops)
  kernel.body.ops[:0] = keeper.top.region.ops
  rewrite.substitute(kernel.body, keeper.replaced)


def _regions(region: ir.Region, loops: _Loops) -> Iterator[tuple[ir.Region, _Loops]]:
  """Those that run in the thread's own frame, each with the loops around it."""
  yield region, loops
  for op in region.ops:
    for inner in op.regions if isinstance(op, (Tasks, ops.For, ops.If)) else ():
      yield from _regions(inner, (*loops, inner) if op.repeats else loops)


class _Keeper:
  def __init__(self, kernel: ir.Kernel) -> None:
    self.users, self.written = memory.users(kernel.body), memory.written_roots(kernel.body.walk())
    self.top, self.room = Builder(ir.Region(), kernel.loc), _TOTAL_BYTES
    self.replaced: dict[ir.Value, ir.Value] = {}

  def keep_in(self, region: ir.Region, loops: _Loops) -> None:
    nests = {inner: op for op in region.ops if isinstance(op, Nest) for inner in op.body.ops}
    for matmul in [op for op in region.ops if isinstance(op, Matmul)]:
      panels, size = matmul.rhs, matmul.rhs.size * matmul.rhs.dtype.itemsize
      most = min(self.room, _ROOM_BYTES) // max(size, 1)
      if not (most and size >= _WORTHWHILE_BYTES and panels.made_by(ops.Alloc)):
        continue
      others = [op for op in self.users[panels] if op is not matmul]
      if not (memory.is_temporary(panels) and all(op in nests for op in others)):
        continue
      packing = list(dict.fromkeys(nests[op] for op in others))
      if (inputs := self._inputs(packing, panels)) is None or panels.op not in region.ops:
        continue
      if (counters := _counters_between_repeats(inputs, loops)) is not None:
        self._keep(region, matmul, packing, inputs, counters, most)

  def _inputs(self, packing: Sequence[Nest], panels: ir.Value) -> list[ir.Value] | None:
    """The scalars that decide what the nests write, if nothing else does."""
    found: list[ir.Value] = []
    for nest in packing:
      for op in nest.body.ops:
        if isinstance(op, (Read, Write)):
          base, where = memory.locate(op.ref)
          is_fixed = base.made_by(ops.Operand) and base not in self.written
          if not (is_fixed if isinstance(op, Read) else base is panels and op.mask is None):
            return None
          found += (x for start in where.starts for x, _ in start.terms)
        elif not isinstance(op, (ops.Constant, ops.Elementwise, Position)):
          return None
      found += (x for x in nest.body.captures() if not (x.is_ref or x.made_by(ops.Constant)))
    return sorted(set(found), key=lambda x: x.serial)

  def _keep(
    self,
    region: ir.Region,
    matmul: Matmul,
    packing: Sequence[Nest],
    inputs: Sequence[ir.Value],
    counters: Sequence[ir.Value],
    most: int,
  ) -> None:
    panels, trips = matmul.rhs, [min(most, max(1, intervals.of(i)[1] + 1)) for i in counters]
    slots = min(most, math.prod(trips))
    self.room -= slots * panels.size * panels.dtype.itemsize
    kept = self.top.alloc((slots, *panels.shape), panels.dtype)
    tags = _zeros(self.top, (slots, 1 + len(inputs)))
    old, region.ops = region.ops, []
    b = Builder(region, matmul.loc)
    # Where there are too few slots, the last one serves all the later steps.
    slot = b.clamp(b.ravel([b.index(i) for i in counters], trips), 0, slots - 1)
    self.replaced[panels] = b.at(kept, slot)
    for op in old:
      if op is matmul:
        words = [b.index(1), *(_word(b, x) for x in inputs)]  # The first is 0 in an empty slot.
        tag = {b.at(tags, slot, i): word for i, word in enumerate(words)}
        is_kept = b.all([b.apply("eq", b.load(cell), x) for cell, x in tag.items()])
        with b.when(b.apply("not", is_kept)):
          b.region.ops += packing
          for cell, x in tag.items():
            b.store(cell, x)
        sources = memory.read_roots(inner for nest in packing for inner in nest.body.ops)
        matmul.upcoming = [
          x if sources.isdisjoint(memory.roots(x)) else _unless(b, is_kept, x)
          for x in matmul.upcoming
        ]
      if op not in packing:
        region.ops.append(op)


def _word(b: Builder, x: ir.Value) -> ir.Value:
  if x.dtype.is_float and x.dtype.bits < 8:  # No integer is as wide as each of these.
    x = b.convert(x, dtypes.F32)
  return b.index(b.bitcast(x, dtypes.unsigned(x.dtype.bits)) if x.dtype.is_float else x)


def _unless(b: Builder, is_kept: ir.Value, upcoming: ir.Value) -> ir.Value:
  """Where these panels were kept, so were the next. Then a single row is prefetched, in vain."""
  row = b.slice(upcoming, [0, 0], upcoming.shape, ((None, 0), (1, 1)))
  return b.value(ops.Choose(is_kept, row, upcoming), upcoming.type)


def _zeros(b: Builder, shape: ir.Shape) -> ir.Value:
  ref = b.alloc(shape, dtypes.I64)
  with b.inside(ir.Region()) as body:
    b.op(Write(ref, b.const(0, dtypes.I64)))
  b.op(Nest(shape, body))
  return ref


def _counters_between_repeats(inputs: Iterable[ir.Value], loops: _Loops) -> list[ir.Value] | None:
  """Those of the loops inside the innermost one whose next step may well have equal `inputs`."""
  moving = _moving_with(inputs)
  for depth in reversed(range(len(loops))):
    if moving.isdisjoint(loops[depth].args):
      return [loop.args[0] for loop in loops[depth + 1 :]]
  return None


def _moving_with(values: Iterable[ir.Value]) -> set[ir.Value]:
  """What `values` are computed from, but for quotients and conditions, which seldom change."""
  found, pending = set(), list(values)
  while pending:
    if (x := pending.pop()) not in found:
      found.add(x)
      if select := ops.computing(x, "select"):
        pending += select.args[1:]
      elif x.op and not ops.computing(x, "div"):
        pending += x.op.uses()
  return found
