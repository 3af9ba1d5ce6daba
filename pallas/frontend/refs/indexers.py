"""Indexes a ref. What a negative or out-of-range index means depends on what the call behaves as.

                      A negative index         An index out of range
    A chip            is out of range          reads poison; a write is an error
    The CPU           counts from the end      reads zeros; a write is an error
                      if it is a constant
    `interpret=True`  counts from the end      is clamped, or dropped from a scatter

JAX's TPU and GPU interpreters do as a chip does, but know no bounds other than a buffer's.
"""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes, intervals, ops
from smalti.mosaic.ir.builder import Builder, Index
from smalti.pallas.frontend.refs import clipped
from smalti.pallas.frontend.refs.core import Indexer, Ref, Span, Strided, as_index
from smalti.pallas.frontend.semantics import Semantics, Target

_SUBLANES, _LANES = 8, 128


def index(b: Builder, ref: Ref, indexers: Sequence[Indexer], semantics: Semantics) -> Ref:
  match semantics.target:
    case Target.CPU:
      return ref.index(b, list(map(_constant_from_end, indexers, ref.sizes)))
    case Target.HLO_INTERPRETER:
      return _as_an_array(b, ref, indexers, semantics.clamps)
    case Target.TRITON:
      return _arrays_first(b, ref.index(b, indexers), indexers)
    case Target.TPU_INTERPRETER:
      return _in_its_buffer(b, ref.index(b, indexers), semantics)
  return ref.index(b, indexers)


def _arrays_first(b: Builder, ref: Ref, indexers: Sequence[Indexer]) -> Ref:
  """Triton's lowering puts the dimensions of index arrays first, wherever the indices stand.

  It refuses the access unless that happens to give the shape that JAX expects.
  """
  picks = [d for d, index in enumerate(indexers) if not isinstance(index, Span)]
  rank = max((i.rank for i in indexers if isinstance(i, ir.Value)), default=0)
  if not rank or picks[-1] - picks[0] >= len(picks):  # Indices that stand apart go first anyway.
    return ref
  at = picks[0]
  order = [*range(at, at + rank), *range(at), *range(at + rank, len(ref.shape))]
  return ref.transpose(b, order) if at and tuple(ref.shape[d] for d in order) == ref.shape else ref


def _constant_from_end(index: Indexer, size: Index) -> Indexer:
  constant = index.known if isinstance(index, ir.Value) and not index.rank else index
  from_end = isinstance(constant, int) and isinstance(size, int) and -size <= constant < 0
  return constant + size if from_end else index  # type: ignore[operator]


def _start(index: Indexer) -> Index:
  return index.start if isinstance(index, Span) else index


def _size(index: Indexer) -> int:
  return index.size if isinstance(index, Span) and isinstance(index.size, int) else 1


def _moved(index: Indexer, start: ir.Value) -> Indexer:
  return Span(start, index.size, index.step) if isinstance(index, Span) else start


def _is_contiguous(index: Indexer) -> bool:
  if isinstance(index, Span):
    return index.step == 1
  return not (isinstance(index, ir.Value) and index.is_array)


def _is_in_range(b: Builder, index: Indexer, size: int) -> bool:
  low, high = intervals.of(b.index(_start(index)))
  reach = (_size(index) - 1) * index.step if isinstance(index, Span) else 0
  return low >= 0 and high + reach < size


def _has_static_sizes(ref: Ref, indexers: Sequence[Indexer]) -> bool:
  sizes = [*ref.sizes, *(i.size for i in indexers if isinstance(i, Span))]
  return all(isinstance(size, int) for size in sizes)


def _as_an_array(b: Builder, ref: Ref, indexers: Sequence[Indexer], clamps: bool) -> Ref:
  """A window is a `lax.dynamic_slice`, which moves as a whole. Anything else is a gather."""
  dimensions = list(zip(indexers, ref.shape))
  if not _has_static_sizes(ref, indexers) or all(_is_in_range(b, *d) for d in dimensions):
    return ref.index(b, indexers)
  if not all(map(_is_contiguous, indexers)):
    return clipped.Wrapped(ref, clamps=clamps).index(b, indexers)
  moved = []
  for index, n in dimensions:
    start = clipped.from_end(b, b.index(b.convert(b.index(_start(index)), dtypes.I32)), n)
    moved.append(_moved(index, b.clamp(start, 0, max(0, n - _size(index))) if clamps else start))
  return ref.index(b, moved)


def index_for_masked_access(
  b: Builder, ref: Ref, indexers: Sequence[Indexer], semantics: Semantics
) -> Ref:
  """As `index`, for the last indexer of a `load` or `store` that takes a mask.

  `interpret=True` does not move such a window into range. It first pads the end of each dimension
  by the window's size.
  """
  is_window = all(map(_is_contiguous, indexers)) and _has_static_sizes(ref, indexers)
  if not (semantics.clamps and is_window and isinstance(ref, Strided)):
    return index(b, ref, indexers, semantics)
  moved = [
    _moved(i, b.clamp(clipped.from_end(b, as_index(b, _start(i)), n + _size(i)), 0, n))
    for i, n in zip(indexers, ref.shape)
  ]
  window = ref.index(b, moved)
  assert isinstance(window, Strided)
  return clipped.Clipped(window, ref.value)


def _in_its_buffer(b: Builder, ref: Ref, semantics: Semantics) -> Ref:
  """`ref`, free of the bounds of the views that it was taken from."""
  if not isinstance(ref, Strided) or ref.sizes != ref.shape:
    return ref
  buffer, where = memory.locate(ref.value)
  view = ref
  if (op := ref.value.made_by(ops.View)) and op.source is not buffer:
    view = Strided(where.apply(b, buffer), ref.dtype)
  params = semantics.interpreter_params
  unpadded = ir.Space.CONSTANT, ir.Space.SMEM, ir.Space.SEMAPHORE
  is_tiled = isinstance(buffer.op, ops.Buffer) and buffer.op.space not in unpadded
  if getattr(params, "buffer_bounds", None) != "padded" or not is_tiled:
    return view
  checks_reads = params.out_of_bounds_reads == "raise"
  return clipped.Clipped(view, buffer, _padded_shape(buffer, semantics), checks_reads=checks_reads)


def _padded_shape(buffer: ir.Value, semantics: Semantics) -> ir.Shape:
  """The shape of a TPU's buffer in whole tiles, as JAX's interpreter reckons it."""
  is_old = semantics.chip is not None and semantics.chip.generation < 4
  rows = max(1, 32 // max(buffer.dtype.bits, 8 * (buffer.dtype is dtypes.BOOL))) * (1 + is_old)
  if buffer.rank < 2:
    tile = (rows * _LANES,) * buffer.rank
  else:
    while rows < min(buffer.shape[-2], _SUBLANES):
      rows *= 2
    tile = (*[1] * (buffer.rank - 2), rows, _LANES)
  return tuple(-(-n // unit) * unit for n, unit in zip(buffer.shape, tile))
