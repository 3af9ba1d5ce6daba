"""What refs point at: their roots, strides and aliases, and which operations touch them."""

import math
from collections.abc import Iterable, Mapping, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.ir import errors, ops
from smalti.mosaic.ir.builder import Axes

Strides = tuple[int | None, ...]  # In elements; None where only known at run time.

NEST_ACCESSES = ("read", "write", "accumulate")  # Their refs have the shape of their nest.
_DERIVED = ("view", "regroup", "reinterpret", "guard", "peer")


def definition(ref: ir.Value) -> ir.Op:
  if ref.op is None:
    raise errors.CompilerBug("a ref is never a region's argument")
  return ref.op


def roots(ref: ir.Value) -> frozenset[ir.Value]:
  """The operands, allocations, tables and blocks that `ref` may point into."""
  while op := ref.made_by(*_DERIVED):
    ref = op.operands[0]
  if op := ref.made_by("choose"):
    return roots(op.operands[1]) | roots(op.operands[2])
  return frozenset({ref})


def is_temporary(ref: ir.Value) -> bool:
  return all(definition(root).attrs.get("space") == "temp" for root in roots(ref))


def is_operand(ref: ir.Value) -> bool:
  """Whether `ref` may point into the call's own buffers, which are seldom in the cache."""
  return any(root.made_by("operand") for root in roots(ref))


def locate(ref: ir.Value) -> tuple[ir.Value, IndexMap]:
  """Folds a chain of views: the ref beneath them all, and the map into it."""
  where = IndexMap.identity(ref.shape)
  while op := ref.made_by("view"):
    outer = IndexMap.of(op)
    assert outer is not None
    ref, where = op.operands[0], where.then(outer)
  return ref, where


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
  return tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
  """How many elements lie from the first to just past the last."""
  return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides))


def regrouped(old: Sequence[int], strides: Strides, new: Sequence[int]) -> tuple[int, ...] | None:
  """The strides after a reshape, or None if it merges dimensions that are not adjacent."""
  runs: list[list[int]] = []  # Each a size and the stride of its last dimension.
  for n, stride in zip(old, strides):
    if n == 1:
      continue
    if stride is None:
      return None
    if runs and runs[-1][1] == n * stride:
      runs[-1] = [runs[-1][0] * n, stride]
    else:
      runs.append([n, stride])
  result = []
  for n in new:
    if n == 1:
      result.append(0)
      continue
    if n == 0 or runs[0][0] % n:
      return None
    runs[0][0] //= n
    result.append(runs[0][0] * runs[0][1])
    if runs[0][0] == 1:
      runs.pop(0)
  return tuple(result)


def strides_along(axes: Axes, source: Strides) -> Strides:
  """The strides of a view that walks `axes` of a ref whose strides are `source`."""
  walked = [(0 if dim is None else source[dim], step) for dim, step in axes]
  return tuple(None if stride is None else stride * step for stride, step in walked)


def strides(ref: ir.Value, assume: Mapping[ir.Value, Strides] | None = None) -> Strides:
  """A root is dense unless its operation, or `assume`, says otherwise."""
  if assume and ref in assume:
    return assume[ref]
  op = definition(ref)
  if op.name == "view":
    return strides_along(op["axes"], strides(op.operands[0], assume))
  if op.name == "regroup" and op.operands[0].dtype is ref.dtype:
    (source_ref,) = op.operands
    return regrouped(source_ref.shape, strides(source_ref, assume), ref.shape) or (None,) * ref.rank
  if op.name == "peer":
    return strides(op.operands[0], assume)
  if op.name == "choose":
    return _common(ref.shape, *(strides(x, assume) for x in op.operands[1:]))
  if op.name == "guard":
    source = strides(op.operands[0], assume)
    return _common(ref.shape, source, guard_strides(ref.shape, source))
  return op.attrs.get("strides") or dense_strides(ref.shape)


def _common(shape: Sequence[int], a: Strides, b: Strides) -> Strides:
  return tuple(0 if n == 1 else x if x == y else None for n, x, y in zip(shape, a, b))


def guard_strides(shape: Sequence[int], source: Strides) -> tuple[int, ...]:
  """The strides of a guard's copy: dense, but for dimensions that repeat one element."""
  dense = dense_strides([1 if s == 0 else n for n, s in zip(shape, source)])
  return tuple(0 if s == 0 else d for s, d in zip(source, dense))


def refs_read(op: ir.Op) -> list[ir.Value]:
  """The refs that `op` itself reads. The runtime may do anything to those that it is given."""
  if op.name == "call":
    return [x for x in op.operands if x.is_ref]
  accumulated = op.operands[:1] if op.attrs.get("accumulate") else []
  return [op.operands[i] for i in ops.SPECS[op.name].reads if op.operands[i].is_ref] + accumulated


def refs_written(op: ir.Op) -> list[ir.Value]:
  if op.name in ("call", "async"):
    return [x for x in op.operands if x.is_ref]
  return [op.operands[i] for i in ops.SPECS[op.name].writes]


def written_roots(walk: Iterable[ir.Op]) -> set[ir.Value]:
  return {root for op in walk for ref in refs_written(op) for root in roots(ref)}


def read_roots(walk: Iterable[ir.Op]) -> set[ir.Value]:
  return {root for op in walk for ref in refs_read(op) for root in roots(ref)}


def accesses(nest: ir.Op) -> list[ir.Op]:
  return [op for op in nest.regions[0].ops if op.name in NEST_ACCESSES]


def has_effect(op: ir.Op) -> bool:
  """Whether `op` must run even if nothing uses its results."""
  spec = ops.SPECS[op.name]
  if spec.visible or spec.writes:
    return True
  return bool(op.regions) and any(has_effect(inner) for r in op.regions for inner in r.ops)
