"""What XLA does around the kernels: its operations, fused as it would fuse them, on a roofline."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from smalti.pallas.check import tiles
from smalti.pallas.report.diagnostics import Place

KERNEL = "kernel"  # An operation that takes and gives arrays in memory, and is timed apart.
KEEP = "keep"  # One that only needs its operands to lie in memory.
BOUNDARY = "boundary"  # Its operands are the function's arguments and results.

# How many times the bytes of the larger side cross a link, on a ring of many devices.
COLLECTIVES = {
  **dict.fromkeys("psum psum_invariant pmax pmin unreduced_psum".split(), 2.0),
  **dict.fromkeys("all_gather all_gather_invariant all_gather_reduced".split(), 1.0),
  **dict.fromkeys("reduce_scatter unreduced_reduce_scatter ppermute".split(), 1.0),
  **dict.fromkeys("all_to_all ragged_all_to_all".split(), 1.0),
}
_VIEWS = frozenset("broadcast_in_dim reshape squeeze expand_dims bitcast_convert_type".split())
_PARTIAL_READS = frozenset("slice dynamic_slice gather split".split())
_UPDATES = ("dynamic_update_slice", "scatter")  # They work in place.
_UNFUSED = ("dot_general", "ragged_dot", "conv_", "reduce_", "arg", "cum", "sort", "top_k", "fft")
_MAX_SOURCES = 16  # Of one fusion.


@dataclasses.dataclass(frozen=True, eq=False)
class Array:
  shape: tuple[int, ...]
  bits: int

  @staticmethod
  def of(shape: tuple[int, ...], dtype: Any) -> Array:
    is_plain = not jax.dtypes.issubdtype(dtype, jax.dtypes.extended)
    return Array(shape, 64 if not is_plain else 8 if dtype == bool else tiles.bits(dtype))  # noqa: E721

  @property
  def size(self) -> int:
    return math.prod(self.shape)

  @property
  def bytes(self) -> float:
    return self.size * self.bits / 8


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
  name: str
  inputs: tuple[Array, ...]
  outputs: tuple[Array, ...]
  place: Place
  flops: float = 0
  link_bytes: float = 0
  is_view: bool = False  # It moves no data.
  order: tuple[int, ...] = ()  # Of a transpose.
  has_effect: bool = False
  count: float = 1
  serial: int = dataclasses.field(default_factory=itertools.count().__next__)


def operation(
  name: str, inputs: tuple[Array, ...], outputs: tuple[Array, ...], place: Place, eqn: Any
) -> Operation:
  if eqn is None:
    return Operation(name, inputs, outputs, place)
  is_view = name in _VIEWS and inputs[0].bytes == outputs[0].bytes
  if order := tuple(eqn.params["permutation"]) if name == "transpose" else ():
    moved = [d for d in order if inputs[0].shape[d] > 1]
    is_view = moved == sorted(moved)
  link_bytes = _link_bytes(name, inputs, outputs, eqn) if name in COLLECTIVES else 0
  flops = _flops(name, inputs, outputs, eqn.params)
  declared = getattr(eqn.params.get("compiler_params"), "has_side_effects", False)
  has_effect = bool(eqn.effects) or getattr(declared, "name", declared) not in (False, "PURE")
  return Operation(name, inputs, outputs, place, flops, link_bytes, is_view, order, has_effect)


def live(operations: Sequence[Operation]) -> set[Operation]:
  """Those that XLA keeps. Older releases of JAX leave it to XLA to drop a kernel."""
  used: set[Array] = set()
  kept = set()
  for op in sorted(operations, key=lambda op: -op.serial):
    if op.has_effect or not op.outputs or not used.isdisjoint(op.outputs):
      kept.add(op)
      used.update(op.inputs)
  return kept


def _flops(name: str, inputs: Sequence[Array], outputs: Sequence[Array], params: Any) -> float:
  match name:
    case "dot_general":
      (summed, _), _ = params["dimension_numbers"]
      return 2 * outputs[0].size * math.prod(inputs[0].shape[d] for d in summed)
    case "ragged_dot_general":
      numbers = params["ragged_dot_dimension_numbers"]
      (_, summed), (_, batch) = numbers.dot_dimension_numbers
      shared = (*summed, *batch, *numbers.rhs_group_dimensions)
      return (
        2 * inputs[0].size * math.prod(n for d, n in enumerate(inputs[1].shape) if d not in shared)
      )
    case "conv_general_dilated":
      features = inputs[1].shape[params["dimension_numbers"].rhs_spec[0]]
      return 2 * outputs[0].size * inputs[1].size / max(1, features)
  return 0


def _link_bytes(name: str, inputs: Sequence[Array], outputs: Sequence[Array], eqn: Any) -> float:
  with eqn.ctx.manager:
    sizes = jax.sharding.get_abstract_mesh().shape
  axes = jax.tree.leaves(eqn.params.get("axes", eqn.params.get("axis_name")))
  devices = math.prod(sizes.get(axis, 1) for axis in axes)
  larger = max(sum(x.bytes for x in side) for side in (inputs, outputs))
  if name == "ppermute":
    return larger * (devices > 1)
  return COLLECTIVES[name] * larger * (devices - 1) / devices


@dataclasses.dataclass(frozen=True)
class Fusion:
  """One pass over memory. It is named for its last operation."""

  name: str
  place: Place
  count: float
  flops: float
  hbm_bytes: float
  link_bytes: float


@dataclasses.dataclass(frozen=True)
class Roofline:
  """Rates are what one device achieves in a second."""

  flops: float
  hbm_bytes: float
  link_bytes: float
  least: float  # The seconds that any fusion takes.
  lanes: int = 1  # What the last dimension of an array in memory is padded to.

  def seconds(self, fusion: Fusion) -> float:
    times = fusion.flops / self.flops, fusion.hbm_bytes / self.hbm_bytes
    return fusion.count * (self.least + max(*times, fusion.link_bytes / self.link_bytes))


def fuse(operations: Sequence[Operation], lanes: int) -> Iterator[Fusion]:
  """An elementwise operation or a change of shape runs inside whatever uses its result.

  `lanes` is what a kernel's operands are padded to in their last dimension.
  """
  operations = list(_without_views(operations))
  stored = _stored(operations)
  at_kernels = {x for op in operations if op.name == KERNEL for x in (*op.inputs, *op.outputs)}
  # For an array that is not in memory: the bytes that it takes from each one that is.
  sources: dict[Array, dict[Array, float]] = {}

  def size(x: Array) -> float:
    return x.bytes * _padding(x.shape[-1], lanes) if x in at_kernels and x.shape[1:] else x.bytes

  for op in operations:
    if op.name == BOUNDARY:
      for x in at_kernels.intersection(op.inputs):
        if _is_permuted(x, lanes):
          yield Fusion("change of layout", Place(), 1, 0, x.bytes + size(x), 0)
    if op.name in (KERNEL, KEEP, BOUNDARY):
      continue
    reads: dict[Array, float] = collections.defaultdict(float)
    for x in op.inputs[op.name.startswith(_UPDATES) :]:
      fraction = _fraction(op, lanes) if op.name in _PARTIAL_READS and x is op.inputs[0] else 1
      for source, count in sources.get(x, {x: size(x)}).items():
        reads[source] = max(reads[source], count * fraction)
    if stored.isdisjoint(op.outputs) and len(reads) <= _MAX_SOURCES:
      sources.update(dict.fromkeys(op.outputs, reads))
      continue
    written = op.inputs[1:] if op.name.startswith(_UPDATES) else op.outputs
    moved = sum(reads.values()) + sum(map(size, written))
    if op.count and op.name != "empty":
      yield Fusion(op.name, op.place, op.count, op.flops, moved, op.link_bytes)


def _without_views(operations: Sequence[Operation]) -> Iterator[Operation]:
  """Drops those that move no data, and a transpose that undoes another."""
  same: dict[Array, Array] = {}
  transposes: dict[Array, Operation] = {}
  for op in operations:
    op = dataclasses.replace(op, inputs=tuple(same.get(x, x) for x in op.inputs))
    inner = transposes.get(op.inputs[0]) if op.order else None
    if op.is_view:
      same[op.outputs[0]] = op.inputs[0]
    elif inner and [inner.order[d] for d in op.order if d < len(inner.order)] == sorted(op.order):
      same[op.outputs[0]] = inner.inputs[0]
    else:
      transposes.update({op.outputs[0]: op} if op.order else {})
      yield op


def _stored(operations: Sequence[Operation]) -> set[Array]:
  stored: set[Array] = set()
  for op in operations:
    if op.name in (KERNEL, KEEP, BOUNDARY) or op.name in COLLECTIVES:
      stored.update(op.inputs, op.outputs)
    elif op.name.startswith((*_UNFUSED, *_UPDATES)) and op.name != "reduce_precision":
      stored.update(op.outputs)
  return stored


def _padding(size: int, unit: int) -> float:
  return tiles.round_up(size, unit) / max(1, size)


def _fraction(op: Operation, lanes: int) -> float:
  """Of its source that a slice reads. It takes whole rows of lanes."""
  whole, part = op.inputs[0], op.outputs[0]
  is_cut = op.name != "gather" and whole.shape[1:] and part.shape[-1] < whole.shape[-1]
  return min(1, part.size * (_padding(part.shape[-1], lanes) if is_cut else 1) / max(1, whole.size))


def _is_permuted(x: Array, lanes: int) -> bool:
  """Whether XLA, left to itself, puts another dimension last because that is padded less."""
  return any(_padding(n, lanes) < _padding(x.shape[-1], lanes) for n in x.shape[:-1])
