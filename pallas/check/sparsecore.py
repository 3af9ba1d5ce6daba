"""What a SparseCore takes: the sizes of its memories, the shapes of its vectors, and its copies."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from smalti.pallas.check import tiles, tpu_bounds
from smalti.pallas.check.calls import Call
from smalti.pallas.check.walk import Body, Ref, Step
from smalti.pallas.chips import Chip
from smalti.pallas.compat import indexing, operands, sparsecore
from smalti.pallas.compat.sparsecore import CoreKind
from smalti.pallas.frontend import avals
from smalti.pallas.report.budget import Budget, Buffer
from smalti.pallas.report.diagnostics import Diagnostic, severity

Findings = tuple[list[Budget], list[Diagnostic]]

_WORDS_OF_A_TILE = 8  # Under SparseCore's own tiling.
_ONLY_ON_VECTOR_SUBCORES = {"sc_barrier": "subcore_barrier", "sc_fetch_and_add": "fetch_and_add"}
# These only take a vector apart or put one together, and are folded into what uses them.
_MOVES = frozenset({"broadcast_in_dim", "reshape", "slice", "squeeze"})


def rules(call: Call, chip: Chip, on_tensor_core: Callable[[Call, Chip], Findings]) -> Findings:
  """For each body of the call in turn."""
  budgets: list[Budget] = []
  found: list[Diagnostic] = []
  for mesh, jaxpr in zip(call.params["meshes"], call.params["jaxprs"]):
    one = dataclasses.replace(call, params={**call.params, "meshes": (mesh,), "jaxprs": (jaxpr,)})
    is_tensor_core = sparsecore.kind_of(mesh) is CoreKind.TC
    more_budgets, more_found = (on_tensor_core if is_tensor_core else _of_subcore)(one, chip)
    budgets += more_budgets
    found += more_found
  # The report has one budget for each memory: that of the body which comes nearest its limit.
  by_fullness = sorted(budgets, key=lambda budget: budget.bytes / budget.limit)
  fullest = {budget.space: budget for budget in by_fullness}
  return [fullest[space] for space in sorted(fullest, reverse=True)], found


def _of_subcore(call: Call, chip: Chip) -> Findings:
  with call.context():
    body, info = Body(call), sparsecore.info()
  options, kind = call.params["compiler_params"], sparsecore.kind_of(call.mesh)
  has_wide_tiles = getattr(options, "use_tc_tiling_on_sc", None) is not False
  budgets = _budgets(call, body, chip, info, has_wide_tiles)
  found = [_overflow(budget) for budget in budgets if budget.bytes > budget.limit]
  for step in body.steps:
    if kind is CoreKind.SC_SCALAR_SUBCORE:
      found += _vector_work(step)
    elif not getattr(options, "needs_layout_passes", True):
      found += _vector_shapes(step, chip, info.num_lanes)
    if step.name == "dma_start":
      found += _indirect_copy(step, has_wide_tiles)
  return budgets, [*found, *tpu_bounds.diagnose(body)]


# Memory.


def _budgets(call: Call, body: Body, chip: Chip, info: Any, has_wide_tiles: bool) -> list[Budget]:
  """Shared VMEM is no memory of its own: each subcore's VMEM holds an equal stripe of it."""
  kind = sparsecore.kind_of(call.mesh)
  scratch = body.arguments[len(call.in_avals) + len(call.out_avals) :]
  made = [
    Ref(f"the ref of line {step.place.line}", step.eqn.outvars[0].aval, step.place)
    for step in body.steps
    if step.name in ("empty_ref", "new_ref")
  ]

  def space_of(ref: Ref) -> str:
    owner, space = sparsecore.owner_of(ref.aval), str(avals.memory_space(ref.aval))
    if space == "default":
      return "vmem" if kind is CoreKind.SC_VECTOR_SUBCORE else "smem"
    is_own = owner is None or sparsecore.kind_of(owner) is kind or space == "vmem_shared"
    return space if is_own else ""

  def buffers(refs: Sequence[Ref], role: str, spaces: Sequence[str]) -> list[Buffer]:
    return [
      _buffer(ref, role, space, chip, has_wide_tiles, info.num_subcores)
      for ref in refs
      if (space := space_of(ref)) in spaces and tiles.is_plain(ref.aval.dtype)
    ]

  def budget(source: str, *spaces: str) -> Budget:
    scopes = (buffers(scope, "scoped", spaces) for scope in body.scopes)
    fullest = max(scopes, key=lambda scope: sum(buffer.bytes for buffer in scope))
    unscoped = sorted(buffers(made, "allocated", spaces), key=lambda buffer: -buffer.bytes)
    unscoped[1:] = (
      dataclasses.replace(b, doubt="it may reuse another's room") for b in unscoped[1:]
    )
    held = *buffers(scratch, "scratch", spaces), *fullest, *unscoped
    return Budget(spaces[0], info.vmem_capacity_bytes, source, held)

  return [
    budget(f"that of one vector subcore of {chip}", "vmem", "vmem_shared"),
    budget(f"a subcore of {chip} has no more SMEM than VMEM", "smem"),
  ]


