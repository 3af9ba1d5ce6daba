"""Atomic updates.

An atomic counts as a write, so grid steps that may update the same place run in order on one
thread, and members of a fork change places only where they wait. Plain accesses are therefore
atomic, and results, old values included, are the same on every run.
"""

import contextlib
import math
from collections.abc import Iterator

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend import arguments, refs


@contextlib.contextmanager
def marked(b: Builder) -> Iterator[None]:
  """Tells tools that the accesses made inside do not race with others of their kind."""
  with b.inside(ir.Region()) as region:
    yield
  for op in region.walk():
    if isinstance(op, ops.Access) and not memory.is_temporary(op.ref):
      op.atomic = True
  b.region.ops += region.ops


def in_total_order(b: Builder, bits: ir.Value) -> ir.Value:
  """Takes a float's bits, as a signed integer, to one that is ordered as floats are, and back."""
  negative = b.apply("shr_arith", bits, bits.dtype.bits - 1)
  return b.apply("xor", bits, b.apply("and", negative, bits.dtype.limits[1]))


def combine(b: Builder, kind: str, old: ir.Value, x: ir.Value) -> ir.Value:
  """What an atomic makes of `old` and `x`.

  `kind` is an elementwise op, PTX's name for an operation, 'total_min' or 'total_max'.
  """
  if kind == "xchg":
    return x
  if kind.startswith("total_"):  # A NaN is above all numbers, or with its sign bit set below them.
    keys = (in_total_order(b, b.bitcast(v, dtypes.ALL[f"int{x.dtype.bits}"])) for v in (old, x))
    return b.bitcast(in_total_order(b, b.apply(kind.removeprefix("total_"), *keys)), x.dtype)
  if kind not in ("inc", "dec", "umin", "umax", "smin", "smax"):
    return b.apply(kind, old, x)
  as_type = dtypes.ALL[f"{'int' if kind[0] == 's' else 'uint'}{x.dtype.bits}"]
  was, limit = b.bitcast(old, as_type), b.bitcast(x, as_type)
  if kind == "inc":
    new = b.select(b.apply("ge", was, limit), 0, b.add(was, 1))
  elif kind == "dec":  # Zero wraps around to above any limit.
    new = b.apply("min", b.sub(was, 1), limit)
  else:
    new = b.apply(kind[1:], was, limit)
  return b.bitcast(new, x.dtype)


def update(
  b: Builder, target: refs.Ref, kind: str, x: ir.Value, mask: ir.Value | None = None
) -> ir.Value:
  """Combines `x` into `target`, and returns what was there."""
  shape = target.shape
  x, mask = b.broadcast(b.convert(x, target.dtype), shape), arguments.mask(b, mask, shape)
  with marked(b):
    if not target.may_repeat:
      old = target.load(b)
      target.store(b, combine(b, kind, old, x), mask)
      return old
    # Elements may collide, so each must see what those before it left.
    olds, xs, masks = b.alloc(shape, x.dtype), b.spill(x), mask and b.spill(mask)
    with b.loop(math.prod(shape)) as flat:
      at = b.unravel(flat, shape)
      old = target.gather(b, at, ())
      b.store(b.at(olds, *at), old)
      new = combine(b, kind, old, b.load(b.at(xs, *at)))
      target.scatter(b, at, new, masks and b.load(b.at(masks, *at)))
    return b.load(olds)
