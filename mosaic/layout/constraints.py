"""Infers the layout of every tile in a kernel as written, for a TPU or a GPU.

This module says how each operation relates its operands' layouts to its result's. A `Chip` says
what the hardware prefers and demands, and which relayouts it can do.
"""

import abc
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence

from smalti.mosaic import ir, layout
from smalti.mosaic.ir import builder, errors, ops
from smalti.mosaic.layout import Layout, Relation


class Chip(abc.ABC):
  """A target's part in inference."""

  @abc.abstractmethod
  def defaults(self, x: ir.Value) -> Sequence[Layout]:
    """What `x` may take if nothing decides for it. The first that fits its uses wins."""

  @abc.abstractmethod
  def splat(self, x: ir.Value) -> Layout:
    """The layout of a tile whose elements are all one scalar."""

  def demands(self, op: ir.Op) -> Iterable[tuple[ir.Value, Layout]]:
    """The layouts in which `op` must get operands or give results."""
    return ()

  def can_relayout(self, old: Layout, new: Layout) -> bool:
    return True


@dataclasses.dataclass(frozen=True)
class Relayout:
  """`value` must change its layout for the operation at `location`."""

  value: ir.Value
  old: Layout
  new: Layout
  location: errors.Location
  cost: float


@dataclasses.dataclass(frozen=True)
class Layouts:
  of: dict[ir.Value, Layout]  # Each tile that lies in registers.
  relayouts: tuple[Relayout, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class _Edge:
  """A relation that an operation wants. A layout in place of a value is one that it demands."""

  source: ir.Value
  target: ir.Value | Layout
  relation: Relation
  op: ir.Op
  moves_target: bool = False  # Whether a relayout would come after the operation, not before it.


_SAME = Relation.same()


def infer(kernel: ir.Kernel, chip: Chip) -> Layouts:
  """Also gives each broadcast of a tile its `layout`, which its operand cannot determine.

  An `annotate` with a `layout` is a cast. One with `in_memory` is an operand that the hardware
  reads from memory. Raises `LayoutConflict` if only a relayout that the chip lacks would do.
  """
  problem = _Problem(kernel, chip)
  breakable: Collection[_Edge] = set(problem.edges)
  while True:
    layouts, paid = problem.solve(breakable)
    refused = {edge for edge, move in paid.items() if not chip.can_relayout(move.old, move.new)}
    if not refused:
      break
    # With the rest made rigid too, the solver traces the clash to the two lines that cause it.
    breakable = {e for e in breakable if e in paid or isinstance(e.op, ops.Annotate)} - refused
  for op in kernel.body.walk():
    if isinstance(op, ops.Broadcast) and op.source.is_array and op.result in layouts:
      op.layout = layouts[op.result]
  return Layouts(layouts, tuple(paid.values()))


class _Problem:
  def __init__(self, kernel: ir.Kernel, chip: Chip) -> None:
    self.chip = chip
    self.origins: dict[ir.Value, errors.Location] = {}  # The values that the solver decides.
    self.pins: dict[ir.Value, Layout] = {}
    self.splats: dict[ir.Value, Layout] = {}  # These take any layout for nothing.
    in_memory: set[ir.Value] = set()
    edges = []
    for op in kernel.body.walk():
      demands = list(chip.demands(op))
      if isinstance(op, ops.Annotate) and op.layout is not None:
        demands.append((op.result, op.layout))
      self.pins.update((x, wanted) for x, wanted in demands if x.op is op)
      stays_in_memory = isinstance(op, ops.Annotate) and op.in_memory
      stays_in_memory = stays_in_memory or not in_memory.isdisjoint(op.operands)
      for x in (*op.results, *(arg for region in op.regions for arg in region.args)):
        if not x.rank or not x.size or (x.is_ref and not _is_variable(x)):
          continue
        if stays_in_memory and not op.regions and x not in self.pins:
          in_memory.add(x)
        elif x not in self.pins and self._is_splat(x):
          self.splats[x] = chip.splat(x)
        else:
          self.origins[x] = op.loc
      edges += [_Edge(x, wanted, _SAME, op) for x, wanted in demands if x.op is not op]
      edges += _edges(op)
    self.edges = [
      edge
      for edge in edges
      if all(isinstance(x, Layout) or x in self.origins for x in (edge.source, edge.target))
    ]

  def _is_splat(self, x: ir.Value) -> bool:
    op = x.made_by(ops.Annotate)
    return op.source in self.splats if op else builder.splat_source(x) is not None

  def solve(
    self, breakable: Collection[_Edge]
  ) -> tuple[dict[ir.Value, Layout], dict[_Edge, Relayout]]:
    solver, variables = layout.Solver(), {}
    for x, loc in self.origins.items():
      candidates = [self.pins[x]] if x in self.pins else self.chip.defaults(x)
      variables[x] = solver.variable(candidates, is_open=x not in self.pins, location=loc)
    for edge in self.edges:
      loc, moved = edge.op.loc, _moved(edge)
      if isinstance(edge.target, Layout):
        target = solver.variable([edge.target], location=loc)
      else:
        target = variables[edge.target]
      weight, shape = (1.0, moved.shape) if edge in breakable else (None, None)
      solver.relate(
        variables[edge.source], target, edge.relation, weight=weight, shape=shape, location=loc
      )
    solution = solver.solve()
    paid = {}
    for broken in solution.relayouts:
      edge = self.edges[broken.index]
      ends = solution.layouts[broken.source], solution.layouts[broken.target]
      old, new = edge.relation.repair(*ends) or ends
      paid[edge] = Relayout(_moved(edge), old, new, broken.location, broken.cost)
    layouts = {x: solution.layouts[i] for x, i in variables.items() if not x.is_ref}
    return layouts | self.splats, paid


def _moved(edge: _Edge) -> ir.Value:
  return edge.target if edge.moves_target and isinstance(edge.target, ir.Value) else edge.source


def _is_variable(ref: ir.Value) -> bool:
  """Whether `ref` is what on a chip is a value that stays in registers."""
  alloc = ref.made_by(ops.Alloc)
  return alloc is not None and alloc.space in (ir.Space.TEMP, ir.Space.REGS)


def _edges(op: ir.Op) -> Iterator[_Edge]:
  def same(sources: Iterable[ir.Value], targets: Iterable[ir.Value]) -> Iterator[_Edge]:
    return (_Edge(x, y, _SAME, op) for x, y in zip(sources, targets))

  def like(sources: Sequence[ir.Value], target: ir.Value) -> Iterator[_Edge]:
    return same(sources, [target] * len(sources))

  match op:
    case ops.Elementwise() | ops.Annotate() | ops.Concatenate() | ops.Load():
      yield from like(op.operands, op.result)
    case ops.Gather():
      yield from like(op.indices, op.result)
    case ops.Store() | ops.Scatter():
      yield from like([*filter(None, [op.mask]), *op.indices], op.value)
      yield from same([op.value], [op.ref] * isinstance(op, ops.Store))
    case ops.Broadcast(source=x):
      dims = [d if n == op.result.shape[d] else None for n, d in zip(x.shape, op.dims)]
      yield _Edge(x, op.result, Relation.broadcast(dims), op)
    case ops.Transpose(source=x):
      yield _Edge(x, op.result, Relation.transposed(op.order), op)
    case ops.Reshape(source=x):
      yield _Edge(x, op.result, Relation.reshaped(x.shape, op.result.shape), op)
    case ops.Reduce(source=x):
      yield _Edge(x, op.result, Relation.reduced(op.dims), op, moves_target=True)
    case ops.Slice(source=x) if op.axes == builder.unit_axes(x.rank):
      yield from like([x], op.result)
    case ops.If() | ops.For() | ops.While() if count := len(op.results):
      yield from same(() if isinstance(op, ops.If) else op.inits, op.results)
      for region in op.regions:
        yield from same(op.results, region.args[-count:])
        yield from same(region.yields, op.results)
