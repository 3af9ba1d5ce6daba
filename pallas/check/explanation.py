"""How a kernel would run: layouts and registers line by line, and the order of its grid."""

import collections
import dataclasses
from collections.abc import Iterator

from smalti.mosaic import ir, layout
from smalti.mosaic.cpu import pipeline
from smalti.mosaic.ir import builder, errors, ops
from smalti.mosaic.layout import constraints
from smalti.mosaic.passes import simplify
from smalti.pallas.check import footprints, tpu_layouts
from smalti.pallas.check.calls import Call
from smalti.pallas.chips import Chip
from smalti.pallas.frontend import locations
from smalti.pallas.frontend.semantics import Semantics
from smalti.pallas.integration import hook
from smalti.pallas.report.diagnostics import Place
from smalti.pallas.report.explanation import Axis, Explanation, Line, Relayout, Value

_Stack = tuple[Place, ...]  # A line, and then its callers.


def explain(call: Call, chip: Chip) -> Explanation:
  frontend, semantics = hook.FRONTENDS[call.primitive], Semantics.of_chip(call.params, chip)
  try:
    with locations.with_callers():
      kernel = frontend(call.in_avals, call.out_avals, call.params, semantics.on_one_core()).kernel
  except Exception as error:  # A kernel that is wrong, or that Smalti cannot compile.
    return Explanation(gap=str(error).partition(" `smalti.enable")[0])
  simplify.drop_dead_code(kernel)
  try:
    if call.on_sparse_core:
      found = Explanation(gap="Smalti does not infer the layouts of a SparseCore's vectors.")
    else:
      found = Explanation(tuple(_lines(kernel, chip)))
  except layout.LayoutConflict as conflict:
    found = Explanation(conflict=conflict, gap=_gap(conflict, chip))
  pipeline.schedule(kernel)
  grid = next((op for op in kernel.body.ops if isinstance(op, ops.Grid) and op.sizes), None)
  if grid is None:
    return found
  declared = grid.declared or [None] * len(grid.sizes)
  axes = map(Axis, (size.known for size in grid.sizes), declared, grid.ordered_because)
  steps, blocks = tuple(footprints.first_steps(grid)), tuple(footprints.of(grid))
  return dataclasses.replace(found, axes=tuple(axes), steps=steps, blocks=blocks)


def _gap(conflict: layout.LayoutConflict, chip: Chip) -> str:
  """A TPU has every relayout and no casts, so there the fault is not the author's to mend."""
  if chip.platform != "tpu":
    return str(conflict)
  lines = " and ".join(dict.fromkeys(str(Place.of(at)) for at in conflict.locations))
  return f"Smalti finds no layouts that suit {lines}, as for a reshape that cuts across registers."


def _layouts(kernel: ir.Kernel, chip: Chip) -> constraints.Layouts:
  if chip.platform == "tpu":
    return tpu_layouts.infer(kernel, chip.sublanes)
  from smalti.pallas.frontend.gpu import layouts  # It brings in the whole of Mosaic GPU.

  return layouts.infer(kernel)


def _lines(kernel: ir.Kernel, chip: Chip) -> Iterator[Line]:
  solved = _layouts(kernel, chip)

  def at_width(solution: layout.Layout, x: ir.Value) -> layout.Layout:
    if chip.platform != "tpu":
      return solution
    return tpu_layouts.packed(solution, x.dtype.bits, chip.sublanes)

  values: dict[_Stack, list[Value]] = collections.defaultdict(list)
  moves: dict[_Stack, list[Relayout]] = collections.defaultdict(list)
  in_memory = {
    op.source for op in kernel.body.walk() if isinstance(op, ops.Annotate) and op.in_memory
  }
  for x, solution in solved.of.items():
    if x.op and not x.op.regions and builder.splat_source(x) is None and x not in in_memory:
      values[_stack(x.op.loc)].append(_value(x, at_width(solution, x), chip))
  for move in solved.relayouts:
    x = move.value
    kind = layout.classify_relayout(move.old, move.new, x.shape).kind
    if kind is not layout.RelayoutKind.FREE:
      ends = at_width(move.old, x), at_width(move.new, x)
      paid = Relayout(ir.Tile(x.shape, x.dtype), *ends, kind.name.lower(), move.cost)
      moves[_stack(move.location)].append(paid)
  stacks: dict[Place, list[_Stack]] = collections.defaultdict(list)
  for stack in {**values, **moves}:
    stacks[stack[0]].append(stack)
  for place in sorted(stacks, key=lambda p: (p.file != kernel.loc.file, p.file, p.line)):
    shared = set.intersection(*map(set, stacks[place]))
    for stack in () if locations.is_library(place.file) else stacks[place]:
      distinct = sorted(dict.fromkeys(values[stack]), key=lambda value: -value.registers)
      callers = tuple(at for at in stack if at not in shared)
      yield Line(place, tuple(distinct), tuple(dict.fromkeys(moves[stack])), callers)


def _stack(location: errors.Location) -> _Stack:
  line = Place(location.file, location.line)
  callers = (Place.of(at) for at in location.callers if not locations.is_library(at.file))
  # A `jnp` function is called from the line that its own equations are given.
  return line, *dict.fromkeys(at for at in callers if (at.file, at.line) != (line.file, line.line))


def _value(x: ir.Value, chosen: layout.Layout, chip: Chip) -> Value:
  count = chosen.num_registers(x.shape)
  wasted = chosen.wasted_positions(x.shape) / (count * chosen.positions)
  if chip.platform == "gpu":  # There a register of the layout is a vector, of any number of words.
    count *= -(-chosen.register_shape[-1] * x.dtype.bits // 32)
  return Value(ir.Tile(x.shape, x.dtype), chosen, count, wasted)
