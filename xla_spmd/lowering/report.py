"""What `f.plan(*args)` returns: collectives, replicated ops and memory, with source lines."""

import collections
import dataclasses
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from smalti.xla_spmd.device import elements
from smalti.xla_spmd.importer import rewrites
from smalti.xla_spmd.importer.graph import NONE, Node, itemsize
from smalti.xla_spmd.jaxprs import evaluate, jax_internals, source_lines
from smalti.xla_spmd.lowering.program import Program
from smalti.xla_spmd.planner import _planner
from smalti.xla_spmd.planner._planner import Reduction, StepKind

_STEP_NAMES = {
  StepKind.PERMUTE: "collective-permute",
  StepKind.ALL_TO_ALL: "all-to-all",
  StepKind.REDUCE_SCATTER: "reduce-scatter",
  StepKind.ALL_REDUCE: "all-reduce",
  StepKind.ALL_GATHER: "all-gather",
  StepKind.BROADCAST: "all-reduce",
}

_PRIMITIVE_NAMES = {
  "all_gather": "all-gather",
  "all_to_all": "all-to-all",
  "pmax": "all-reduce",
  "pmin": "all-reduce",
  "ppermute": "collective-permute",
  "psum": "all-reduce",
  "psum_invariant": "all-reduce",
  "reduce_scatter": "reduce-scatter",
}

# Its kind, its mesh axes and its bytes.
Transfer = tuple[str, tuple[Any, ...], int]


@dataclasses.dataclass(frozen=True)
class Collective:
  kind: str  # As HLO names it, such as "all-reduce".
  axes: tuple[Any, ...]
  bytes: int  # What each device puts in, each time that it runs.
  op: str
  file: str
  line: int
  times: int = 1  # The steps of the scans around it. A `while` counts as one step.

  @property
  def total_bytes(self) -> int:
    return self.bytes * self.times


@dataclasses.dataclass(frozen=True)
class Replication:
  """An op whose work is not split as the arrays around it are."""

  op: str
  axes: tuple[Any, ...]
  reason: str
  file: str
  line: int

  def __str__(self) -> str:
    axes = ", ".join(map(repr, self.axes))
    return f"{self.file}:{self.line}: {self.op} is replicated over {axes}: {self.reason}"


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
  mesh: Mapping[Any, int]
  out_specs: Any
  # In both, what moves the most bytes comes first.
  collectives: Sequence[Collective]
  replicated: Sequence[Replication]
  # For each device. The peak counts every intermediate, as if XLA fused nothing.
  argument_bytes: int
  result_bytes: int
  peak_bytes: int

  def __repr__(self) -> str:
    alike: dict[tuple[str, ...], list[Collective]] = collections.defaultdict(list)
    for c in self.collectives:
      alike[c.kind, f"over {','.join(map(str, c.axes))}", c.op, f"{c.file}:{c.line}"].append(c)
    rows = []
    for (kind, axes, *origin), group in sorted(alike.items(), key=lambda x: -_total(x[1])):
      times = sum(c.times for c in group)
      rows.append([kind, axes, f"{_total(group)} bytes", f"in {times}" * (times > 1), *origin])
    widths = [max(map(len, column)) for column in zip(*rows)]
    total = _total(self.collectives)
    lines = [f"collectives: {len(self.collectives)}, {total} bytes from each device"]
    lines += ["  " + "  ".join(filter(None, map(str.ljust, row, widths))).rstrip() for row in rows]
    if self.replicated:
      lines += ["replicated:", *(f"  {r}" for r in self.replicated)]
    lines += [
      f"memory for each device: {self.argument_bytes} bytes of arguments, "
      f"{self.result_bytes} bytes of results, {self.peak_bytes} bytes at the peak",
      f"mesh: {', '.join(f'{name}={size}' for name, size in self.mesh.items())}",
      f"results: {self.out_specs}",
    ]
    return "\n".join(lines)


def _total(collectives: Sequence[Collective]) -> int:
  return sum(c.total_bytes for c in collectives)


def describe(program: Program, out_specs: Any, home: tuple[str, int]) -> Plan:
  """`home` is the function's own line, for what is done to its arguments and results."""
  plan, nodes = program.plan, program.graph.nodes
  known: dict[Any, list[Transfer]] = {}
  found = [
    (nodes[min(step.before, step.op)], nodes[step.op], transfer)
    for step in plan.steps
    for transfer in _of_step(program, step, known)
  ]
  found += [(n, n, transfer) for n in nodes for transfer in _of_op(program, n, known)]

  def collective(place: Node, node: Node, transfer: Transfer) -> Collective:
    """It runs where `place` does, for the sake of `node`."""
    origin = node.origin
    if origin is None and isinstance(node.operands[0], int):  # A result of the function.
      origin = program.graph.producers[node.operands[0]].origin
    where = source_lines.locate(origin) or home
    return Collective(*transfer, _name(node), *where, _times(program, place))

  found.sort(key=lambda entry: entry[0].index)
  collectives = [collective(*entry) for entry in found if entry[2][2]]
  arguments = [plan.buffers(node.index)[-1] for node in program.inputs]
  results = [plan.buffers(node.index)[-1] for node in program.outputs]
  return Plan(
    dict(program.graph.mesh.shape),
    out_specs,
    tuple(sorted(collectives, key=lambda c: -c.total_bytes)),
    _replications(program),
    sum(_bytes(program, buffer) for buffer in arguments),
    sum(_bytes(program, buffer) for buffer in results),
    _planner.peak_bytes(program.problem, plan, arguments + results),
  )


