"""Where a TPU lets loads, stores and copies start and end within a tiled buffer."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from smalti.pallas.check import tiles
from smalti.pallas.check.scalars import Scalar
from smalti.pallas.check.tiles import LANES
from smalti.pallas.check.walk import Body, Ref, Step
from smalti.pallas.chips import Chip
from smalti.pallas.compat import indexing, operands
from smalti.pallas.report.diagnostics import Diagnostic, severity


@dataclasses.dataclass(frozen=True)
class _Span:
  """What an access takes of one dimension. `size` is None if only known at run time."""

  dim: int
  start: Scalar
  size: int | None
  stride: int = 1


def diagnose(body: Body, chip: Chip) -> Iterator[Diagnostic]:
  for step in body.steps:
    for ref, transforms in windows(step):
      if step.name != "dma_start":
        yield from _load_or_store(step, ref, transforms, chip)
      elif spans := _spans(ref, transforms):
        yield from _copy(step, ref, spans, chip)


def windows(step: Step) -> Iterator[tuple[Any, Sequence[Any]]]:
  """Each ref that a load, store or copy takes a part of, with the transforms that say which."""
  if step.name == "dma_start":
    copy = operands.DmaStart.of(step.params["tree"], step.operands)
    for end in copy.source, copy.destination:
      if isinstance(end, indexing.TransformedRef):
        yield end.ref, end.transforms
  elif access := _access(step):
    yield access


def _load_or_store(
  step: Step, ref: Any, transforms: Sequence[Any], chip: Chip
) -> Iterator[Diagnostic]:
  spans = _spans(ref, transforms)
  if not spans or ref.tpu_space != "vmem":
    return
  yield from _strides(step, ref, spans)
  # `ref.at[...]` of a tiled dimension gives a window with tiles, and rules, of its own.
  views = [_spans(ref, transforms[:n]) or [] for n in range(1, len(transforms))]
  if all(span.start.value is not None for view in views for span in view[-2:]):
    yield from _dynamic_starts(step, ref, spans, chip)
  elif len(spans) > 1 and (rows := views[0][-2]).start.value is None:
    unit, _ = _row_units(ref.aval.shape, ref.aval.dtype, rows, chip)
    if not rows.start.may_be_multiple_of(unit):
      yield _unproven(step, "slice-alignment", ref, rows, unit, "take an aligned window")


def _access(step: Step) -> tuple[Any, Sequence[Any]] | None:
  if step.name in ("get", "swap", "addupdate"):
    leaves = step.operands[1 if step.name == "get" else 2 :]
    return step.operands[0], step.params["tree"].unflatten(leaves)
  if step.name in ("masked_load", "masked_swap"):
    return step.params["args_tree"].unflatten(step.operands)[:2]
  return None


def _spans(ref: Any, transforms: Sequence[Any]) -> list[_Span] | None:
  """The window that a chain of indexers takes of `ref`; None if there is more to it than that."""
  if not isinstance(ref, Ref) or not tiles.is_plain(ref.aval.dtype):
    return None
  spans = [_Span(d, Scalar.constant(0), n) for d, n in enumerate(ref.aval.shape)]
  kept = list(range(len(spans)))
  for transform in transforms:
    if not isinstance(transform, indexing.NDIndexer) or transform.int_indexer_shape:
      return None
    for dim, index in zip(list(kept), transform.indices):
      start: Any  # JAX's types say nothing of the `Scalar`s that stand in for its tracers.
      if isinstance(index, indexing.Slice):
        start, stride = index.start, index.stride
        size = index.size if isinstance(index.size, int) else None
      else:
        start, size, stride = index, 1, 1
        kept.remove(dim)
      start = Scalar.constant(start) if isinstance(start, int) else start
      if not isinstance(start, Scalar):
        return None
      if spans[dim].start.value != 0:  # Whether the compiler adds the two first is its secret.
        start = spans[dim].start if start.value == 0 else Scalar(vague=True)
      spans[dim] = _Span(dim, start, size, stride)
  return spans


def _subject(ref: Ref) -> str:
  return f"`{ref.name}` ({ref.aval.dtype.name}[{', '.join(map(str, ref.aval.shape))}])"


def _unproven(step: Step, code: str, ref: Ref, span: _Span, unit: int, more: str) -> Diagnostic:
  where = f"dimension {span.dim} of {_subject(ref)}"
  if span.start.value is None:
    proven = f"; it is only known to be one of {span.start.factor}" * (span.start.factor > 1)
    message = f"The dynamic index into {where} is not provably a multiple of {unit}{proven}."
    hint = (
      f"If it always is, say so: `pl.ds(pl.multiple_of(start, {unit}), {span.size or 'size'})`. "
      f"If not, {more}."
    )
  else:
    message = f"The copy starts at {span.start.value} in {where}, not at a multiple of {unit}."
    hint = f"Start at {span.start.value // unit * unit}: {more}."
  return Diagnostic(severity(step.is_reached), code, message, step.place, hint)


def _dynamic_starts(
  step: Step, ref: Ref, spans: Sequence[_Span], chip: Chip
) -> Iterator[Diagnostic]:
  shape, dtype = ref.aval.shape, ref.aval.dtype
  for span, unit in zip(spans, tiles.tile(shape, dtype, chip)):
    if span.start.value is not None or span.start.may_be_multiple_of(unit):
      continue
    more = "take an aligned window and shift it with `pltpu.roll`"
    if span.dim == len(shape) - 2:
      # Whole rows of words can be addressed one by one, if they do not straddle tiles.
      if tiles.packing(dtype) == 1 and (span.size == 1 or shape[-1] <= LANES):
        continue
      more = "index a leading dimension instead, or keep 32-bit data in a buffer 128 wide"
    yield _unproven(step, "slice-alignment", ref, span, unit, more)


def _strides(step: Step, ref: Ref, spans: Sequence[_Span]) -> Iterator[Diagnostic]:
  if all(span.stride <= 1 or span.size == 1 for span in spans) or len(spans) < 2:
    return
  if spans[-1].stride > 1:
    fault, hint = "along its last dimension", "Transpose the data, so that the stride is over rows."
  elif ref.aval.shape[-1] > LANES:
    fault = f"and is wider than {LANES}"
    hint = f"Split its last dimension off as a leading one, so that each part is {LANES} wide."
  elif tiles.packing(ref.aval.dtype) > 1 and "swap" in step.name:
    fault, hint = "but its elements are packed", "Store words, through `ref.bitcast(jnp.uint32)`."
  else:
    return
  message = f"{_subject(ref)} is accessed with a stride, {fault}."
  yield Diagnostic(severity(step.is_reached), "strided-access", message, step.place, hint)


def _copy(step: Step, ref: Ref, spans: Sequence[_Span], chip: Chip) -> Iterator[Diagnostic]:
  shape, dtype = ref.aval.shape, ref.aval.dtype
  if ref.tpu_space == "smem":
    return
  # Within one row or column of tiles a copy is runs of bytes, and from v6e on those may be short.
  is_run = (
    len(shape) == 1 or shape[-1] <= LANES or (spans[-2].size or chip.sublanes) <= chip.sublanes
  )
  lanes = LANES * (tiles.packing(dtype) if len(shape) == 1 else 1)
  if is_run and chip.generation >= 6:
    lanes = 8
  units = [(spans[-1], lanes, lanes)]
  if len(shape) > 1:
    units.append((spans[-2], *_row_units(shape, dtype, spans[-2], chip)))
  for span, start_unit, size_unit in units:
    start, size = span.start, span.size
    if not start.may_be_multiple_of(start_unit):
      more = "copy the aligned window around it, and slice what arrives"
      yield _unproven(step, "copy-alignment", ref, span, start_unit, more)
    elif (
      size and size % size_unit and not start.vague and (start.value or 0) + size < shape[span.dim]
    ):
      message = (
        f"The copy takes {size} of dimension {span.dim} of {_subject(ref)}, which is not a "
        f"multiple of {size_unit}."
      )
      hint = f"Copy {tiles.round_up(size, size_unit)} along it, and slice what arrives."
      yield Diagnostic(severity(step.is_reached), "copy-alignment", message, step.place, hint)


def _row_units(shape: Sequence[int], dtype: Any, span: _Span, chip: Chip) -> tuple[int, int]:
  """What a copy's first row and its number of rows must be multiples of."""
  packing, tile = tiles.packing(dtype), tiles.tile(shape, dtype, chip)[-2]
  if shape[-1] <= LANES or span.size is None:  # Rows of words lie one after another.
    return packing, packing
  start = max(packing, min(tile, tiles.next_power_of_two(span.size)))
  if span.start.value is not None:
    start = packing if span.size < chip.sublanes else min(start, chip.sublanes)
  return start, chip.sublanes if span.size > chip.sublanes and packing <= 2 else packing
