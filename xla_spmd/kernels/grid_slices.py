"""What the rules of all kernels share: from the axes that can be split, to one device's call.

A grid axis is a factor if its steps are independent and it tiles one dimension of every result, or
if the kernel only accumulates along it. An operand's dimension that it tiles is split with it. Any
other is held whole, and indexed as before.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from smalti.jaxlib_ext.arrays import uneven
from smalti.jaxlib_ext.jaxprs.grids import GridFacts, GridSlice, Tiling
from smalti.xla_spmd.device.collectives import Group
from smalti.xla_spmd.jaxprs import evaluate, jax_internals
from smalti.xla_spmd.kernels.accumulators import Accumulators
from smalti.xla_spmd.planner._planner import Priority, Reduction
from smalti.xla_spmd.rules import edges, effects
from smalti.xla_spmd.rules.rule import (
  Dim,
  Factor,
  Operation,
  Rule,
  Site,
  Split,
  Target,
  shape_of,
  whole_tensors,
)


@dataclasses.dataclass(frozen=True)
class Axis:
  number: int
  steps: int
  tilings: Sequence[Tiling | None]  # For each operand, and then each result.


@dataclasses.dataclass(frozen=True)
class Run:
  """The steps of an axis that one device runs."""

  axis: Axis
  split: Split
  steps: int
  is_padded: bool  # Whether some device's last steps are past the end of the grid.


@dataclasses.dataclass(frozen=True)
class LocalCall:
  """The part of a call that one device makes."""

  site: Site
  operands: Sequence[Any]
  results: Sequence[Any]  # Abstract values.
  runs: Sequence[Run]  # Of the axes that are split.
  accumulators: Accumulators | None  # If an axis is split along which the kernel accumulates.

  def offsets(self) -> Any:
    """This device's first step along each axis that is split."""
    return jnp.stack([run.split.start() for run in self.runs])

  def grid(self, whole: Sequence[Any]) -> tuple[Any, ...]:
    sizes = {run.axis.number: run.steps for run in self.runs}
    return tuple(sizes.get(*pair) for pair in enumerate(whole))

  def metadata(self, offsets: int, *, is_grid: bool = True) -> Any:
    """That of the call, once the offsets are its operand `offsets`.

    The axes of an `emit_pipeline` are not those of the call's grid.
    """
    eqn, axes = self.site.eqn, [run.axis for run in self.runs]
    shapes, tilings = _whole_shapes(eqn), list(zip(*(axis.tilings for axis in axes)))
    shapes.insert(offsets, (len(axes),))
    tilings.insert(offsets, (None,) * len(axes))
    numbers = tuple(axis.number if is_grid else None for axis in axes)
    part = GridSlice(numbers, offsets, tuple(shapes), tuple(tilings))
    return jax_internals.FrozenDict({**(eqn.params["metadata"] or {}), **part.to_metadata()})


def facts_of(
  target: Target, primitive: str, operands: Sequence[Any], results: Sequence[Any], params: Any
) -> GridFacts:
  if target.analyze_kernel is None:
    return GridFacts(None, "no compiler analyses its steps")
  return target.analyze_kernel(primitive, operands, results, params, target.platform)


def obstacle(
  op: Operation, axis: Axis, facts: GridFacts, aliases: Sequence[tuple[int, int]]
) -> str | None:
  """Why an axis of a kernel cannot be split, if it cannot. `aliases` go from operand to result."""
  results = axis.tilings[len(op.operands) :]
  if facts.accumulation and axis.number in facts.accumulation.axes:
    return None
  if not any(results):
    return "walks the blocks of no result, and the kernel is not proved only to accumulate along it"
  if not all(results):
    return "does not walk the blocks of every result"
  if any(axis.tilings[source] != results[result] for source, result in aliases):
    return "walks a result, but not the operand aliased to it"
  return facts.obstacles[axis.number]


