"""What refs point at: their roots, strides and aliases, and which operations touch them."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.ir import Axes, errors, ops

Strides = tuple[int | None, ...]  # In elements; None where only known at run time.

# These make a ref to the memory of their source.
_ALIASES = (ops.View, ops.Regroup, ops.Reinterpret, ops.Peer)


def definition(ref: ir.Value) -> ir.Op:
  if ref.op is None:
    raise errors.CompilerBug("a ref is never a region's argument")
  return ref.op


def roots(ref: ir.Value) -> frozenset[ir.Value]:
  """The operands, allocations, tables and blocks that `ref` may point into."""
  while isinstance(ref.op, _ALIASES):
    ref = ref.op.source
  if op := ref.made_by(ops.Choose):
    return roots(op.if_true) | roots(op.if_false)
  return frozenset({ref})


def buffer(ref: ir.Value) -> ops.Buffer:
  """What makes the root of `ref`, which must have only one."""
  (root,) = roots(ref)
  if not isinstance(root.op, ops.Buffer):
    raise errors.CompilerBug(f"a {root.type} is the root of a ref, but no buffer")
  return root.op


def is_temporary(ref: ir.Value) -> bool:
  return all(buffer(root).space is ir.Space.TEMP for root in roots(ref))


def is_operand(ref: ir.Value) -> bool:
  """Whether `ref` may point into the call's own buffers, which are seldom in the cache."""
  return any(root.made_by(ops.Operand) for root in roots(ref))


def locate(ref: ir.Value) -> tuple[ir.Value, IndexMap]:
  """Folds a chain of views: the ref beneath them all, and the map into it."""
  where = IndexMap.identity(ref.shape)
  while op := ref.made_by(ops.View):
    ref, where = op.source, where.then(IndexMap.of_window(op))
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
  match op := definition(ref):
    case ops.View():
      return strides_along(op.axes, strides(op.source, assume))
    case ops.Buffer() | ops.Reinterpret() if op.strides:
      return op.strides
    case ops.Regroup() if op.source.dtype is ref.dtype:
      return regrouped(op.source.shape, strides(op.source, assume), ref.shape) or (None,) * ref.rank
    case ops.Peer():
      return strides(op.source, assume)
    case ops.Choose():
      return _common(ref.shape, strides(op.if_true, assume), strides(op.if_false, assume))
  return dense_strides(ref.shape)


def _common(shape: Sequence[int], a: Strides, b: Strides) -> Strides:
  return tuple(0 if n == 1 else x if x == y else None for n, x, y in zip(shape, a, b))


def users(region: ir.Region) -> dict[ir.Value, list[ir.Op]]:
  """For each root, the operations that take a ref into it, in order. Views are left out."""
  found = collections.defaultdict(list)
  for op in region.walk():
    for ref in (x for x in op.operands if x.is_ref and not isinstance(op, ops.View)):
      for root in roots(ref):
        found[root].append(op)
  return found


def written_roots(walk: Iterable[ir.Op]) -> set[ir.Value]:
  return {root for op in walk for ref in op.writes for root in roots(ref)}


def read_roots(walk: Iterable[ir.Op]) -> set[ir.Value]:
  return {root for op in walk for ref in op.reads for root in roots(ref)}


def has_effect(op: ir.Op) -> bool:
  """Whether `op` must run even if nothing uses its results."""
  if op.has_side_effect or op.writes:
    return True
  return bool(op.regions) and any(has_effect(inner) for r in op.regions for inner in r.ops)
