"""What a Mosaic GPU kernel asks of its chip: units, SMEM, TMEM, and layouts that agree."""

import math
import re
from collections.abc import Iterator, Sequence

from smalti.mosaic import layout
from smalti.pallas.check import tiles
from smalti.pallas.check.calls import Call
from smalti.pallas.check.walk import Body, Ref, Step
from smalti.pallas.chips import Chip
from smalti.pallas.frontend import avals
from smalti.pallas.frontend.gpu import allocation
from smalti.pallas.report.budget import Budget, Buffer
from smalti.pallas.report.diagnostics import Diagnostic, Place, severity
from smalti.pallas.report.words import size_text

# What each allocation is rounded up to: a swizzle's period, and eight columns.
_GRANULE = {"smem": 1024, "tmem": 8 * 512}
_FROM_HOPPER, _FROM_BLACKWELL = range(9, 100), range(10, 100)
# The primitives, the major compute capabilities that PTX gives their instructions, and a hint.
_INSTRUCTIONS = (
  (
    "wgmma(_ref)?",
    (9,),
    "Use `plgpu.tcgen05_mma` on Blackwell or `plgpu.mma` on Ampere, or check for `h100`.",
  ),
  (
    "tcgen05.*",
    _FROM_BLACKWELL,
    "Use `plgpu.wgmma` with a `plgpu.ACC` accumulator, or check for `b200`.",
  ),
  (
    "try_cluster_cancel",
    _FROM_BLACKWELL,
    "Give each block a fixed share of the work, as `plgpu.nd_loop` does, or check for `b200`.",
  ),
  (
    "copy_smem_to_gmem|async_prefetch|async_store_smem",
    _FROM_HOPPER,
    "Load and store through registers, or check for `h100`.",
  ),
  (
    "set_max_registers|griddepcontrol.*|multimem.*|semaphore_signal_multicast",
    _FROM_HOPPER,
    "Do without it, or check for `h100`.",
  ),
)
_CHOOSE_LAYOUTS = "layout_cast|mma|tmem|async_load|inline_mgpu"


def budgets(call: Call, body: Body, chip: Chip) -> list[Budget]:
  scratch = body.arguments[len(call.in_avals) + len(call.out_avals) :] if call.mesh else []

  def budget(space: str, limit: int) -> Budget:
    scopes = [[_buffer(r) for r in (*scratch, *s) if _space(r) == space] for s in body.scopes]
    fullest = max(scopes, key=lambda scope: sum(buffer.bytes for buffer in scope))
    return Budget(space, limit, f"all that a block has on {chip}", tuple(fullest))

  return [budget("smem", chip.smem_bytes), budget("tmem", chip.tmem_bytes)]


def _space(ref: Ref) -> str:
  return "smem" if avals.is_barrier(ref.aval.dtype) else avals.memory_space(ref.aval)


def _buffer(ref: Ref) -> Buffer:
  size, shape = allocation.chip_bytes(ref.aval), ref.aval.shape
  if avals.is_barrier(ref.aval.dtype):
    return Buffer(ref.name, "barriers", "barrier", shape, shape, size, size, 1, ref.place)
  padded = tiles.round_up(size, _GRANULE[_space(ref)])
  return Buffer(ref.name, "scratch", ref.aval.dtype.name, shape, shape, size, padded, 1, ref.place)


def diagnose(body: Body, chip: Chip, found: Sequence[Budget]) -> Iterator[Diagnostic]:
  for budget in found:
    if budget.bytes <= budget.limit:
      continue
    worst = budget.by_size[0]
    if not budget.limit:
      message = f"`{worst.name}` is in TMEM, which {chip} does not have."
      hint = "Accumulate in registers with `plgpu.ACC`, or check for `b200`."
      yield Diagnostic("error", "instruction", message, worst.place, hint)
      continue
    hint = (
      f"Free {size_text(budget.bytes - budget.limit)}: use smaller tiles or fewer stages "
      "(`max_concurrent_steps`), or let buffers that are never live together share a "
      "`plgpu.RefUnion`."
    )
    room = budget.limit - (budget.bytes - worst.bytes)
    if worst.shape and (most := math.floor(worst.shape[0] * room / worst.bytes)) > 0:
      hint += f" `{worst.name}` would fit as {(most, *worst.shape[1:])}."
    yield Diagnostic("error", f"{budget.space}-limit", budget.overflow, worst.place, hint)
  for step in body.steps:
    for pattern, generations, hint in _INSTRUCTIONS:
      if chip.generation not in generations and re.fullmatch(pattern, step.name):
        message = f"{chip} has no `{step.name.removesuffix('_ref')}`."
        yield Diagnostic(severity(step.is_reached), "instruction", message, step.place, hint)


def uneven_array(body: Body) -> Step | None:
  """Unless some step chooses layouts, every array is dealt out evenly to a warpgroup's threads."""
  if any(re.search(_CHOOSE_LAYOUTS, step.name) or step.params.get("layout") for step in body.steps):
    return None
  sizes = ((step, v.aval) for step in body.steps for v in step.eqn.outvars)
  return next(
    (step for step, aval in sizes if getattr(aval, "shape", ()) and aval.size % 128), None
  )


def layout_conflict(conflict: layout.LayoutConflict) -> Diagnostic:
  *others, last = dict.fromkeys(map(Place.of, conflict.locations))
  hint = (
    "Give both one layout with `plgpu.layout_cast(x, ...)` where the value is made, or store it "
    "to SMEM and `plgpu.load` it in the other."
  )
  message = str(conflict).partition(" Cast the value")[0]
  return Diagnostic("error", "layout-conflict", message, last, hint, tuple(others))
