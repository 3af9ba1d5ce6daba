"""Finds grid axes that are declared `parallel`, though their steps depend on each other.

A chip with two cores splits such an axis between them. `strict` warns of each finding, so only a
dependence that two steps are shown to have is one. `explain` tells where independence is unproved.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

from smalti.jaxlib_ext.jaxprs import calls
from smalti.pallas.check import formulas, tpu_blocks
from smalti.pallas.check.calls import Call
from smalti.pallas.check.walk import Body, Ref, Step
from smalti.pallas.report.diagnostics import Diagnostic

_MOST_STEPS = 33  # Along an axis, whose blocks are compared.
_WRITES = ("swap", "masked_swap", "addupdate")
_READS = ("get", "masked_load", "addupdate")


def diagnose(call: Call, body: Body) -> Iterator[Diagnostic]:
  claims = getattr(call.params["compiler_params"], "dimension_semantics", None)
  if (mapping := call.grid_mapping) is None or not claims:
    return
  axes = [a for a in range(len(mapping.grid)) if a not in mapping.vmapped_dims]
  uses: dict[Ref, list[Step]] = {ref: [] for ref in body.arguments}
  for step in body.steps:
    for ref in (x for x in step.operands if isinstance(x, Ref) and x in uses):
      uses[ref].append(step)
  scratch = body.arguments[mapping.slice_scratch_ops]
  for own, (axis, claim) in enumerate(zip(axes, claims)):
    size = mapping.grid[axis] if isinstance(mapping.grid[axis], int) else 2
    if str(getattr(claim, "value", claim)).lower() != "parallel" or size < 2:
      continue
    first: dict[Hashable, int] = dict.fromkeys(range(len(axes)), 0)
    faults = [
      *(_revisit(b, uses[b.ref], mapping, axis, size) for b in tpu_blocks.blocks(call, body)),
      *(_carry(ref, uses[ref], first, own, size) for ref in scratch),
    ]
    for step, fault in filter(None, faults):
      message = f"Grid axis {own} is declared `parallel`, but {fault}."
      hint = (
        'Declare it "arbitrary" in `dimension_semantics`. A TPU with two cores gives each a part '
        "of a parallel axis, with blocks and scratch of its own."
      )
      yield Diagnostic("warning", "parallel-axis", message, step.place, hint)


def _revisit(
  block: tpu_blocks.Block, uses: Sequence[Step], mapping: Any, axis: int, size: int
) -> tuple[Step, str] | None:
  """Each core would write all of its own copy of the block back."""
  writes = [step for step in uses if step.name in _WRITES]
  if not (block.is_output and writes and block.ref.tpu_space in ("vmem", "smem")):
    return None
  seen: dict[Hashable, int] = {}
  unknowns: dict[Hashable, object] = {}
  for index in range(min(size, _MOST_STEPS)):
    position = [index * (a == axis) for a in range(len(mapping.grid))]
    place = _evaluate(block.mapping.index_map_jaxpr, position, unknowns)
    if (earlier := seen.setdefault(place, index)) != index:
      return writes[-1], f"its steps {earlier} and {index} write one block of `{block.ref.name}`"
  return None


def _evaluate(
  jaxpr: Any, first: Sequence[Hashable], unknowns: dict[Hashable, object]
) -> tuple[Hashable, ...]:
  """Gives integers, and for what the data decides a token that equal computations share."""
  env = dict(zip(jaxpr.invars, first))

  def read(atom: Any) -> Hashable:
    if not isinstance(atom, Literal):
      return env.get(atom, atom)
    value = np.asarray(atom.val)
    return int(value) if not value.shape and value.dtype.kind in "biu" else str(atom)

  for eqn in jaxpr.eqns:
    operands = tuple(map(read, eqn.invars))
    if eqn.primitive.name in calls.PRIMITIVES:
      env.update(zip(eqn.outvars, _evaluate(calls.body(eqn.params), operands, unknowns)))
      continue
    known = [x if isinstance(x, int) else None for x in operands]
    value = formulas.apply(eqn.primitive.name, known) if formulas.is_exact(eqn) else None
    for result in eqn.outvars:
      env[result] = unknowns.setdefault((result, operands), object()) if value is None else value
  return tuple(map(read, jaxpr.outvars))


def _carry(
  ref: Ref, uses: Sequence[Step], first: dict[Hashable, int], axis: int, size: int
) -> tuple[Step, str] | None:
  """The grid's first step writes the scratch before it reads it, and a core's first does not."""
  later, is_initialized = first | {axis: -(-size // 2)}, False
  for step in uses:
    if (runs := step.runs(later)) is False:
      is_initialized |= step.name in _WRITES and bool(step.runs(first))
    elif runs and is_initialized and step.name in _READS:
      return step, f"its step {later[axis]} reads what an earlier one left in `{ref.name}`"
    else:
      break
  return None