def _buffer(
  ref: Ref, role: str, space: str, chip: Chip, has_wide_tiles: bool, subcores: int
) -> Buffer:
  shape, dtype = ref.aval.shape[ref.slots > 1 :], ref.aval.dtype
  if space == "smem" or not shape:
    padded = shape
  elif has_wide_tiles and len(shape) > 1:
    padded = tiles.padded(shape, dtype, chip)
  else:
    padded = (*shape[:-1], tiles.round_up(shape[-1], _WORDS_OF_A_TILE * tiles.packing(dtype)))
  data, total = (tiles.byte_count(each, dtype) for each in (shape, padded))
  if space == "vmem_shared":
    role, data, total = f"1/{subcores} of shared", -(-data // subcores), -(-total // subcores)
  role = "pipeline block" if ref.slots > 1 else role
  return Buffer(ref.name, role, dtype.name, shape, padded, data, total, ref.slots, ref.place)


def _overflow(budget: Budget) -> Diagnostic:
  worst = budget.by_size[0]
  hint = f"Leave `{worst.name}` in HBM, and copy in a part at a time."
  if worst.padded_bytes >= 2 * worst.data_bytes:
    hint = (
      f"`{worst.name}` is mostly padding: flatten it to shape ({math.prod(worst.shape)},), or pass "
      "`use_tc_tiling_on_sc=False` in the compiler's parameters."
    )
  is_certain = sum(buffer.bytes for buffer in budget.buffers if not buffer.doubt) > budget.limit
  code = f"{budget.space}-limit"
  return Diagnostic(severity(is_certain), code, budget.overflow, worst.place, hint)


# Vectors.


def _vectors(step: Step) -> list[avals.Aval]:
  """The arrays of several elements that `step` computes with."""
  if step.name in _MOVES:
    return []
  types = (v.aval for v in (*step.eqn.outvars, *step.eqn.invars) if not avals.is_ref(v.aval))
  return [x for x in types if math.prod(getattr(x, "shape", ())) > 1 and tiles.is_plain(x.dtype)]


def _vector_work(step: Step) -> Iterator[Diagnostic]:
  hint = "Run it on a `VectorSubcoreMesh`."
  if function := _ONLY_ON_VECTOR_SUBCORES.get(step.name):
    message = f"A scalar subcore has no `{function}`."
    yield Diagnostic(severity(step.is_reached), "instruction", message, step.place, hint)
  for x in _vectors(step)[:1]:
    message = f"`{step.name}` works on an array of shape {x.shape}, and a scalar subcore has none."
    hint = "Loop over the elements, or run it on a `VectorSubcoreMesh`."
    yield Diagnostic(severity(step.is_reached), "vector-shape", message, step.place, hint)


def _vector_shapes(step: Step, chip: Chip, lanes: int) -> Iterator[Diagnostic]:
  for x in _vectors(step):
    # A mask goes with a vector of any width.
    packings = (1, 2, 4, 8) if x.dtype == bool else (tiles.packing(x.dtype),)
    long = tuple(n for n in x.shape if n != 1)
    if not any(long in ((lanes * p,), (p, lanes), (lanes, p)) for p in packings):
      register = (lanes * packings[0],)
      message = (
        f"`{step.name}` works on {x.dtype.name} of shape {x.shape}, and a register of {chip}'s "
        f"vector subcores holds {register}."
      )
      hint = f"Work in slices of shape {register}, or pass `needs_layout_passes=True`."
      yield Diagnostic(severity(step.is_reached), "vector-shape", message, step.place, hint)
      return


# Copies.


def _indirect_copy(step: Step, has_wide_tiles: bool) -> Iterator[Diagnostic]:
  copy = operands.DmaStart.of(step.params["tree"], [v.aval for v in step.eqn.invars])
  for far, near in (copy.source, copy.destination), (copy.destination, copy.source):
    if not _is_listed(far):
      continue
    if tiles.bits(near.dtype) != 32:
      message = f"A gather or scatter moves 32-bit elements, and these are {near.dtype.name}."
      hint = "Copy between `ref.bitcast(jnp.int32)` of both refs."
      yield Diagnostic("warning", "dtype", message, step.place, hint)
    unit = tiles.LANES if has_wide_tiles else _WORDS_OF_A_TILE
    if len(near.shape) > 1 and isinstance(width := near.shape[-1], int) and width % unit:
      message = (
        f"A gather or scatter moves rows of whole tiles, {unit} wide, and these have {width}."
      )
      hint = f"Pad the rows to {tiles.round_up(width, unit)} elements"
      hint += ", or pass `use_tc_tiling_on_sc=False`." if has_wide_tiles else "."
      yield Diagnostic("warning", "copy-alignment", message, step.place, hint)


def _is_listed(ref: Any) -> bool:
  """Whether its rows are chosen by a list of indices."""
  last = indexing.unwrapped(ref)[1][-1:]
  indices = last[0].indices[:1] if last and isinstance(last[0], indexing.NDIndexer) else ()
  return any(isinstance(i, sparsecore.Indices) or getattr(i, "shape", ()) for i in indices)