def rule(
  op: Operation,
  name: str,
  verdicts: Sequence[tuple[Axis, str | None]] | str,
  bind: Callable[[LocalCall], list[Any]],
  accumulators: Accumulators | None = None,
  *,
  skips_steps: bool = False,
) -> Rule:
  """The rule of the kernel `name`.

  Args:
    verdicts: Each axis, with why it cannot be split if it cannot. Or why none can.
    bind: Makes one device's call.
    skips_steps: Whether `bind` takes runs that are padded. If not, or if a block overhangs its
      array, the last device makes a call of its own, on arrays that end where the whole ones do.
  """
  axes, why = [], verdicts
  if not isinstance(verdicts, str):
    axes = [axis for axis, reason in verdicts if reason is None]
    why = "; ".join(f"grid axis {a.number} {why}" for a, why in verdicts if why and a.steps != 1)
  summed = accumulators.axes if accumulators else ()
  reduction = accumulators.reduction if accumulators else Reduction.NONE
  factors = [Factor(a.steps, reduction if a.number in summed else Reduction.NONE) for a in axes]
  tensors = whole_tensors(op)
  for factor, axis in enumerate(axes):
    for dims, tiling in zip(tensors, axis.tilings):
      if tiling:
        dims[tiling.dim] = Dim(factor, tiling.block)

  def lower(site: Site, *operands: Any) -> list[Any]:
    split = [(axis, part) for axis, part in zip(axes, site.splits) if part.sharded]
    is_partial = any(axis.number in summed for axis, _ in split)
    return _call(site, operands, split, bind, accumulators if is_partial else None, skips_steps)

  why = why or "no grid axis walks the blocks of the sharded dimension"
  return Rule(factors, tensors, lower, Priority.CONTRACTION, limits=f"in the kernel {name}, {why}")


def _whole_shapes(eqn: JaxprEqn) -> list[tuple[int, ...]]:
  return [shape_of(var.aval) for var in (*eqn.invars, *eqn.outvars)]


def _call(
  site: Site,
  operands: Sequence[Any],
  split: Sequence[tuple[Axis, Split]],
  bind: Callable[[LocalCall], list[Any]],
  accumulators: Accumulators | None,
  skips_steps: bool,
) -> list[Any]:
  whole, types = _whole_shapes(site.eqn), list(site.eqn.params["out_avals"])
  if accumulators:
    types = [aval.update(dtype=dtype) for aval, dtype in zip(types, accumulators.dtypes)]
  runs = {a.number: Run(a, s, s.chunk, s.chunk * s.group.size > a.steps) for a, s in split}
  ragged = [
    run
    for run in runs.values()
    if (run.is_padded and not skips_steps)
    or any(t and shape[t.dim] % t.block for t, shape in zip(run.axis.tilings, whole))
  ]

  def call(is_last: Sequence[bool]) -> list[Any]:
    shapes = [list(shape) for shape in (*map(jnp.shape, operands), *site.shapes)]
    own = dict(runs)
    for run, last in zip(ragged, is_last):
      axis, first = run.axis, run.split.last * run.split.chunk
      own[axis.number] = Run(axis, run.split, axis.steps - first if last else run.steps, False)
      for local, shape, tiling in zip(shapes, whole, axis.tilings):
        if last and tiling:
          local[tiling.dim] = shape[tiling.dim] - first * tiling.block
    cut = [uneven.resize(x, tuple(shape)) if shape else x for x, shape in zip(operands, shapes)]
    results = list(map(jax_internals.on_this_mesh, types, shapes[len(cut) :]))
    made = bind(LocalCall(site, cut, results, list(own.values()), accumulators))
    return list(map(uneven.resize, made, site.shapes))

  dtypes = [aval.dtype for aval in types]
  reduction = accumulators.reduction if accumulators else Reduction.SUM
  cases = [
    (part.group, [None if n > part.last else n == part.last for n in range(part.group.size)])
    for part in (run.split for run in ragged)
  ]
  run_here = functools.partial(edges.specialize, site, cases, call, dtypes, reduction)
  if not _calls_the_host(site.eqn):
    return run_here()
  busy = {axis for part in site.splits for axis in part.group.axes}
  replicas = Group(site.all_devices.mesh, tuple(sorted(set(site.all_devices.axes) - busy)))
  return effects.once(replicas, run_here, list(map(jax_internals.on_this_mesh, types, site.shapes)))


def _calls_the_host(kernel: JaxprEqn) -> bool:
  bodies = kernel.params.get("jaxprs") or [kernel.params["jaxpr"]]
  return any(e.primitive.name in effects.HOST_CALLS for b in bodies for e in evaluate.equations(b))