def warn_of_replication(program: Program) -> None:
  for note in _replications(program):
    warnings.warn_explicit(str(note), UserWarning, note.file, note.line)


def _replications(program: Program) -> tuple[Replication, ...]:
  costs: collections.Counter[Replication] = collections.Counter()
  for node in program.graph.nodes:
    if not node.rule.limits:
      continue
    lost = {axis for s in rewrites.shardings_around(node, program.plan) for a in s for axis in a}
    lost.difference_update(*program.plan.axes(node.index))
    if lost:
      where = source_lines.locate(node.origin) or ("<unknown>", 0)
      note = Replication(_name(node), program.group(sorted(lost)).names, node.rule.limits, *where)
      size = sum(_bytes(program, buffer) for buffer in program.plan.buffers(node.index))
      costs[note] += size * _times(program, node)
  return tuple(note for note, _ in costs.most_common())


def _times(program: Program, node: Node) -> int:
  """How often the scans around `node` run it."""
  times = 1
  while node.parent != NONE:
    node = program.graph.nodes[node.parent]
    times *= node.eqn.params.get("length", 1) if node.eqn else 1
  return times


def _name(node: Node) -> str:
  eqn = node.eqn or node.origin
  return eqn.primitive.name if eqn else "result"


def _bytes(program: Program, number: int) -> int:
  buffer = program.plan.buffer(number)
  return math.prod(buffer.shape) * itemsize(program.graph.avals[buffer.value])


def _local_aval(program: Program, number: int) -> Any:
  buffer = program.plan.buffer(number)
  return jax.core.ShapedArray(tuple(buffer.shape), program.graph.avals[buffer.value].dtype)


def _of_step(
  program: Program, step: _planner.Step, known: dict[Any, list[Transfer]]
) -> list[Transfer]:
  if step.kind == StepKind.MASK:
    return []
  names, size = program.group(step.axes).names, _bytes(program, step.source)
  dtype = getattr(program.graph.avals[program.plan.buffer(step.source).value], "dtype", None)
  if step.reduction == Reduction.SUM and elements.is_narrow_float(dtype):
    size = size // np.dtype(dtype).itemsize * 4
  if step.kind == StepKind.EXCHANGE:
    row = size and size // program.plan.buffer(step.source).shape[step.dim]
    return [("collective-permute", names, row * width) for width in step.exchange.sent_widths]
  if step.reduction in (Reduction.NONE, Reduction.SUM, Reduction.PICK):
    return [(_STEP_NAMES[step.kind], names, size)]
  # How other reductions are carried out depends on the dtype.
  aval = _local_aval(program, step.source)
  if (key := (step.reduction, names, aval)) not in known:
    group = program.group(step.axes)
    known[key] = _traced(program, lambda x: group.all_reduce(x, step.reduction), [aval])
  return known[key]


def _of_op(program: Program, node: Node, known: dict[Any, list[Transfer]]) -> list[Transfer]:
  """The collectives in an op's own code."""
  if node.eqn is not None and node.eqn.primitive.name == "shard_map":
    return list(_in_jaxpr(node.eqn.params["jaxpr"]))
  if not any(factor.communicates for factor in node.rule.factors):
    return []
  axes = tuple(map(tuple, program.plan.axes(node.index)))
  if not any(a and factor.communicates for a, factor in zip(axes, node.rule.factors)):
    return []
  if (key := (node.rule, axes)) not in known:
    avals = [
      _local_aval(program, buffer) if isinstance(atom, int) else atom.aval
      for atom, buffer in zip(node.operands, program.plan.buffers(node.index))
    ]
    known[key] = _traced(program, lambda *xs: node.rule.lower(program.site(node), *xs), avals)
  return known[key]


def _traced(program: Program, function: Any, avals: Sequence[Any]) -> list[Transfer]:
  with jax_internals.ambient_mesh(None):
    jaxpr = jax.make_jaxpr(function, axis_env=program.graph.mesh.shape_tuple)(*avals)
  return list(_in_jaxpr(jaxpr))


def _in_jaxpr(jaxpr: Any) -> Iterator[Transfer]:
  for eqn in evaluate.equations(jaxpr):
    names = eqn.params.get("axes", eqn.params.get("axis_name", ()))
    if (kind := _PRIMITIVE_NAMES.get(eqn.primitive.name)) and names != ():
      size = sum(v.aval.size * itemsize(v.aval) for v in eqn.invars)  # type: ignore[attr-defined]
      yield kind, names if isinstance(names, tuple) else (names,), size
